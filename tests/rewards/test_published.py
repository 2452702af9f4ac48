import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from melrl.errors import MelrlError
from melrl.records import Completion, Problem
from melrl.rewards import MathVerifyReward


@pytest.mark.slow
def test_it_gives_math_verifys_own_verdicts_and_time_outs_from_any_thread():
    pytest.importorskip("math_verify")
    cases = [
        ("1", r"\boxed{9^{9^{9^9}}}", "timed_out"),
        (r"\frac{1}{2}", r"So \boxed{0.5}.", "right"),
        ("$12$", "It comes to 12 in all", "right"),  # MathReward pays neither this nor the next
        ("52_8", r"\boxed{52_9}", "right"),
        ("3", r"\boxed{4}", "wrong"),
        ("3", "No idea", "no_answer"),
    ]
    problems = [Problem("p", "", gold) for gold, _, _ in cases]
    completions = [Completion(text, finished=False) for _, text, _ in cases]
    with ThreadPoolExecutor() as thread, closing(MathVerifyReward()) as reward:
        verdicts = thread.submit(reward.grade, problems, completions).result()
        long = Completion("and so on " * 20_000 + r"\boxed{3}")  # more than a pipe holds
        assert reward.grade([Problem("p", "", "3")], [long])[0].correct
    assert [(each.status, each.reward) for each in verdicts] == [(status, status == "right") for *_, status in cases]
    assert {each.status for each in MathVerifyReward(require_finished=True).grade(problems, completions)} == {
        "no_answer"
    }


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(MelrlError, match="pip install math-verify"):
        MathVerifyReward()


def test_a_broken_package_stops_the_run_and_gives_no_zeros(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("parse = lambda text: []\nverify = lambda gold, answer: False\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MelrlError, match="cannot read a simple expression"):
        MathVerifyReward().grade([Problem("p", "", "1")], [Completion("1")])

"""Supervised fine-tuning, and starting a run from another."""

import pytest
import torch

import melrl
from melrl import MelrlError
from melrl.objectives import SFT
from melrl.records import Group
from melrl.sampling.builtin import LocalSampler
from melrl.training.sources import Shared, TaskSet
from tests.support import (
    actor_for,
    assert_same_direction_and_size,
    last_adapter,
    literal_logprobs,
    loss_and_gradient,
    make_policy,
    slow,
    take_gradient,
)

TURNS = [("system", "S"), ("user", "Hi"), ("assistant", "Yes"), ("user", "And?"), ("assistant", "No <turn>")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]


@pytest.mark.parametrize(
    ("column", "rows", "pieces"),
    [
        (
            "Solution",
            [{"question": "1+1?", "solution": "It is 2."}, {"question": "9?", "solution": 9}],
            [["<s>u:1+1?<turn>a:", "It is 2.<turn>"], ["<s>u:9?<turn>a:", "9<turn>"]],
        ),
        (None, [{"messages": CHAT[:3]}], [["<s>s:S<turn>u:Hi<turn>a:", "Yes<turn>"]]),
        (None, [{"prompt": CHAT[1:2], "completion": CHAT[2:3]}], [["<s>u:Hi<turn>a:", "Yes<turn>"]]),
        (
            None,
            [{"conversations": [*CHAT[1:4], CHAT[2], CHAT[1]]}],
            [["<s>u:Hi<turn>a:", "Yes<turn>", "u:And?<turn>a:", "Yes<turn>"]],
        ),
    ],
)
def test_the_loss_is_the_mean_nll_of_the_replies_and_their_end_tokens(tiny_model, column, rows, pieces):
    policy = make_policy(tiny_model())
    problems = TaskSet.load(rows, "train", Shared(None), graded=False).problems
    SFT(column).check(problems)
    plan = SFT(column).plan([Group(each, ()) for each in problems], actor_for(policy))
    loss, gradient = loss_and_gradient(policy, plan.terms)
    taught = []
    for texts in pieces:
        parts = [*map(policy.prompter.tokenize, texts)]
        taught += [literal_logprobs(policy.model, sum(parts[:at], ()), parts[at]) for at in range(1, len(parts), 2)]
    expected = -torch.cat(taught).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_direction_and_size(gradient, take_gradient(policy))


def test_a_control_token_in_a_reply_stays_text_and_a_base_model_learns_its_end_token(tiny_model):
    problem = melrl.Problem("p", "Hi", "")
    for chat, text in ((True, "No <turn><turn>"), (False, " No <turn></s>")):
        actor = actor_for(make_policy(tiny_model(chat=chat)))
        shown = actor.demonstrate(problem, "No <turn>")
        assert actor.decode(shown.tokens) == text and len(shown.tokens) == len(text.rpartition("<")[0]) + 1


@pytest.fixture
def taught(fit, tmp_path):
    """Trains the toy model to answer "ab"."""
    path = tmp_path / "shown.jsonl"
    path.write_text("".join(f'{{"question": "{"ba" * n}", "reply": "ab"}}\n' for n in range(1, 7)))
    objective = {"class_path": "SFT", "init_args": {"column": "reply"}}
    settings = {"model__objective": objective, "data__train": {"path": str(path)}, "data__evaluation__samples": 0}
    return lambda **others: fit("sft", **settings | others)


def test_a_missing_column_is_refused_before_the_model_is_loaded(taught, monkeypatch):
    monkeypatch.setattr("melrl.training.loader.load_policy", None)
    with pytest.raises(MelrlError, match=r"no reply for SFT in `gold`.*question, reply"):
        taught(model__objective__column="gold")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        slow({"model__lora": None}, {"model__lora": None}),
        slow({"model__lora": None}, {}),
        slow({}, {"model__lora": None}),
        slow({}, {"model__lora__rank": 4}),
    ],
)
def test_sft_samples_nothing_and_the_next_run_starts_from_its_weights_as_the_reference(
    taught, fit, monkeypatch, first, second
):
    calls, sample = [], LocalSampler.sample
    monkeypatch.setattr(LocalSampler, "sample", lambda *given: calls.append(given) or sample(*given))
    rate = 0.003 if first else 0.02
    sft = taught(trainer__max_steps=30, trainer__val_check_interval=30, model__optimizer__learning_rate=rate, **first)
    scores = sft.metrics()
    assert len(calls) == 2 and scores["tokens/generated"].max() == 0 and "train/reward" not in scores
    assert set(sft.validation(30)["text"]) == {"ab"} and scores["val/toy/finished"][30] == 1

    objective = {"class_path": "GRPO", "init_args": {"kl_weight": 0.1}}
    settings = {"model__name": sft.path, "model__objective": objective, "data__evaluation__samples": 0} | second
    run = fit(trainer__max_steps=1, **settings)
    assert run.metrics()["train/kl"][1] == 0 and set(run.validation(0)["text"]) == {"ab"}
    resumed = melrl.fit(run.path / "config.yaml", {"trainer.max_steps": 2}, "last")
    assert not resumed.info["changes"][0]["changed"][1:] and last_adapter(resumed.path)

import json

import numpy as np
import pytest

from melrl.report.lessons import LessonReport


def batch(random, problems, gains, leak_rate=0.0, lessons=2, attempts=4):
    """A lesson adds `gains[kind]` to its problem's chance, which is 0.4 on average."""
    rows = []
    for problem, ease in enumerate(random.uniform(0.2, 0.6, problems)):

        def replays(gain, ease=ease):
            return [{"text": "model text", "correct": bool(each)} for each in random.random(attempts) < ease + gain]

        unaided = replays(0)
        for leak in (random.random(lessons) < leak_rate).tolist():
            own, other = replays(gains["leaking" if leak else "clean"]), replays(gains["other"])
            rows.append({"problem_id": str(problem), "leak": leak, "own": own, "other": other, "none": unaided})
    counts = {"problems": 2 * problems, "mixed": problems, "rollouts": 16 * problems, "right": problems}
    return counts | {"tokens": {"rollouts": 1000, "analyses": 400, "replays": 100}, "unusable": [], "lessons": rows}


def test_a_gain_that_comes_from_leaks_is_told_from_one_that_does_not(tmp_path):
    found = LessonReport([batch(np.random.default_rng(0), 400, {"leaking": 0.4, "clean": 0, "other": -0.1}, 0.5)], {})
    differences = found.summary["differences"]
    assert [each["verdict"] for each in differences.values()] == ["better", "worse", "cannot tell", "better"]
    assert "lessons help it" in found.summary["verdict"] and "not shown for lessons" in found.summary["verdict"]
    assert found.summary["tokens"]["added"] == 0.5 and found.summary["kept"] == pytest.approx(0.6, abs=0.03)
    found.save(tmp_path)
    text = (tmp_path / "summary.json").read_text()
    assert json.loads(text)["differences"] == differences and "model text" not in text


def test_a_gain_that_any_lesson_gives_is_not_credited_to_the_lessons():
    summary = LessonReport([batch(np.random.default_rng(0), 400, {"clean": 0.2, "other": 0.2})], {}).summary
    assert summary["differences"]["own - none"]["verdict"] == "better"
    assert "prompt may be the cause" in summary["verdict"] and "lessons help it" not in summary["verdict"]


@pytest.mark.slow
def test_the_intervals_hold_the_true_gain_and_the_true_share_kept_by_chance():
    random, held = np.random.default_rng(0), []
    for _ in range(150):
        summary = LessonReport([batch(random, 40, {"clean": 0.2, "other": 0}, lessons=3)], {}).summary
        gain, chance = summary["differences"]["own - none"], summary["kept_by_chance"]["none"]
        held.append([gain["low"] <= 0.2 <= gain["high"], chance["low"] <= 0.4 / 0.6 <= chance["high"]])
        assert chance["high"] - chance["low"] < 0.5
    assert np.mean(held, axis=0).min() >= 0.92


def test_one_problem_with_no_other_lesson_decides_nothing():
    lone = batch(np.random.default_rng(0), 1, {"clean": 1, "other": 0}, lessons=1)
    lone["lessons"][0]["other"] = []
    found = LessonReport([lone], {})
    assert found.summary["verdict"].startswith("Cannot tell") and found.summary["accuracy"]["other"] is None
    assert "on 1 problem)" in found.summary["verdict"]
    assert "Another" not in found.text() and found.chart().render("png")

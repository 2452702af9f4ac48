"""Reward functions that were written for TRL."""

import asyncio

import pytest

import melrl
from melrl import Completion, MelrlError, Problem, Status
from melrl.config.cli import parse
from melrl.rewards.base import checked_grades
from melrl.rewards.weighted import as_reward
from melrl.testing import ScriptedActor
from tests.support import ONE_STEP

CHAT = ({"role": "system", "content": "S"}, {"role": "user", "content": "Q"})


def of_task(completions, task, **_):
    return [float("a" in text) if kind == "a" else None for text, kind in zip(completions, task, strict=True)]


async def length(completion_ids, log_metric, log_extra, **_):
    await asyncio.sleep(0)
    log_metric("longest", max(map(len, completion_ids)))
    log_extra("ids", completion_ids)
    return [len(ids) / 2 for ids in completion_ids]


def by_step(prompts, completions, trainer_state):
    return [trainer_state.global_step + trainer_state.max_steps / 10] * len(prompts)


def test_a_function_gets_messages_for_a_chat_and_strings_for_text():
    seen = {}

    def keep(completions, **others):
        seen.update(others, completions=completions)
        return [0, 1]

    problems = [Problem("1", "Q", "A", {"level": 3}, chat=CHAT), Problem("2", "Text", "")]
    verdicts = checked_grades(as_reward(keep), problems, [Completion("x", tokens=(5, 2)), Completion("y", False)])
    assert seen["prompts"] == [list(CHAT), "Text"] and seen["completion_ids"] == [[5, 2], []]
    assert seen["completions"] == [[{"role": "assistant", "content": "x"}], "y"] and seen["level"] == [3, None]
    assert [each.status for each in verdicts] == [Status.WRONG, Status.RIGHT]  # though it was cut off


def test_a_list_is_summed_and_the_first_that_applies_decides():
    problems = [Problem(kind, "Q", "", {"task": kind}) for kind in "ab"]
    groups = ScriptedActor(["a", "bb", "", "ccc"], reward=as_reward([of_task, length]), group_size=2).attempt(problems)
    assert [group.rewards for group in groups] == [[2.0, 1.5], [0.5, 2.0]]
    assert [[each.correct for each in group.completions] for group in groups] == [[True, False], [False, True]]
    rows = [row for group in groups for row in group.to_records()]
    assert [row.get("reward/of_task") for row in rows] == [1, 0, None, None]
    assert rows[0]["ids"] == [97, 0] and rows[0]["reward/length/longest"] == 4
    with pytest.raises(MelrlError, match="No reward applies to problem b"):
        ScriptedActor("a", reward=as_reward([of_task, of_task])).attempt(problems)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda completions: [1], "list of 2 scores"),
        (lambda completions: [1, "1"], "returned '1'"),
        (lambda completions: [each[0]["content"] for each in completions], "were strings, since the rows are no chats"),
        (lambda completions, solution: [1, 1], "'solution'"),
    ],
)
def test_a_misfit_is_named(function, named):
    with pytest.raises(MelrlError, match=named):
        checked_grades(as_reward(function), [Problem("p", "Q", "")] * 2, [Completion("a")] * 2)


def test_trls_own_functions_give_the_scores_that_they_give_there():
    rewards = pytest.importorskip("trl.rewards")
    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(max_len=12),
        rewards.get_repetition_penalty_reward(ngram_size=2),
        rewards.get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=4),
    ]
    texts = [r"<think>\nHm.\n</think>\boxed{\frac{1}{2}}", r"\boxed{2}", "<think>Never closed", r"\boxed{1}"]
    solutions, ids = [r"\frac{1}{2}"] * 3 + ["no maths"], [[1, 2] * size for size in (1, 3, 5, 2)]
    problems = [Problem(str(n), "Q", "", {"solution": each}, chat=CHAT) for n, each in enumerate(solutions)]
    completions = [
        Completion(text, "Never" not in text, tokens=tuple(row)) for text, row in zip(texts, ids, strict=True)
    ]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    theirs = [function(completions=chats, completion_ids=ids, solution=solutions) for function in functions]
    reward = as_reward(functions)
    verdicts = checked_grades(reward, problems, completions)
    assert [[each.parts.get(name) for each in verdicts] for name in reward.rewards] == theirs
    assert theirs[0] == [1, 0, 0, None]
    assert [each.reward for each in verdicts] == pytest.approx(
        [sum(filter(None, row)) for row in zip(*theirs, strict=True)]
    )


def test_a_config_names_a_list_and_its_run_logs_each_part_and_resumes(fit, tmp_path):
    names = [f"tests.rewards.test_trl.{name}" for name in ("by_step", "length")]
    fit(**ONE_STEP, data__reward=names)
    run = melrl.fit(tmp_path / "run/config.yaml", {"trainer.max_steps": 2}, "last")
    assert list(run.metrics()["train/reward/by_step"].dropna()) == pytest.approx([0.1, 1.2])
    assert run.metrics()["train/reward/length"][1] == pytest.approx(run.metrics()["train/length"][1] / 2)
    flags = ["--model.name=x", f"--data.reward={names[0]}", "--data.reward.threshold=2"]
    assert parse("fit", flags).datamodule.reward.threshold == 2
    flags = ["--model.name=x", f"--data.reward=[{','.join(names)}]", "--data.reward.weights.length=0.5"]
    assert parse("fit", flags).datamodule.reward.weights == {"by_step": 1, "length": 0.5}

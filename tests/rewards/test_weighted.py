import math

import pytest
import yaml

import melrl
from melrl import Completion, FunctionReward, Group, MathReward, MelrlError, Problem, Status, Verdict, WeightedReward
from melrl.config.cli import parse
from melrl.engine.step import step_result
from melrl.objectives import Plan

PROBLEM = Problem("p1", "What is 3 * 4?", "12")


def length(problem, text):
    return len(text)


def test_the_sum_is_weighted_and_one_reward_decides_what_is_right_and_what_leaks():
    rewards = {"long": FunctionReward(length, instruction="Be brief."), "answer": MathReward("last_number")}
    reward = WeightedReward(rewards, {"long": -0.25}, correct_by="answer")
    assert reward.grade([PROBLEM] * 2, [Completion("12"), Completion("1234")]) == [
        Verdict(Status.RIGHT, 0.5, {"long": 2, "answer": 1}),
        Verdict(Status.WRONG, -1, {"long": 4, "answer": 0}),
    ]
    assert reward.instruction == "End with the number.\nBe brief."
    assert reward.states_answer("twelve", "12") and not WeightedReward(rewards).states_answer("twelve", "12")


def test_the_parts_of_a_part_keep_their_names():
    reward = WeightedReward({"style": WeightedReward({"long": length}, {"long": 2})}, {"style": 3})
    assert reward.grade([PROBLEM], [Completion("a")]) == [Verdict(Status.RIGHT, 6, {"style": 2, "style/long": 1})]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (({},), "by name"),
        (([length],), "by name"),
        (({"a/b": length},), "cannot be named 'a/b'"),
        (({"a": MathReward},), "Give an instance"),
        (({"a": length}, {"b": 1}), "No reward is named 'b'. They are: a"),
        (({"a": length}, None, "b"), "No reward is named 'b'"),
        (({"a": length}, {"a": math.nan}), "finite number"),
    ],
)
def test_a_mistake_is_named(arguments, named):
    with pytest.raises(MelrlError, match=named):
        WeightedReward(*arguments)


def test_a_part_is_averaged_over_the_completions_that_have_it():
    parts = [{"a": 1.0}, {"a": 0.0, "b": 3.0}, {}]
    group = Group(PROBLEM, tuple(Completion("", tokens=(1,), reward_parts=each) for each in parts))
    metrics = step_result([group], [group], [group], Plan(), {}).metrics
    assert (metrics["train/reward/a"], metrics["train/reward/b"]) == (0.5, 3)


TWO = f"{{answer: MathReward, long: {__name__}.length}}"


def test_flags_reach_each_reward_and_the_saved_config_gives_the_same(tmp_path):
    def config(*flags):
        cli = parse("fit", flags)
        return cli.datamodule.reward, cli.trainer.config_of(cli.model, cli.datamodule)

    flags = ["--model.name=x", "--data.reward=WeightedReward", f"--data.reward.rewards={TWO}"]
    flags += ["--data.reward.weights.long=0.5", "--data.reward.rewards.answer.answer_format=last_number"]
    reward, saved = config(*flags, "--data.reward.rewards.long.threshold=3")
    assert (reward.rewards["answer"].answer_format, reward.rewards["long"].threshold) == ("last_number", 3)
    assert reward.weights == {"answer": 1, "long": 0.5}
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(saved))
    assert config("--config=saved.yaml")[1] == saved
    reward, _ = config(
        "--config=saved.yaml", "--data.reward.weights.answer=2", "--data.reward.rewards.answer.timeout=9"
    )
    assert reward.weights == {"answer": 2, "long": 0.5} and reward.rewards["answer"].answer_format == "last_number"


def test_a_run_logs_each_reward_saves_every_rollout_and_compares_with_an_unshaped_one(fit, finished):
    rewards = {"toy": "tests.support.toy_reward", "long": f"{__name__}.length"}
    shaped = {"class_path": "WeightedReward", "init_args": {"rewards": rewards, "weights": {"long": 0.5}}}
    run = fit(data__reward=shaped, trainer__max_steps=3)
    metrics, rollouts = run.metrics(), run.records("rollouts")
    assert len(rollouts) == 3 * 3 * 6
    assert list(rollouts["reward/long"]) == list(rollouts["text"].str.len() * rollouts["finished"])
    assert list(rollouts["reward"]) == list(rollouts["reward/toy"] + 0.5 * rollouts["reward/long"])
    assert list(rollouts["correct"]) == list(rollouts["reward/toy"] == 1)
    for name in ("reward", "reward/toy", "reward/long"):
        assert list(metrics[f"train/{name}"].dropna()) == pytest.approx(list(rollouts.groupby("step")[name].mean()))
    greedy = run.validation().query("sample.isna()")["reward"].mean()
    assert metrics["val/toy/reward"][3] == metrics["val/average/reward"][3] == pytest.approx(greedy)
    assert melrl.compare([run], primary="reward").table["reward"].iloc[-1] == pytest.approx(greedy)

    assert melrl.compare([run, finished]).verdicts  # the same reward decides what is right in both
    with pytest.raises(MelrlError, match=r"validation settings differ \(reward is"):
        melrl.compare([run, finished], primary="reward")


@pytest.mark.parametrize(
    "reward",
    [
        FunctionReward(lambda problem, text: -0.01 * len(text)),
        WeightedReward({"answer": MathReward("last_number"), "short": lambda problem, text: -0.01 * len(text)}),
        WeightedReward({"answer": MathReward("last_number"), "long": length}, {"long": -0.01}),
        WeightedReward({"answer": MathReward("last_number"), "long": WeightedReward({"n": length})}, {"long": -0.01}),
    ],
)
@pytest.mark.parametrize("unfinished", [{"finished": False}, {"opened_think": True}])
def test_a_completion_never_gains_by_not_finishing(reward, unfinished):
    whole, cut = reward.grade([PROBLEM] * 2, [Completion("7"), Completion("it is 12", **unfinished)])
    assert (whole.reward, cut.reward, cut.status) == (-0.01, -0.08, Status.NO_ANSWER)

import signal
from pathlib import Path
from random import Random

import pytest
import torch

import melrl
from melrl import Completion, Curriculum, Group, MelrlError, Problem, Source, Status
from melrl.config.cli import parse
from melrl.training.checkpoints import saved_steps
from melrl.training.curricula import PATIENCE, PREVIEW, Revisits
from tests.support import EPISODES, SHORT, Lengths, assert_same_run, fit_on_ranks, last_adapter, slow

LENGTHS = {"class_path": "tests.support.Lengths"}
QUICK = SHORT | {"data__validation": []}
IN_BENCHMARK = "ab"
KINDS = {
    "curriculum": {"data__train": LENGTHS},
    "revisit": {"data__revisit": 0.7},
    "mixture": {"data__train": [{"path": LENGTHS, "weight": 2}, {"path": "arithmetic", "limit": 4, "weight": 1}]}
    | {"data__revisit": 0.9, "model__objective": "DAPO"},
    "episodes": {"data__train": LENGTHS, **EPISODES},
}


def questions(run, step=None):
    rows = run.records("rollouts").query("sample == 0")
    return rows[(rows["step"] == step) | (step is None)]["question"].tolist()


class Listed(Curriculum):
    def __init__(self, texts: list[str]):
        self.texts = texts

    def draw(self, count, random):
        return [Problem("the same id", text, "a") for text in random.choices(self.texts, k=count)]


def test_it_sees_each_steps_groups_before_the_next_draw_and_its_metrics_are_logged(fit):
    run = fit(data__train=Lengths(), **QUICK)
    before = run.records("rollouts").groupby("step")["correct"].sum().cumsum().shift(fill_value=0)
    assert before[4] > 1
    assert run.metrics()["train/curriculum/Lengths/right"].dropna().tolist() == before.tolist()
    assert [{*map(len, questions(run, step))} for step in range(1, 5)] == [{3 + right // 2} for right in before]
    assert "Lengths" in melrl.view(run).read_text()


@pytest.mark.parametrize("kind", ["curriculum", *map(slow, ["revisit", "mixture", "episodes"])])
def test_a_run_resumes_bit_for_bit_also_from_the_middle_of_a_step(fit, kind, monkeypatch):
    def stop_in_step_three(module, *_):
        if module.counters.step == 2:  # its problems are drawn by now
            module.engine.monitor.stop_signal = signal.SIGTERM
            module.engine.monitor.tick(0)

    settings = QUICK | KINDS[kind]
    whole = fit("whole", **settings)
    with pytest.raises(SystemExit), monkeypatch.context() as patch:
        patch.setattr(melrl.PolicyModule, "on_train_batch_start", stop_in_step_three)
        fit(**settings)
    assert melrl.Run("run").metrics().index.max() == 2
    resumed = melrl.fit("run/config.yaml", ckpt_path="last")
    assert_same_run(resumed.path, whole.path)
    assert not melrl.runs.changes.training_changes(resumed.info)


@pytest.mark.slow
def test_two_ranks_equal_one(fit, toy, tmp_path):
    kinds = {kind: QUICK | KINDS[kind] for kind in ("curriculum", "mixture")}
    dotted = [{key.replace("__", "."): value for key, value in each.items()} for each in kinds.values()]
    fit_on_ranks(
        2, toy, [job | {"trainer.default_root_dir": tmp_path / kind} for kind, job in zip(kinds, dotted, strict=True)]
    )
    for kind, settings in kinds.items():
        one = fit(f"{kind}-one", **settings)
        assert one.records("rollouts")["text"].tolist() == melrl.Run(kind).records("rollouts")["text"].tolist()
        torch.testing.assert_close(last_adapter(tmp_path / kind), last_adapter(one.path), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_second_fit_of_the_same_objects_repeats_the_run(tiny_model, no_curves):
    model = melrl.PolicyModule(tiny_model(), melrl.GRPO())
    data = melrl.RolloutDataModule(Lengths(), problems_per_step=2, max_new_tokens=2, reward=lambda problem, text: 1)
    first, second = (melrl.Trainer(2, default_root_dir=name).fit(model, data) for name in ("first", "second"))
    assert questions(first) == questions(second)
    assert first.info["data"] == second.info["data"]


def test_problems_that_stand_in_a_benchmark_or_are_too_long_are_replaced(fit, caplog):
    run = fit(data__train=Listed([IN_BENCHMARK, "bbb", "a " * 5000]), trainer__max_steps=2, **SHORT)
    assert questions(run) == ["bbb"] * 6
    assert caplog.text.count("draws problems that stand in") == caplog.text.count("too long for the model") == 1


def test_as_a_benchmark_it_is_fixed_and_leaves_problems_to_train_on():
    def sets(**settings):
        data = melrl.RolloutDataModule(curriculum, reward=lambda problem, text: 0, **settings)
        data.setup("fit")
        return data.training_sets[0], *data.benchmarks.values()

    curriculum = Lengths()
    train, test = sets(validation=[curriculum])
    assert 0 < len(test) < 2**3
    assert [each.problems for each in train.kept_out] == [test]
    assert sets(validation=[Source(curriculum, limit=2)])[1][:] == test[:2]
    train, held_out = sets(holdout=3)
    assert len(held_out) == 3
    assert [each.problems for each in train.kept_out] == [held_out]


class Texts(Listed):
    def draw(self, count, random):
        return self.texts


class Failing(Lengths):
    def observe(self, groups):
        raise KeyError("level")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__train": Texts(["a"])}, "Texts.draw returned 1 problems, and was asked for"),
        ({"data__train": Texts(["a"] * PREVIEW)}, "Return melrl.Problem"),
        ({"data__train": Failing()}, "Failing.observe raised KeyError"),
        slow({"data__train": Listed([IN_BENCHMARK])}, "problems in a row that stand in"),
        ({"data__train": {"path": LENGTHS, "limit": 3}}, "`limit` has no effect"),
        ({"data__train": {"path": LENGTHS, "split": "test"}}, "`split` has no effect"),
        ({"data__train": Lengths(), "data__revisit": 0.5}, "data.revisit has no effect"),
        ({"data__revisit": 1}, "from 0 to below 1"),
    ],
)
def test_a_mistake_is_named(fit, settings, message):
    with pytest.raises(MelrlError, match=message):
        fit(**SHORT | settings)


class RunsDry(Lengths):
    def draw(self, count, random):
        return super().draw(count, random)[: 0 if self.right else count]


@pytest.mark.slow
def test_a_failed_draw_saves_the_step_before(fit):
    with pytest.raises(MelrlError, match="returned 0 problems"):
        fit(data__train=RunsDry(), trainer__checkpoints__every=10, **QUICK)
    assert max(saved_steps(Path("run"))) == melrl.Run("run").metrics().index.max() > 0


def test_flags_choose_a_curriculum_and_its_settings_and_a_file_again(toy, tmp_path):
    def train(*flags):
        return parse("fit", [f"--config={toy}", *flags]).datamodule.train

    chosen = ["--data.train=tests.support.Lengths", "--data.train.longest=5"]
    assert train(*chosen).longest == 5
    assert train(*chosen, "--data.train={path: arithmetic}") == Source("arithmetic")
    assert train(*chosen, "--data.train=arithmetic") == "arithmetic"
    assert [type(each) for each in train("--data.train=[tests.support.Lengths, arithmetic]")] == [Lengths, str]
    (tmp_path / "train.py").write_text("raise SystemExit")
    assert train("--data.train=train.jsonl") == "train.jsonl"


def graded(problem, *rewards):
    return Group(
        problem, tuple(Completion("", status=Status.RIGHT if r == 1 else Status.WRONG, reward=r) for r in rewards)
    )


@pytest.mark.parametrize(
    ("rewards", "visits"),
    [
        pytest.param([(0, 0, 0, 1)], 4, id="rarely right"),
        pytest.param([(0, 0, 1, 1)], 2, id="often right"),
        pytest.param([(1, 1, 1, 1)], 1, id="known"),
        pytest.param([(0, 0, 0, 1), (1, 1, 1, 1)], 2, id="solved"),
        pytest.param([(0, 0, 0, 1), (0, 0, 0, 0)], 1 + PATIENCE, id="lost"),
        pytest.param([(0, 0, 0, 1), (0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 0, 0)], 3 + PATIENCE, id="found again"),
        pytest.param([(0, 0, 0, 0.5)], 4, id="partial rewards"),
    ],
)
def test_a_mixed_problem_comes_back_while_it_teaches_and_the_others_keep_their_order(rewards, visits):
    """Problem 0 gets `rewards` in turn, and then the last of them again."""
    problems = [Problem(str(index), "", "") for index in range(100)]
    revisits, seen = Revisits(problems, 0.5, lambda drawn: drawn), []
    for step in range(12):
        drawn = revisits.draw(2, Random(step))
        seen += [int(problem.id) for problem in drawn]
        now = rewards[min(step, len(rewards) - 1)]
        revisits.observe([graded(p, *(now if p.id == "0" else (0, 0, 0, 0))) for p in drawn])
    assert seen.count(0) == visits
    assert [index for index in seen if index] == list(range(1, 25 - visits))


def test_revisits_take_no_more_than_their_share():
    problems = [Problem(str(index), "", "") for index in range(5000)]
    revisits, back = Revisits(problems, 0.3, lambda drawn: drawn), []
    for step in range(200):
        drawn = revisits.draw(8, Random(step))
        back.append(revisits.metrics()["revisited"])
        revisits.observe([graded(problem, 0, 1) for problem in drawn])
    assert max(back) == 3
    assert sum(back) / 1600 == pytest.approx(0.3, abs=0.02)

import csv
import functools
import logging
import re
import threading
from pathlib import Path

import lightning
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import melrl
from melrl import MelrlError, Problem
from melrl.engine.streams import index_at
from melrl.objectives import FreeAnalyst, Replay
from melrl.sampling.builtin import LocalSampler
from melrl.training.callbacks.metrics import PassAtK
from tests.support import (
    ONE_STEP,
    SELF_TAUGHT,
    SHORT,
    TOY_CHARACTERS,
    TOY_REPLAY,
    assert_same_run,
    last_adapter,
    last_checkpoint,
    slow,
    toy_reward,
)

STEP_METRICS = """train/reward train/loss train/finished train/length train/entropy train/mixed_groups train/grad_norm
    train/logprob_gap train/right train/wrong train/no_answer train/timed_out mel/pairs mel/kept mel/retention
    mel/leak_rate mel/nll time/step time/rollout time/analysis time/replay time/update
    tokens/generated tokens/trained"""
SCORES = [f"val/{name}/{score}" for name in ("toy", "average") for score in ("pass@1", "avg@4", "pass@4", "finished")]


def test_a_run_folder_holds_what_the_docs_promise(finished):
    metrics = finished.metrics()
    assert list(metrics.index) == [0, 1, 2, 3, 4]
    assert metrics[STEP_METRICS.split()].notna().any().all()
    assert list(metrics[SCORES].dropna().index) == finished.validation_steps() == [0, 3, 4]
    assert "train/kl" not in metrics
    assert "nan" not in (finished.path / "metrics.csv").read_text()
    assert list(metrics["train/learning_rate"].dropna()) == [0.0015, 0.003, 0.003, 0.003]
    experiences = finished.records("experiences")
    assert len(experiences) == metrics["mel/pairs"].sum()
    assert experiences["kept"].sum() == metrics["mel/kept"].sum() > 0
    assert set(finished.records("rollouts")["step"]) == {1, 2, 3, 4}
    assert metrics["tokens/generated"].iloc[-1] > (metrics["train/length"] * 18).sum()  # MEL's own count too
    assert (finished.path / "curves" / "curves.png").is_file()
    events = EventAccumulator(str(finished.path)).Reload()
    assert [event.step for event in events.Scalars("val/toy/pass@1")] == [0, 3, 4]


def test_rollouts_come_from_the_current_weights(fit):
    metrics = fit(**ONE_STEP | {"trainer__max_steps": 3}, model__optimizer__learning_rate=0.05).metrics()
    assert metrics["train/grad_norm"][1] > 0
    assert metrics["train/logprob_gap"].max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"trainer__max_steps": 0},
        {"trainer__max_steps": 0, "data__validation": []},
        ONE_STEP | {"data__max_new_tokens": 1},
        SHORT | {"model__objective": SELF_TAUGHT},
    ],
    ids=["no-step", "nothing-logged", "nothing-learnt", "greedy-only"],
)
def test_a_run_that_lacks_some_metrics_has_curves_too(fit, settings):
    melrl.plot_run(fit(**settings), "curves")
    assert Path("curves/curves.png").read_bytes().startswith(b"\x89PNG")


def test_scores_equal_those_of_the_saved_completions(toy):
    second = {"path": str(toy.parent / "problems.jsonl"), "limit": 1, "name": "other"}
    run = melrl.validate(toy, {"data.validation+": second, "data.evaluation": {"samples": 16, "pass_at": [2]}})
    rows, scores = run.validation(), run.metrics().iloc[-1]
    for name, of_benchmark in rows.groupby("benchmark"):
        greedy, sampled = (of_benchmark[of_benchmark["sample"].isna() == flag] for flag in (True, False))
        wrong = 16 - sampled.groupby("problem_id")["correct"].sum()
        assert scores[f"val/{name}/pass@1"] == pytest.approx(greedy["correct"].mean())
        assert scores[f"val/{name}/finished"] == pytest.approx(greedy["finished"].mean())
        assert scores[f"val/{name}/avg@16"] == pytest.approx(sampled["correct"].mean())
        assert scores[f"val/{name}/pass@16"] == pytest.approx((wrong < 16).mean())
        assert scores[f"val/{name}/pass@2"] == pytest.approx((1 - wrong / 16 * (wrong - 1) / 15).mean())
    assert scores["val/toy/avg@16"] != scores["val/other/avg@16"]
    assert scores["val/average/avg@16"] == pytest.approx((scores["val/toy/avg@16"] + scores["val/other/avg@16"]) / 2)


def test_benchmarks_are_generated_together_and_score_as_they_do_alone(toy, finished, monkeypatch):
    calls, sample = [], LocalSampler.sample
    monkeypatch.setattr(LocalSampler, "sample", lambda *given: calls.append(len(given[1])) or sample(*given))
    second = {"path": str(toy.parent / "problems.jsonl"), "limit": 2, "name": "other"}
    rows = melrl.validate(toy, {"data.validation+": second}).validation(0)
    assert calls[:2] == [3 + 2, 4 * (3 + 2)]  # greedy, then sampled
    assert rows[rows["benchmark"] == "toy"].to_csv(index=False) == finished.validation(0).to_csv(index=False)


def test_pass_at_k_is_unbiased():
    metric = PassAtK(3)
    metric.update(torch.rand(20_000, 8, generator=torch.Generator().manual_seed(0)) < 0.2)
    assert metric.compute().item() == pytest.approx(1 - 0.8**3, abs=0.01)


def test_each_epoch_holds_each_problem_once_in_a_new_order():
    order = [index_at(21, drawn, seed=0) for drawn in range(42)]
    assert sorted(order[:21]) == sorted(order[21:]) == list(range(21))
    assert order[:21] != order[21:]


@pytest.mark.slow
def test_python_and_the_command_line_give_the_same_run_and_config(finished, tiny_model, toy, tmp_path):
    problems = str(toy.parent / "problems.jsonl")
    objective = melrl.MEL(analyst=FreeAnalyst("{question}.{wrong}.{right}", 16), validator=Replay(TOY_REPLAY), pairs=4)
    model = melrl.PolicyModule(
        tiny_model(characters=TOY_CHARACTERS),
        objective,
        dtype="float32",
        lora=melrl.Lora(2, 4),
        optimizer=melrl.Optimization(0.003, warmup_steps=2),
    )
    data = melrl.RolloutDataModule(
        melrl.Source(problems, limit=5),
        [melrl.Source(problems, skip=5, name="toy")],
        problems_per_step=3,
        group_size=6,
        max_new_tokens=8,
        reward=toy_reward,
        evaluation=melrl.Evaluation(samples=4),
    )
    trainer = melrl.Trainer(4, 3, checkpoints=melrl.Checkpoints(every=2))
    runs = []
    thread = threading.Thread(target=lambda: runs.append(trainer.fit(model, data)))  # where no signal can be caught
    thread.start()
    thread.join()
    runs.append(trainer.fit(model, data))  # as when a notebook's cell runs twice
    assert runs[0].path != runs[1].path
    for run in runs:
        assert run.path.parent.name == "runs"
        assert run.config == finished.config
        assert_same_run(run.path, finished.path)
    scored = trainer.validate(model, data)
    assert melrl.compare(scored).table["method"][0].endswith("(checkpoint)")
    assert scored.validation().equals(finished.validation())


def test_the_seed_changes_the_run(fit, finished):
    first_step = finished.records("rollouts").query("step == 1")
    assert list(fit(**ONE_STEP, seed_everything=1).records("rollouts")["text"]) != list(first_step["text"])


@pytest.mark.slow
def test_mel_at_weight_zero_trains_exactly_as_grpo(fit):
    mel = fit("mel", model__objective__weight=0, data__validation=[])
    grpo = fit("grpo", model__objective="GRPO", data__validation=[])
    assert mel.metrics()["mel/kept"].sum() > 0
    weights, other = (last_adapter(run.path) for run in (mel, grpo))
    assert all(torch.equal(weights[name], other[name]) for name in weights)


def test_a_run_ends_with_before_and_after_on_stdout_and_progress_on_stderr(fit, capsys):
    run = fit(**SHORT, trainer__max_steps=2)
    out, err = capsys.readouterr()
    assert [line.split("│")[2].strip() for line in out.splitlines() if "│ toy" in line] == ["0", "2"]
    assert "finished" in out
    assert out.endswith(f"Run folder: {run.path}\n")
    assert "step 2/2  reward" in err
    assert "left" in err


@pytest.mark.parametrize("source", [slow("base"), "checkpoint", slow("adapter")])
def test_validate_scores_a_base_a_checkpoint_or_an_adapter(finished, tmp_path, source):
    before = (finished.path / "metrics.csv").read_text()
    overrides = {"trainer.default_root_dir": "scores"}
    if source == "adapter":
        melrl.export(finished, tmp_path / "adapter")
        overrides["model.adapter"] = tmp_path / "adapter"
    run = melrl.validate(finished.path / "config.yaml", overrides, "last" if source == "checkpoint" else None)
    scored, expected = run.validation(), finished.validation(0 if source == "base" else 4)
    if source == "adapter":  # its step is 0, so its sampled rows have other random numbers
        scored, expected = (rows[rows["sample"].isna()]["text"] for rows in (scored, expected))
    assert scored.equals(expected)
    assert (finished.path / "metrics.csv").read_text() == before
    name = {"base": "Untrained", "checkpoint": "MEL (checkpoint)", "adapter": "adapter"}[source]
    assert set(melrl.compare(run).table["method"]) == {name}


def small(tiny_model, train, validation=(), steps=1, reward=toy_reward, **options):
    model = melrl.PolicyModule(tiny_model(characters=TOY_CHARACTERS), melrl.GRPO())
    problems = [[Problem(q[:9], q, "1") for q in questions] for questions in (train, *validation)]
    data = melrl.RolloutDataModule(problems[0], problems[1:], 2, 4, 8, reward=reward, **options)
    return melrl.Trainer(max_steps=steps).fit(model, data)


def test_an_overlong_problem_is_dropped_from_training_and_scored_wrong_in_validation(tiny_model, caplog):
    run = small(tiny_model, ["a", "b" * 5000], [["ab", "a" * 5000]], reward=lambda *_: True)
    assert "1 too long for the model (row 2)" in caplog.text
    assert "1 too long (row 2)" in caplog.text
    assert run.info["data"]["train"]["problems"] == 1
    rows = run.validation()
    assert list(rows[rows["question"].str.len() > 9]["correct"]) == [False] * 9
    assert run.metrics()["val/average/pass@8"].iloc[0] == 0.5


@pytest.mark.parametrize(("keep", "problems"), [(False, 1), (True, 2)])
def test_overlap_with_validation_is_reported_and_left_out_by_default(tiny_model, caplog, keep, problems):
    run = small(tiny_model, ["a", "b b"], [["B  b"]], keep_overlap=keep)
    assert "1 training problems also stand in" in caplog.text
    assert run.info["data"]["train"]["problems"] == problems


def test_steps_with_no_mixed_group_are_harmless_and_bring_advice(tiny_model, caplog):
    run = small(tiny_model, ["a"], steps=5, reward=lambda *_: 0)
    assert "for 5 steps" in caplog.text
    assert not any(w.any() for name, w in last_adapter(run.path).items() if "lora_B" in name)


def test_a_reward_that_raises_stops_the_run_with_its_cause(tiny_model):
    with pytest.raises(MelrlError, match="ZeroDivisionError"):
        small(tiny_model, ["a"], reward=lambda *_: 1 / 0)


def test_a_token_budget_ends_the_run_with_a_validation(fit, finished, capsys):
    budget = int(finished.metrics()["tokens/generated"][1]) + 1
    settings = {"trainer__max_generated_tokens": budget, "data__evaluation__samples": 0}
    assert fit(**settings, trainer__enable_progress_bar=True).validation_steps() == [0, 2]
    assert f"tokens {budget - 1:,}/{budget:,}" in capsys.readouterr().err
    assert list(fit(**settings, ckpt_path="last").metrics().index) == [0, 1, 2]


@pytest.mark.parametrize("limit", [{"trainer__max_generated_tokens": 1}, slow({"trainer__max_time": "00:00:00:01"})])
def test_the_time_left_ends_at_the_first_limit(fit, capsys, limit):
    fit(**ONE_STEP | {"trainer__max_steps": 10**6}, trainer__enable_progress_bar=True, **limit)
    assert max(re.findall(r"s  (.+) left", capsys.readouterr().err)) in ("0:00:00", "0:00:01")


@pytest.mark.slow
def test_another_logger_is_a_config_change(fit, tmp_path):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "other", "name": "", "version": ""}}
    fit(**SHORT, trainer__logger=logger)
    rows = list(csv.DictReader((tmp_path / "other" / "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["train/reward"]] == ["1", "2", "3", "4"]
    assert [row["step"] for row in rows if row["val/toy/pass@1"]] == ["0", "3", "4"]


class RowWatcher(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        row = melrl.Run(trainer.default_root_dir).metrics().iloc[-1]
        logging.getLogger("watcher").warning("%d %d %s", trainer.global_step, row.name, row.notna()["val/toy/pass@1"])


def test_a_steps_row_is_on_disk_before_the_next_and_lightning_counts_rollout_batches(fit, caplog):
    updates = {"model__optimizer__minibatches": 3, "model__optimizer__passes": 2}
    fit(**SHORT, **updates, trainer__callbacks=[{"class_path": "RowWatcher"}])
    seen = [record.getMessage() for record in caplog.records if record.name == "watcher"]
    assert seen == ["0 0 True", "1 1 False", "2 2 False", "3 3 True"]


@pytest.mark.slow
def test_early_stopping_works(fit):
    stop = {"monitor": "val/toy/pass@1", "mode": "max", "patience": 1, "min_delta": 1}
    run = fit(**SHORT, trainer__callbacks=[{"class_path": "EarlyStopping", "init_args": stop}], trainer__max_steps=9)
    assert last_checkpoint(run.path)["counters"]["step"] == run.metrics().index[-1] == 3


def test_an_argument_that_a_config_cannot_hold_does_not_stop_the_run(tiny_model):
    run = small(tiny_model, ["a"], reward=functools.partial(toy_reward))
    assert run.config["data"]["reward"]["init_args"]["function"] == run.config["data"]["train"] == "<given in Python>"


def never_quite_right(problem, text):
    return len(text) / 100


def test_mel_says_when_a_graded_reward_calls_nothing_right(fit, caplog):
    fit(data__reward=never_quite_right, data__validation=[], trainer__max_steps=2)
    assert caplog.text.count("no rollout counts as right, so MEL cannot") == caplog.text.count("`threshold`") == 1

import pytest

from melrl.errors import MelrlError
from melrl.report import compare
from tests.report.synthetic_runs import write_run


@pytest.fixture
def run(tmp_path):
    def write(*arguments, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return write_run(folder, *arguments, **{"benchmarks": {"A": 6}, "samples": 0, **options})

    return write


def rows(comparison, column="seeds"):
    return comparison.table.query("benchmark == 'Average'").set_index("method")[column].to_dict()


def test_runs_that_differ_only_in_seed_or_in_how_they_are_computed_form_one_method(run):
    incidental = {"trainer.devices": 2, "ckpt_path": "last", "model.compute.micro_batch_tokens": 64}
    found = compare([run("MEL", 0), run("GRPO", 0), run("GRPO", 1, config=incidental)])
    assert rows(found) == {"Untrained": 2, "GRPO": 2, "MEL": 1}
    assert found.differences.loc[0, ["method", "against"]].tolist() == ["MEL", "GRPO"]


def test_methods_are_named_by_the_settings_in_which_they_differ(run):
    def mel(name, **init_args):
        return run("MEL", config={"model.objective.init_args.validator": {"class_path": name, "init_args": init_args}})

    found = compare([run(), mel("a.Replay", tries=1), mel("a.Strict", mask=True)])
    assert list(rows(found)) == ["Untrained", "GRPO", "MEL (validator=Replay)", "MEL (validator=Strict)"]


def test_a_setting_that_differs_beside_the_objective_shows_in_the_names(run):
    found = compare([run(), run("MEL", config={"model.optimizer.learning_rate": 0.1})])
    assert list(rows(found))[1:] == ["GRPO (learning_rate=1e-05)", "MEL (learning_rate=0.1)"]


def test_other_training_problems_under_one_name_make_another_method(run):
    assert len(rows(compare([run(), run(seed=1, info={"data.train.fingerprint": "edited"})]))) == 3


def test_each_base_model_has_its_own_untrained_row(run):
    found = compare([run(), run(config={"model.name": "big"})])
    gains = found.differences[found.differences["against"].str.startswith("Untrained")]
    assert set(zip(gains["method"], gains["against"], strict=True)) == {
        (f"GRPO (name={name})", f"Untrained (name={name})") for name in ("tiny", "big")
    }


def test_methods_are_renamed_by_name_or_folder_but_never_merged_by_it(run):
    runs = [run(), run("MEL")]
    found = compare(runs, names={"GRPO": "Old", str(runs[1]): "New"}, baseline="New")
    assert found.differences.loc[0, ["method", "against"]].tolist() == ["Old", "New"]
    with pytest.raises(MelrlError, match="different methods"):
        compare(runs, names={"MEL": "GRPO"})
    with pytest.raises(MelrlError, match="'GRPO', 'MEL'"):
        compare(runs, baseline="PPO")


def test_a_repeated_seed_counts_once(run):
    found = compare([run(steps=2), run()])
    assert (rows(found)["GRPO"], rows(found, "step")["GRPO"]) == (1, 4)
    assert "no new evidence" in found.notes[0]


def test_unfinished_runs_and_other_intervals_meet_at_the_last_shared_step(run):
    runs = [run(steps=12, every=2), run(seed=1, steps=8, every=3), run("MEL", steps=12, every=3)]
    found = compare([*runs, run("MEL", 1, steps=0), run("MEL", 2, benchmarks={})])
    assert rows(found, "step") == {"Untrained": 0, "GRPO": 6, "MEL": 6}
    curve = found.curves.query("method == 'GRPO' and benchmark == 'A'")
    assert list(zip(curve["step"], curve["seeds"], strict=True)) == [(0, 2), (6, 2), (8, 2), (10, 1), (12, 1)]
    assert len(found.notes) == 3
    with pytest.raises(MelrlError, match=r"share steps \[0, 6\]"):
        compare(runs, step=8)


def test_a_token_budget_arm_is_read_at_each_seeds_end_and_faces_the_other_methods(run):
    arm = [run(seed=s, steps=6 + s, config={"trainer.max_generated_tokens": 6000 + 1100 * s}) for s in (0, 1)]
    found = compare([*arm, run(), run("MEL", tokens_per_step=1625)])
    assert rows(found, "step") == {"Untrained": 0, "GRPO": 4, "MEL": 4, "GRPO (token budget)": 6.5}
    assert "than GRPO (token budget)" in found.verdicts[-1]
    assert "MEL generated 1.00 times as many tokens" in found.verdicts[-1]
    assert found.notes == [f"{arm[1]} was last validated after 7,000 of its 7,100 tokens."]
    captions = [" ".join(each.text().split()) for each in (found, compare([*arm, run(seed=1)], primary="pass@1:curve"))]
    assert "budget is read at its end" in captions[0] and "budget is averaged over all its own" in captions[1]


def test_two_budgets_for_one_seed_are_two_arms(run):
    found = compare([run(steps=steps, config={"trainer.max_generated_tokens": 1000 * steps}) for steps in (2, 4)])
    assert list(rows(found, "tokens").values()) == [0, 2000, 4000]


def test_scored_adapters_are_compared_with_the_scored_base_model_and_pooled_on_request(run):
    runs = [run(steps=0, config={"model.adapter": adapter}) for adapter in ("out/mel-0", "out/mel-1", None)]
    assert rows(compare(runs)) == {"Untrained": 1, "mel-0": 1, "mel-1": 1}
    assert rows(compare(runs, names={"mel-0": "MEL", "mel-1": "MEL"})) == {"Untrained": 1, "MEL": 2}


def test_a_scored_checkpoint_does_not_hold_back_the_trained_runs(run):
    found = compare([run(), run(steps=9, scored_only=True)])
    assert rows(found, "step") == {"Untrained": 0, "GRPO": 4, "GRPO (checkpoint)": 9}


def test_checkpoints_pool_over_seeds_and_never_over_the_steps_of_one_seed(run):
    best_steps = [run("GRPO", seed, steps=3 + seed, scored_only=True) for seed in (0, 1)]
    one_seed = [run("MEL", steps=step, scored_only=True) for step in (2, 6)]
    assert rows(compare([run(steps=0), *best_steps, *one_seed])) == {
        "Untrained": 1,
        "GRPO (checkpoint)": 2,
        "MEL (step=2, checkpoint)": 1,
        "MEL (step=6, checkpoint)": 1,
    }


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"info": {"evaluation.temperature": 1.0}}, "temperature is 0.6 against 1.0"),
        ({"info": {"evaluation.prompt.system": "Hi"}}, "prompt.system is 'unset' against 'Hi'"),
        ({"benchmarks": {"A": 7}}, "their A problems differ"),
        ({"benchmarks": {"B": 6}}, "share no benchmark"),
        ({"benchmarks": {"A": 7}, "info": {"data.validation.A.fingerprint": "f6"}}, "do not cover the same problems"),
    ],
)
def test_runs_that_were_validated_differently_are_refused_with_the_reason(run, other, reason):
    with pytest.raises(MelrlError, match=reason):
        compare([run(), run(seed=1, **other)])


def test_the_average_covers_only_the_benchmarks_that_every_run_has(run):
    found = compare([run(benchmarks={"A": 6, "B": 9}), run("MEL")])
    assert rows(found, "pass@1") == found.table.query("benchmark == 'A'").set_index("method")["pass@1"].to_dict()
    assert "validated on B" in found.notes[0]

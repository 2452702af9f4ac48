import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from melrl.errors import MelrlError
from melrl.report import compare
from melrl.report.rates import pooled
from melrl.runs import Run
from tests.report.synthetic_runs import logged_scores, write_run

MARKUP = "</pre><script>alert(1)</script> \\input{x} $a<b$"
NAME = "=A_1 <b>50% | $^$ &"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    options = {"GRPO": {"gain": -1}, "MEL": {"gain": 4, "tokens_per_step": 1500, "text": MARKUP}}
    return {name: [write_run(folder / f"{name}{s}", name, s, **options[name]) for s in range(3)] for name in options}


@pytest.fixture(scope="module")
def comparison(runs):
    return compare(runs["MEL"] + runs["GRPO"])


@pytest.fixture(scope="module")
def out(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    compare(runs["MEL"] + runs["GRPO"], folder, names={"MEL": NAME})
    return folder


def test_the_table_equals_what_the_saved_completions_give(runs, comparison):
    assert len(comparison.table) == 9
    for row in comparison.table.to_dict("records"):
        step = 0 if row["method"] == "Untrained" else 4
        files = [run / f"validation/step-{step:06d}.jsonl" for run in runs.get(row["method"], runs["GRPO"])]
        scores = [logged_scores([json.loads(line) for line in file.read_text().splitlines()], 4) for file in files]
        for metric in ("pass@1", "avg@4", "pass@4", "finished"):
            name = f"val/{row['benchmark'].replace('Average', 'average')}/{metric}"
            assert row[metric] == pytest.approx(np.mean([one[name] for one in scores]))


def test_pairing_goes_by_problem_id_whatever_the_order_of_the_rows(tmp_path):
    folders = [write_run(tmp_path / name, name, steps=1) for name in ("GRPO", "MEL")]
    before = compare(folders).differences
    file = folders[1] / "validation/step-000001.jsonl"
    file.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    assert compare(folders).differences.equals(before)


def test_a_large_gain_gets_the_headline(runs, comparison):
    (verdict,) = comparison.verdicts
    assert verdict.startswith("MEL is better than GRPO: +")
    assert "Average Pass@1" in verdict and "seed variance is unknown" not in verdict
    (verdict,) = compare([runs["MEL"][0], runs["GRPO"][0]], baseline="MEL", primary="math500/Avg@k").verdicts
    assert verdict.startswith("Cannot tell whether GRPO is better or worse than MEL: -") and "do differ" in verdict
    assert "MATH500 Avg@4" in verdict and "seed variance is unknown" in verdict


def test_seeds_are_paired_only_where_the_methods_share_them_and_their_problems(runs, comparison, tmp_path):
    def paired(found):
        (flag,) = found.differences.query("against == 'GRPO'")["seeds_paired"].unique()
        assert f"with {'paired' if flag else 'unpaired'} seeds" in found.verdicts[0]
        return flag

    shuffled = runs["MEL"][::-1] + runs["GRPO"]
    assert paired(comparison) and compare(shuffled).differences.equals(comparison.differences)
    fewer = compare(shuffled[1:])
    assert not paired(compare(shuffled, pair_seeds=False)) and not paired(fewer)
    assert "seeds [0, 1] and GRPO [0, 1, 2], so they are not paired" in fewer.notes[0]
    assert not paired(compare(runs["GRPO"][:2] + runs["MEL"][1:]))
    elsewhere = [write_run(tmp_path / str(s), "MEL", s, info={"data.train.fingerprint": "other"}) for s in range(3)]
    assert not paired(compare(elsewhere + runs["GRPO"], names={str(runs["GRPO"][0]): "GRPO"}))


def test_the_mean_over_the_curve_takes_the_shared_steps_after_the_start(runs, tmp_path):
    denser = [write_run(tmp_path / str(seed), "MEL", seed, steps=6, every=1) for seed in range(3)]
    found = compare(runs["GRPO"] + denser, primary="aime24/Avg@k:curve")
    logged = [[Run(run).metrics()["val/AIME24/avg@4"][[2, 4]] for run in each] for each in (denser, runs["GRPO"])]
    row = found.differences.query("against == 'GRPO' and benchmark == 'AIME24' and metric == 'avg@4'").iloc[0]
    assert row["estimate"] == pytest.approx(np.mean(logged[0]) - np.mean(logged[1]))
    assert "AIME24 Avg@4 over the curve" in found.verdicts[0] and "after step 0 and up to step 4" in found.text()
    own = [run["scores"]["AIME24"]["avg@4"] for run in found._summary({})["methods"]["MEL"]["runs"]]
    assert own == pytest.approx(np.mean(logged[0], axis=1))


def test_a_smaller_difference_needs_more_problems_and_more_seeds_need_fewer(runs):
    small, large = (compare(runs["MEL"] + runs["GRPO"], detect=points) for points in (10, 30))
    assert (small.sizes_needed["problems"] > large.sizes_needed["problems"]).all()
    assert large.sizes_needed["problems"].is_monotonic_decreasing
    assert "Detecting 30.0 points would take about 3 seeds with " in large.verdicts[0]


def test_rates_are_pooled_by_their_analyses_over_a_window():
    steps = {"mel/written": [0, 1, 3, *[0] * 10], "mel/retention": [None, 1, 0, *[None] * 10]}
    steps |= {"mel/leak_rate": [None, 1, 1 / 3, *[None] * 10], "mel/retention_leaking": steps["mel/retention"]}
    found = pooled(pd.DataFrame(steps)).fillna(-1)
    assert list(found["mel/retention"]) == [-1, 1, *[0.25] * 9, 0, -1]
    assert found["mel/retention_leaking"][2] == pytest.approx(0.5)


def test_a_chart_of_rates_is_pooled_and_says_so(runs, comparison):
    chart = comparison.training_chart("mel/retention")
    logged = np.mean([Run(run).metrics()["mel/retention"].mean() for run in runs["MEL"]])
    assert chart.axes[0].lines[0].get_ydata()[-1] == pytest.approx(logged)
    assert "last 10 steps" in chart.texts[0].get_text()


@pytest.mark.parametrize(("gain", "finished", "share"), [(0, 1.0, 1), (3, 0.4, 0)])
def test_a_gain_is_split_into_finishing_more_and_being_right_more(tmp_path, gain, finished, share):
    options = {"benchmarks": {"A": 500}, "every": 4, "finishing": lambda step: finished if step else 0.4}
    found = compare([write_run(tmp_path, gain=gain, **options)]).differences.set_index("metric").loc["avg@4"].iloc[0]
    assert found["from_finishing"] / found["estimate"] == pytest.approx(share, abs=0.15)


def test_the_best_step_is_labelled_as_selected(tmp_path):
    found = compare([write_run(tmp_path, finishing=lambda step: float(step == 2))])
    assert (found.table["step"].max(), found.best_table["step"].max()) == (4, 2)
    assert "selected on the validation" in " ".join(found.text(best=True).split())


def test_charts_have_the_papers_look_and_the_logged_values(runs, comparison):
    (axes,) = comparison.chart("AIME24").axes
    labels = axes.get_title(), axes.get_xlabel(), axes.get_ylabel()
    assert labels == ("Benchmark: AIME24", "Training Step", "Validation Score")
    assert [(line.get_color(), line.get_marker()) for line in axes.lines] == [("#2f6fbf", "o"), ("#e8466e", "^")]
    logged = np.mean([Run(run).metrics()["val/AIME24/pass@1"].dropna() for run in runs["MEL"]], axis=0)
    assert axes.lines[1].get_ydata() == pytest.approx(logged)
    assert len(axes.collections) == 2


def test_the_equal_compute_axes_count_tokens_and_training_time_without_validation(comparison):
    assert list(comparison.chart(x="tokens").axes[0].lines[1].get_xdata()) == [0, 3000, 6000]
    assert list(comparison.chart(x="time").axes[0].lines[1].get_xdata()) == [0, 4, 8]
    assert list(comparison.training_chart("mel/retention", x="time").axes[0].lines[0].get_xdata()) == [2, 4, 6, 8]


@pytest.mark.parametrize("asked", [{"benchmark": "GSM8K"}, {"metric": "avg@8"}, {"x": "epoch"}])
def test_a_chart_that_cannot_be_drawn_lists_the_choices(comparison, asked):
    with pytest.raises(MelrlError, match="Choose from"):
        comparison.chart(**asked)


def test_every_chart_is_saved_as_png_and_svg(out):
    stems = {path.stem for path in out.glob("*.png")}
    assert stems == {path.stem for path in out.glob("*.svg")}
    assert {"benchmark-MATH500", "benchmark-Average", "overview", "overview-tokens", "mel-leak_rate"} <= stems


def test_the_page_is_self_contained_and_keeps_model_text_as_text(out):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((out / "report.html").read_text(encoding="utf-8"))
    assert {MARKUP, NAME, "Kept", "Rejected"} <= set(texts)
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert {attributes["src"][:5] for _, attributes in tags if "src" in attributes} == {"data:"}


def test_the_best_steps_warning_stands_under_the_latex_table_and_not_in_it(out):
    assert "selected on the validation" in (out / "table-best.tex").read_text().partition(r"\end{tabular}")[2]


def test_names_stay_text_in_every_table(out):
    assert r"=A\_1 \textless{}b\textgreater{}50\% \textbar{} \$" in (out / "table.tex").read_text()
    assert r"| =A\_1 \<b\>50% \| \$^\$ \& |" in (out / "table.md").read_text()
    assert f"'{NAME}" in {row["method"] for row in csv.DictReader((out / "table.csv").read_text().splitlines())}


def test_the_summary_holds_the_numbers_and_no_problem_or_model_text(out, comparison):
    text = (out / "summary.json").read_text()
    assert not any(part in text for part in ("alert(1)", "problem text", "model text", "NaN"))
    summary = json.loads(text)
    assert [row["avg@4"] for row in summary["table"]] == pytest.approx(list(comparison.table["avg@4"]))
    assert len(summary["curves"]) == len(comparison.curves)
    counts = summary["methods"][NAME]["experiences"]
    assert (counts["outcomes"], counts["leaking_kept"], counts["clean"]) == ({"kept": 12, "rejected": 12}, 12, 0)


def test_a_notebook_gets_the_verdict_and_a_chart_without_page_wide_styles(comparison):
    html = comparison._repr_html_()
    assert "MEL is better than GRPO" in html and "<img" in html and "<style" not in html


def test_a_reward_is_judged_in_its_own_units(runs, tmp_path):
    def paying_ten(run):
        copy = Path(shutil.copytree(run, tmp_path / run.name))
        for file in copy.glob("validation/*"):
            file.write_text(file.read_text().replace('"reward": 1.0', '"reward": 10.0'))
        return copy

    judged = compare([paying_ten(run) for each in runs.values() for run in each], primary="MATH500/reward")
    by_metric = judged.differences.query("against == 'GRPO' and benchmark == 'MATH500'").set_index("metric")
    reward, accuracy = (by_metric.loc[name, ["estimate", "low", "high", "detectable"]] for name in ("reward", "pass@1"))
    assert list(reward) == pytest.approx(list(10 * accuracy)) and reward["low"] > 1
    assert f"MEL is better than GRPO: {reward['estimate']:+.3f} in MATH500 Reward" in judged.verdicts[0]
    assert f" {judged.table['reward'].max():.3f} " in judged.text()
    assert judged.chart().axes[0].get_ylabel() == "Mean Reward"
    assert judged.chart(metric="avg@k").axes[0].get_ylabel() == "Validation Score"

import json
import shutil

from melrl.cli import main
from tests.report.synthetic_runs import write_run


def test_compare_prints_the_table_and_the_verdict(tmp_path, capsys):
    runs = [str(write_run(tmp_path / name, name)) for name in ("GRPO", "MEL")]
    assert main(["compare", runs[0], "--name", "MEL", "[bold]Ours", runs[1], "--primary=avg@k", "--step=2"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "at step 2" in printed and "Average [bold]Ours 1 2 " in printed and "of Average Avg@4" in printed


def test_a_lone_scored_model_still_gets_a_report(tmp_path):
    run = write_run(tmp_path / "run", steps=0, samples=0, benchmarks={"../a b": 1})
    assert main(["compare", str(run), "--out", str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/summary.json").read_text())["differences"] == []
    assert (tmp_path / "out/benchmark-..-a-b.png").is_file()


def test_a_folder_that_is_no_run_gets_one_message(tmp_path, capsys):
    assert main(["compare", str(tmp_path)]) == 1
    assert "is not a run folder" in capsys.readouterr().err


def test_a_report_among_the_runs_is_passed_over(tmp_path, capsys):
    run = write_run(tmp_path / "run", steps=0, samples=0, benchmarks={"quiz": 1})
    assert main(["compare", str(run), "--out", str(tmp_path / "report")]) == 0
    shutil.copy(tmp_path / "report/report.html", run)  # a run that holds a report is still a run
    alone = capsys.readouterr().out
    assert main(["compare", *map(str, tmp_path.iterdir())]) == 0
    assert capsys.readouterr().out == alone

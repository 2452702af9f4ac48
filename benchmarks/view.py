"""`melrl view` on an invented run of the paper's size: 1,024 rollouts of 1,500 tokens a step, and its validations.

python benchmarks/view.py --steps 35 140    # about 5 GB of disk. With chromium on PATH, it also opens pages
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from melrl.runs.writer import RunWriter

BENCHMARKS = {"math500": 500, "olympiadbench": 675, "amc23": 40, "aime24": 30, "aime25": 30}
# Linux's own count, which unlike getrusage's does not start from the parent's.
VIEW = "import melrl, sys; melrl.view(sys.argv[1]); print(*(x for x in open('/proc/self/status') if 'VmHWM' in x))"
WORDS = ["so", "the", "sum", r"\frac{1}{2}", "x<y", "is", "then", "12", "=", "we", "get", "\n"]


def write_run(path: Path, steps: int) -> None:
    chance, writer = random.Random(0), RunWriter(path)
    texts = [" ".join(chance.choices(WORDS, k=1500)) for _ in range(50)]

    def rollout(problem: int, sample: int | None) -> dict:
        right, question = chance.random() < 0.5, texts[problem % 50][:300]
        grade = {"status": "right" if right else "wrong", "correct": right, "reward": float(right), "length": 1500}
        return {
            "problem_id": str(problem),
            "question": question,
            "answer": "7",
            "sample": sample,
            **grade,
            "text": chance.choice(texts),
        }

    def lesson(problem: int) -> dict:
        wrong, right, replay = chance.choices(texts, k=3)
        chain = {"wrong": wrong, "right": right, "replays": [{"text": replay, "correct": True}], "text": wrong[:2000]}
        return rollout(problem, 0) | chain | {"leak": False, "outcome": "kept", "kept": True}

    writer.write_config({"model": {"name": "invented"}, "trainer": {"max_steps": steps, "save_all_rollouts": True}})
    writer.write_info({"data": {"validation": {name: {"problems": size} for name, size in BENCHMARKS.items()}}})
    for step in range(steps + 1):
        metrics = {f"train/{name}": chance.random() for name in ("reward", "length", "entropy", "grad_norm")}
        if step:
            rows = (
                rollout(problem, sample) | {"prompt": texts[0][:500]} for problem in range(128) for sample in range(8)
            )
            writer.append_records("rollouts", step, rows)
            writer.append_records("experiences", step, map(lesson, range(128)))
        if step % 10 == 0:
            rows = (
                rollout(problem, sample) | {"benchmark": name}
                for name, size in BENCHMARKS.items()
                for problem in range(size)
                for sample in (None, *range(8))
            )
            writer.write_validation(step, rows)
            metrics |= {f"val/{name}/pass@1": 0.5 for name in BENCHMARKS}
        writer.write_metrics(step, metrics)
    writer.close()


def seconds_to_open(folder: Path) -> dict[str, float]:
    """For the largest page of each kind: until it has loaded, and drawn a frame."""
    from playwright.sync_api import sync_playwright

    kinds = ("index", "steps", "rollouts", "validation", "problems", "lessons")
    seconds = {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in kinds:
            largest, start = (
                max(folder.glob(f"{kind}*.html"), key=lambda path: path.stat().st_size),
                time.perf_counter(),
            )
            page.goto(largest.as_uri())
            page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            seconds[kind] = round(time.perf_counter() - start, 2)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[35, 140])
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), steps)
            start = time.perf_counter()
            said = subprocess.run([sys.executable, "-c", VIEW, folder], check=True, stdout=subprocess.PIPE, text=True)
            result = {"steps": steps, "seconds": round(time.perf_counter() - start, 1), "peak": said.stdout.strip()}
            print(json.dumps(result | {"to open": shutil.which("chromium") and seconds_to_open(Path(folder, "view"))}))

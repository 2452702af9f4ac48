"""Run folders in the trainer's format, with scores drawn from a known model."""

import numpy as np

from melrl.runs.writer import RunWriter

BENCHMARKS = {"MATH500": 24, "AIME24": 10}


def write_run(
    path,
    objective="GRPO",
    seed=0,
    *,
    steps=4,
    every=2,
    gain=0.5,
    samples=4,
    benchmarks=BENCHMARKS,
    tokens_per_step=1000,
    finishing=lambda step: 0.9,
    config=None,
    info=None,
    text="model text",
    scored_only=False,
):
    """`gain` is the rise in log-odds over 4 steps. `config` and `info` map dotted keys to other values.

    `scored_only` gives what `melrl validate` writes for a checkpoint at `steps`.
    """
    init_args = {"base": {"class_path": "melrl.objectives.GRPO", "init_args": {}}} if objective == "MEL" else {}
    settings = {
        "seed_everything": seed,
        "model": {
            "name": "tiny",
            "objective": {"class_path": f"melrl.objectives.{objective}", "init_args": init_args},
            "adapter": None,
            "optimizer": {"learning_rate": 1e-5},
            "compute": {"micro_batch_tokens": 512},
        },
        "data": {"train": "svamp", "validation": list(benchmarks), "group_size": 8},
        "trainer": {"max_steps": steps, "max_generated_tokens": None, "default_root_dir": str(path)},
    }
    validation = {name: {"problems": size, "fingerprint": f"f{size}"} for name, size in benchmarks.items()}
    facts = {
        "hardware": {"cpu": "test"},
        "data": {"train": {"name": "svamp", "problems": 700, "fingerprint": "t"}, "validation": validation},
        "evaluation": {"samples": samples, "temperature": 0.6, "prompt": {"system": None}},
    }
    writer = RunWriter(path)
    writer.write_config(_override(settings, config))
    writer.write_info(_override(facts, info))
    random = np.random.default_rng([seed, *objective.encode()])
    for step in [steps] if scored_only else range(steps + 1):
        values = {"tokens/generated": step * tokens_per_step}
        if step and not scored_only:
            values |= {"time/step": 2.0, "train/reward": 0.2 + 0.01 * step * gain + 0.05 * random.random()}
            values |= {"train/length": 100 + 9 * random.random(), "train/entropy": 1 / (1 + 0.02 * step)}
        if step and not scored_only and objective == "MEL":
            values |= {"mel/retention": 0.3 + 0.1 * random.random(), "mel/leak_rate": 0.2 + 0.1 * random.random()}
            writer.append_records("experiences", step, [_experience(text, kept) for kept in (True, False)])
        if benchmarks and (step % every == 0 or step == steps):
            sampling = random if step else np.random.default_rng(seed)
            rows = list(_completions(benchmarks, samples, step, gain, finishing(step), sampling, text))
            writer.write_validation(step, rows)
            values |= {"time/validation": 50.0, **logged_scores(rows, samples)}
        writer.write_metrics(step, values)
    writer.close()
    return path


def logged_scores(rows, samples):
    """The `val/` metrics, in plain Python so that they check the report's data frames."""
    scores = {}
    for benchmark in {row["benchmark"] for row in rows}:
        greedy = [row for row in rows if row["benchmark"] == benchmark and row["sample"] is None]
        sampled = [row for row in rows if row["benchmark"] == benchmark and row["sample"] is not None]
        found = {"pass@1": sum(row["correct"] for row in greedy), "finished": sum(row["finished"] for row in greedy)}
        if samples:
            found[f"avg@{samples}"] = sum(row["correct"] for row in sampled) / samples
            found[f"pass@{samples}"] = len({row["problem_id"] for row in sampled if row["correct"]})
        scores[benchmark] = {metric: count / len(greedy) for metric, count in found.items()}
    scores["average"] = {metric: sum(one[metric] for one in scores.values()) / len(scores) for metric in found}
    return {f"val/{name}/{metric}": value for name, one in scores.items() for metric, value in one.items()}


def _completions(benchmarks, samples, step, gain, finishing, random, text):
    for benchmark, size in benchmarks.items():
        fixed = np.random.default_rng(size)
        for problem, ease in enumerate(fixed.normal(-0.5, 1.5, size)):
            for sample in (None, *range(samples)):
                draws = fixed if step == 0 and sample is None else random
                finished = bool(draws.random() < finishing)
                correct = bool(draws.random() < 1 / (1 + np.exp(-ease - gain * step / 4))) and finished
                yield {
                    "benchmark": benchmark,
                    "problem_id": str(problem),
                    "question": "problem text",
                    "answer": "7",
                    "sample": sample,
                    "text": text,
                    "finished": finished,
                    "length": 20,
                    "status": "correct" if correct else "wrong",
                    "correct": correct,
                    "reward": float(correct),
                }


def _experience(text, kept):
    return {
        **dict.fromkeys(("question", "wrong", "right", "text", "bifurcation", "critique", "heuristic"), text),
        "problem_id": "p",
        "answer": "7",
        "replays": [{"text": text, "correct": kept}],
        "leak": kept or None,
        "outcome": "kept" if kept else "rejected",
        "kept": kept,
    }


def _override(tree, changes):
    for key, value in (changes or {}).items():
        *parents, last = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return tree

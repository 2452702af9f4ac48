"""A warm GRPO step in melrl and in TRL, on the CPU, in turn and in separate processes. Needs the `bench` extra."""

import argparse
import json
import sys
import tempfile
import timeit
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from harness import Work, describe_machine, measure

WARM = Work(steps=2)
HALF = WARM.problems * WARM.group_size // 2
TOKEN_TOLERANCE = 0.2


def matrix_rate(dtype: str) -> float:
    """This machine's best FLOP/s on a large product."""
    left, right = (torch.randn(rows, 576).to(getattr(torch, dtype)) for rows in (1024, 1536))
    seconds = min(timeit.repeat(lambda: left @ right.T, number=1, repeat=30))
    return 2 * left.numel() * len(right) / seconds


def floor_seconds(report: dict[str, Any], rate: float) -> float:
    """Sampling is one pass over each prompt and token, and the update two: the frozen weights get no gradient."""
    products = report["layer_weights"] * (report["prompt_tokens"] + report["tokens"])
    products += report["head_weights"] * report["tokens"]
    return 3 * 2 * products / rate


def tune_trl(rates: dict[str, float], work: Work) -> tuple[dict[str, Any], list[str]]:
    """TRL's best settings, one at a time, on the full step. A probe runs the phases that its setting can change, stops
    halfway through the update's micro-batches, and is cut short once it has lost."""
    notes: list[str] = []

    def probe(settings: dict[str, Any], limit: float | None, **part: Any) -> dict[str, Any] | None:
        try:
            report = measure("trl", work, limit, **settings, **{"rows_to_train": HALF} | part)
            outcome = (
                "slower" if report is None else "sampling {sampling:.1f} s, update {update:.1f} s".format(**report)
            )
        except RuntimeError as error:
            if limit is None:
                raise
            report, outcome = None, f"failed: {str(error).strip().splitlines()[-1][:150]}"
        notes.append(f"{settings}: {outcome}")
        print("TRL probe", notes[-1], file=sys.stderr)
        return report

    best = {"dtype": max(rates, key=rates.__getitem__), "micro_batch": 8, "continuous": False}
    with tempfile.TemporaryDirectory() as folder:
        samples = f"{folder}/samples"
        record: Any = probe(best, None, samples=samples)
        if best["dtype"] == "bfloat16":  # fp32 casts less, and may win. Emulated bf16 cannot
            other = probe(best | {"dtype": "float32"}, record["seconds"] + record["update"])
            if other and other["seconds"] + other["update"] < record["seconds"] + record["update"]:
                best, record = best | {"dtype": "float32"}, other
        for key, value, phase, part in (
            ("micro_batch", 4, "update", {"samples": samples}),
            ("micro_batch", 16, "update", {"samples": samples}),
            ("micro_batch", 32, "update", {"samples": samples}),
            ("continuous", True, "sampling", {"rows_to_train": 0}),
        ):
            report = probe(best | {key: value}, record[phase], **part)
            if report and report[phase] < record[phase]:
                best, record = best | {key: value}, record | {phase: report[phase]}
    return best, notes


def summarise(reports: list[Any]) -> dict[str, Any]:
    means = {key: fmean(report[key] for report in reports) for key in ("seconds", "sampling", "update", "tokens")}
    return means | {
        "tokens_per_second": means["tokens"] / means["sampling"],
        "peak_gb": max(report["peak_gb"] for report in reports),
        "each_step": [report["seconds"] for report in reports],
    }


def benchmark(rounds: int, trl_settings: dict[str, Any] | None) -> dict[str, Any]:
    rates = {dtype: matrix_rate(dtype) for dtype in ("float32", "bfloat16")}
    settings, probes = (trl_settings, []) if trl_settings else tune_trl(rates, Work())
    ours_each: list[Any] = []
    theirs_each: list[Any] = []
    for seed in range(rounds):
        ours_each.append(measure("melrl", replace(WARM, seed=seed)))
        theirs_each.append(measure("trl", replace(WARM, seed=seed), **settings))
        print(f"melrl {ours_each[-1]['seconds']:.1f} s, TRL {theirs_each[-1]['seconds']:.1f} s", file=sys.stderr)
    ours, theirs = summarise(ours_each), summarise(theirs_each)
    if abs(ours["tokens"] / theirs["tokens"] - 1) > TOKEN_TOLERANCE:
        sys.exit(f"The work differs: melrl generated {ours['tokens']:.0f} tokens, and TRL {theirs['tokens']:.0f}.")
    real: Any = measure("melrl", replace(WARM, mixed=False))
    dtype = ours_each[0]["dtype"]
    rate = max(rates[dtype], matrix_rate(dtype))
    floor = fmean(floor_seconds(report, rate) for report in ours_each)
    return {
        "speedup": theirs["seconds"] / ours["seconds"],
        "memory_ratio": ours["peak_gb"] / theirs["peak_gb"],
        "sampling_speedup": ours["tokens_per_second"] / theirs["tokens_per_second"],
        # TRL trains on every group whatever its rewards, so its time serves both rows.
        "real_reward_speedup": theirs["seconds"] / real["seconds"],
        "floor_seconds": floor,
        "floor_ratio": ours["seconds"] / floor,
        "speedup_at_floor": theirs["seconds"] / floor,
        "gflops": rate / 1e9,
        "dtype": dtype,
        "machine": describe_machine(),
        "melrl": ours | {"dtype": dtype},
        "melrl_real_reward": summarise([real]) | {"mixed_groups": real["metrics"]["train/mixed_groups"]},
        "trl": theirs | {"settings": settings, "probes": probes},
    }


def table(result: dict[str, Any]) -> str:
    row = "{name:20}{seconds:8.1f}{sampling:10.1f}{update:8.1f}{tokens:8.0f}{tokens_per_second:10.0f}{peak_gb:9.2f}"
    names = {"trl": "TRL", "melrl": "melrl", "melrl_real_reward": "melrl, real reward"}
    return "\n".join(
        [
            "{machine}; melrl in {melrl[dtype]}; TRL with {trl[settings]}".format(**result),
            f"{'':20}  step s  sampling  update  tokens  tokens/s  peak GB",
            *(row.format(name=name, **result[key]) for key, name in names.items()),
            "Speed-up {speedup:.2f}, sampling {sampling_speedup:.2f}, memory ratio {memory_ratio:.2f}".format(**result),
            "With the real reward {real_reward_speedup:.2f}, as {melrl_real_reward[mixed_groups]:.0%} of groups were "
            "mixed".format(**result),
            "Floor {floor_seconds:.1f} s at {gflops:.0f} GFLOP/s: melrl takes {floor_ratio:.2f} of it".format(**result),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object, and the table on standard error")
    parser.add_argument("--rounds", type=int, default=1, help="steps to time on each side, each after a warm-up")
    parser.add_argument("--trl", type=json.loads, help="TRL's settings from an earlier run's JSON, to skip its tuning")
    options = parser.parse_args()
    result = benchmark(options.rounds, options.trl)
    print(table(result), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(result))

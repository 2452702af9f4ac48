"""Methods x settings x seeds from one config, ending with their comparison."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from melrl.config.cli import Configs, to_arguments
from melrl.errors import require, require_at_least
from melrl.report import Comparison, compare
from melrl.report.scores import CURVE, Primary
from melrl.report.sweep import Candidate, Sweep
from melrl.runs import Run
from melrl.workflows.study.arms import (
    Arm,
    Grid,
    check_comparable,
    check_grid,
    check_same_problems,
    expand_grid,
    method_arm,
)
from melrl.workflows.study.jobs import Job, Slot, assign_slots, run_all

log = logging.getLogger("melrl")

# The token budget ends the equal-token arm. This only bounds it, as a multiple of the others' steps.
EQUAL_TOKENS_MAX_STEPS = 100


def study(
    config: Configs,
    out: str | Path,
    *,
    methods: Sequence[str] = ("GRPO", "MEL"),
    seeds: Sequence[int] = (0, 1, 2),
    equal_tokens: bool = False,
    primary: str = "pass@1",
    overrides: Mapping[str, Any] | None = None,
    grid: Grid | None = None,
    holdout: int = 0,
    sweep_seeds: Sequence[int] | None = None,
    jobs: int | None = None,
    devices: Sequence[int] = (),
) -> Comparison:
    """Train each method on each seed under `out`, and compare them in `out/report`. Calling it again resumes.

    Args:
        config: As for `fit`.
        out: The study's folder.
        methods: Each is an objective's name or class path, or an overlay config's name or path.
        seeds: The seeds of each method.
        equal_tokens: Add a GRPO arm that trains until it has generated as many tokens as MEL did on the same seed.
        primary: The score that gets the headline verdict, as for `compare`.
        overrides: As for `fit`, for every run.
        grid: Values to try, by dotted key. Each method is trained with each combination.
        holdout: First try the grid on this many held-out training problems, in `out/sweep`. Then train and compare
            only each method's best setting.
        sweep_seeds: The seeds of that first stage. By default, `seeds`.
        jobs: How many runs train side by side. By default one, or as many as `devices` hold.
        devices: The GPUs to share out between them. By default, all.
    """
    out, grid, shared = Path(out).expanduser(), grid or {}, to_arguments(config, overrides, None)
    plain = [method_arm(method, shared) for method in methods]
    names = {arm.method for arm in plain}
    require(bool(methods) and len(names) == len(methods), "A study needs methods, each with a name of its own.")
    for each in (seeds, seeds if sweep_seeds is None else sweep_seeds):
        require(bool(each) and len(set(each)) == len(each), "A study needs seeds that differ.")
    require(not equal_tokens or "MEL" in methods, "The equal-token arm takes its budget from the method MEL: add it.")
    require_at_least("A study's holdout", holdout, 0)
    require(bool(grid) or not holdout, "A holdout chooses among the settings of a grid: give one.")
    require(bool(holdout) or sweep_seeds is None, "sweep_seeds are for choosing on a holdout: give one.")
    require(
        not (equal_tokens and grid) or "GRPO" in methods, "The equal-token arm takes its setting from GRPO: add it."
    )
    check_grid(grid, overrides or {}, plain)
    arms = [arm for method in plain for arm in expand_grid(method, grid)]
    check_comparable(arms, primary)
    decays = any(arm.parsed.model.optimizer.schedule != "constant" for arm in arms)
    require(not (equal_tokens and decays), "The equal-token arm has no set last step: use a constant schedule.")
    slots = _slots(arms, jobs, devices)

    if holdout:
        arms = _choose(arms, out / "sweep", sweep_seeds or seeds, holdout, primary, slots)
    controls = [arm for arm in arms if arm.method == "GRPO"] or [method_arm("GRPO", shared)]
    folders = _train(arms, controls if equal_tokens else [], out, seeds, slots)
    comparison, candidates = compare(folders, primary=primary), [_candidate(arm, out, seeds) for arm in arms]
    if holdout:
        chosen = "; ".join(candidate.label for candidate in candidates)
        note = f"Chosen on {holdout:,} held-out training problems, in {out / 'sweep'}: {chosen}."
    elif grid:
        Sweep(candidates, primary).save(out / "report")
        note = "Picking a setting by these scores makes its score too high. A holdout chooses without them."
    if grid:
        log.warning(note)
        comparison.notes.append(note)
    comparison.save(out / "report")
    return comparison


def _slots(arms: Sequence[Arm], jobs: int | None, devices: Sequence[int]) -> list[Slot]:
    trainers, models = [arm.parsed.trainer for arm in arms], [arm.parsed.model for arm in arms]
    on_gpu = trainers[0].strategy.root_device.type == "cuda"
    slots = assign_slots(jobs, devices, max(trainer.num_devices for trainer in trainers), on_gpu)
    clash = len(slots) > 1 and any(model.lora is None and getattr(model.sampler, "url", None) for model in models)
    require(not clash, "Runs that train all weights cannot share a vLLM server. Take out its url, or run one job.")
    return slots


def _choose(
    arms: Sequence[Arm], out: Path, seeds: Sequence[int], holdout: int, primary: str, slots: Sequence[Slot]
) -> list[Arm]:
    """Each method's best arm, from runs that never score a benchmark."""
    check_same_problems(arms)
    contested = [arm for arm in arms if sum(other.method == arm.method for other in arms) > 1]
    require(bool(contested), "A holdout chooses among the settings of a grid, and this grid has only one.")
    trials = [replace(arm, base_arguments=[*arm.base_arguments, f"--data.holdout={holdout}"]) for arm in contested]
    for folder in _train(trials, [], out, seeds, slots):
        require(not _is_out_of_time(Run(folder)), f"{folder} ran out of time. The same command resumes the study.")
    _, metric, over_curve = Primary.parse(primary)
    sweep = Sweep([_candidate(arm, out, seeds) for arm in trials], metric + CURVE * over_curve)
    sweep.save(out)
    sweep.warn_of_ties_and_edges()
    losers = [arm for index, arm in enumerate(contested) if index not in sweep.best]
    return [arm for arm in arms if arm not in losers]


def _is_out_of_time(run: Run) -> bool:
    limits, tokens = run.config["trainer"], run.metrics()["tokens/generated"]
    ended = tokens.index[-1] >= limits["max_steps"] or tokens.iloc[-1] >= (limits["max_generated_tokens"] or math.inf)
    return bool(limits["max_time"]) and not ended


def _candidate(arm: Arm, out: Path, seeds: Sequence[int]) -> Candidate:
    return Candidate(arm.method, arm.setting, [arm.folder(out, seed) for seed in seeds])


def _train(
    arms: Sequence[Arm], controls: Sequence[Arm], out: Path, seeds: Sequence[int], slots: Sequence[Slot]
) -> list[Path]:
    """Train each arm on each seed. Each of `controls` trains again, with the token budget of the closest MEL arm."""
    planned = []
    for seed in seeds:  # seed by seed, so that an unfinished study is still balanced
        planned += [(arm, Job(arm.folder(out, seed), seed, arm.arguments)) for arm in arms]
        for arm in controls:
            rivals = [each for each in arms if each.method == "MEL"]
            rival = max(rivals, key=lambda each: len(each.setting.items() & arm.setting.items()))
            if len(rivals) > 1 and seed == seeds[0]:
                names = (_candidate(each, out, seeds).label for each in (arm, rival))
                log.warning("The equal-token arm of %s takes its budget from %s.", *names)
            folder = arm.folder(out, seed, "-equal-tokens")
            planned.append((arm, Job(folder, seed, arm.arguments, rival.folder(out, seed), _token_budget)))
    folders = [job.folder for _, job in planned]
    require(len(set(folders)) == len(folders), "Two values of the grid end alike, and would share a folder's name.")
    for arm, job in planned:
        arm.require_same_settings(job.folder, job.seed)
    run_all([job for _, job in planned], slots)
    return folders


def _token_budget(rival: Path) -> list[str]:
    tokens = Run(rival).metrics()["tokens/generated"]
    return [
        f"--trainer.max_generated_tokens={int(tokens.iloc[-1])}",
        f"--trainer.max_steps={EQUAL_TOKENS_MAX_STEPS * tokens.index[-1]}",
    ]

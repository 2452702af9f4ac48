"""Methods x settings x seeds from one config, ending with their comparison."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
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

EQUAL_TOKENS = "-equal-tokens"
# The token budget ends an equal-token arm. This only bounds it, as a multiple of the others' steps.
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
        equal_tokens: Find the method that generated the most tokens. Then train GRPO and each other method again, until
            it has generated as many as that one did on the same seed.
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
    require(not equal_tokens or names != {"GRPO"}, "Equal tokens need a method to set against GRPO: add one.")
    require_at_least("A study's holdout", holdout, 0)
    require(bool(grid) or not holdout, "A holdout chooses among the settings of a grid: give one.")
    require(bool(holdout) or sweep_seeds is None, "sweep_seeds are for choosing on a holdout: give one.")
    require(not (equal_tokens and grid) or "GRPO" in names, "The equal-token arm takes its setting from GRPO: add it.")
    check_grid(grid, overrides or {}, plain)
    arms = [arm for method in plain for arm in expand_grid(method, grid)]
    check_comparable(arms, primary)
    for model in (arm.parsed.model for arm in arms if equal_tokens):
        require(model.optimizer.schedule == "constant", "An equal-token arm has no last step: use a constant schedule.")
        require(model.objective.needs_rollouts, f"{type(model.objective).__name__} generates no tokens to make equal.")
    slots = _slots(arms, jobs, devices)

    if holdout:
        arms = _choose(arms, out / "sweep", sweep_seeds or seeds, holdout, primary, slots)
    controls = [*arms, *[method_arm("GRPO", shared)] * ("GRPO" not in names)] if equal_tokens else []
    for arm, seed in product(controls, seeds):
        arm.require_same_settings(arm.folder(out, seed, EQUAL_TOKENS), seed)
    folders = _train(arms, out, seeds, slots)
    if equal_tokens:
        folders += _train_for_equal_tokens(controls, arms, out, seeds, slots)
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
    for folder in _train(trials, out, seeds, slots):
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


def _train(arms: Sequence[Arm], out: Path, seeds: Sequence[int], slots: Sequence[Slot]) -> list[Path]:
    planned = [(arm, seed) for seed in seeds for arm in arms]  # seed by seed, so that an unfinished study is balanced
    folders = [arm.folder(out, seed) for arm, seed in planned]
    require(len(set(folders)) == len(folders), "Two values of the grid end alike, and would share a folder's name.")
    for arm, seed in planned:
        arm.require_same_settings(arm.folder(out, seed), seed)
    run_all([Job(arm.folder(out, seed), seed, arm.arguments) for arm, seed in planned], slots)
    return folders


def _train_for_equal_tokens(
    controls: Sequence[Arm], trained: Sequence[Arm], out: Path, seeds: Sequence[int], slots: Sequence[Slot]
) -> list[Path]:
    """Train each control of another method with the tokens of the costliest method, at its closest setting."""
    spent = {
        (arm, seed): Run(arm.folder(out, seed)).metrics()["tokens/generated"] for arm, seed in product(trained, seeds)
    }
    costliest = max(trained, key=lambda arm: sum(spent[arm, seed].iloc[-1] for seed in seeds)).method
    rivals, jobs = [arm for arm in trained if arm.method == costliest], []
    for seed, arm in product(seeds, (arm for arm in controls if arm.method != costliest)):
        rival = max(rivals, key=lambda each: len(each.setting.items() & arm.setting.items()))
        if seed == seeds[0]:
            names = (_candidate(each, out, seeds).label for each in (arm, rival))
            log.warning("The equal-token arm of %s takes its budget from %s.", *names)
        tokens = spent[rival, seed]
        budget = [
            f"--trainer.max_generated_tokens={int(tokens.iloc[-1])}",
            f"--trainer.max_steps={EQUAL_TOKENS_MAX_STEPS * tokens.index[-1]}",
        ]
        jobs.append(Job(arm.folder(out, seed, EQUAL_TOKENS), seed, [*arm.arguments, *budget]))
    run_all(jobs, slots)
    return [job.folder for job in jobs]

"""A study's arms: each method with each setting of the grid. They are checked before anything trains."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, cast

from melrl import limits
from melrl.config.cli import CommandLine, as_typed, parse, to_arguments
from melrl.config.packaged import packaged_configs
from melrl.credentials import is_secret
from melrl.errors import require
from melrl.report.methods import OBJECTIVE
from melrl.report.scores import AVERAGE, REWARD, Primary, differing, flatten, scoring
from melrl.runs import Run
from melrl.runs.changes import INCIDENTAL, config_changes, key_of
from melrl.runs.layout import is_run
from melrl.training.describe import defaults_of, describe, evaluation_of
from melrl.training.trainer import Trainer

log = logging.getLogger("melrl")
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Arm:
    method: str  # its short name
    setting: Mapping[str, str]
    base_arguments: Sequence[str]

    @property
    def arguments(self) -> list[str]:
        return [*self.base_arguments, *to_arguments((), self.setting, None)]

    @cached_property
    def parsed(self) -> CommandLine:
        return parse("fit", self.arguments)

    @property
    def config(self) -> dict[str, Any]:
        return cast(Trainer, self.parsed.trainer).config_of(self.parsed.model, self.parsed.datamodule)

    def folder(self, out: Path, seed: int, suffix: str = "") -> Path:
        parts = [f"{key.rpartition('.')[2]}={value[-40:]}" for key, value in self.setting.items()]
        safe = [re.sub(r"[^\w.=+-]", "_", part) for part in parts]
        return out / "-".join([self.method + suffix, *safe, f"seed{seed}"])

    def require_same_settings(self, folder: Path, seed: int) -> None:
        """Refuse a run in `folder` that has other settings, apart from more steps and what changes no result."""
        if is_run(folder):
            defaults = defaults_of(self.parsed.model, self.parsed.datamodule, self.parsed.trainer)
            lines = config_changes(Run(folder).config, self.config | {"seed_everything": seed}, defaults)
            lines = [line for line in lines if not INCIDENTAL.match(key_of(line)) or line.startswith("data.")]
            changes = "; ".join(lines)
            require(not lines, f"{folder} was made with other settings ({changes}). Give the study a new folder.")


def method_arm(method: str, shared: Sequence[str]) -> Arm:
    if method in packaged_configs() or method.endswith((".yaml", ".yml")):
        return Arm(Path(method).stem, {}, [*shared, f"--config={method}"])
    return Arm(method.rpartition(".")[2], {}, [*shared, f"--{OBJECTIVE}={method}"])


def check_grid(grid: Grid, overrides: Mapping[str, Any], methods: Sequence[Arm]) -> None:
    for key, values in grid.items():
        require(type(values) in (list, tuple) and len(values) > 0, f"The grid needs a list of values for {key}.")
        require(not is_secret(key, values[0]), f"{key} is a secret, and a grid's values name its folders.")
        require(key not in overrides, f"{key} is both in the grid and set for every run. Keep one.")
        require(key != "seed_everything", "A study's seeds have an option of their own: take them out of the grid.")
        require(key != OBJECTIVE, f"A study's methods have an option of their own: take {key} out of the grid.")
        require(not INCIDENTAL.match(key), f"{key} cannot be in the grid: runs that differ only in it are one method.")
        require(any(_has_setting(arm, key) for arm in methods), f"No method of the study has the setting {key}.")
    limits.require_within("The grid's number of settings", math.prod(map(len, grid.values())), 1, limits.GRID)


def expand_grid(arm: Arm, grid: Grid) -> list[Arm]:
    """An arm for each combination of the grid's values, leaving out the settings that its objective lacks."""
    keys = [key for key in grid if _has_setting(arm, key)]
    for key in (key for key in grid if key not in keys):
        log.warning("%s has no setting %s, so it is not swept over that.", arm.method, key)
    settings = (dict(zip(keys, map(as_typed, values), strict=True)) for values in product(*(grid[key] for key in keys)))
    arms = [Arm(arm.method, setting, arm.base_arguments) for setting in settings] if keys else [arm]
    configs = {json.dumps(each.config) for each in arms}
    require(len(configs) == len(arms), f"Two settings of the grid give {arm.method} the same config. Take one out.")
    return arms


def _has_setting(arm: Arm, key: str) -> bool:
    if not key.startswith(f"{OBJECTIVE}."):
        return True
    spec = describe(arm.parsed.model.objective)
    for name in key.removeprefix(f"{OBJECTIVE}.").replace("init_args.", "").split("."):
        arguments = spec.get("init_args", spec) if isinstance(spec, dict) else {}
        if name not in arguments:
            return False
        spec = arguments[name]
    return True


def check_comparable(arms: Sequence[Arm], primary: str) -> None:
    """Refuse now what `compare` would refuse after hours of training."""
    (benchmark, metric, _), data = Primary.parse(primary), arms[0].parsed.datamodule
    for each in (arm.parsed.datamodule for arm in arms):
        require(bool(each.validation or each.holdout), "A study compares validation scores: set data.validation.")
    k = data.evaluation.samples
    metrics = ["pass@1", *(["avg@k", "pass@k", f"avg@{k}", f"pass@{k}"] if k else []), REWARD]
    require(metric in metrics, f"The primary metric must be one of {metrics}, not {metric!r}.")
    if benchmark.lower() != AVERAGE.lower():
        data.setup("validate")
        known = benchmark.lower() in map(str.lower, data.benchmarks)
        require(known, f"The primary benchmark must be one of {[*data.benchmarks, AVERAGE]}, not {benchmark!r}.")
    changed = differing([scoring(evaluation_of(arm.parsed.datamodule), metric == REWARD) for arm in arms])
    advice = " Set data.evaluation.max_new_tokens." * ("max_new_tokens" in changed)
    require(not changed, f"The study's runs would be validated in different ways ({', '.join(changed)}).{advice}")


def check_same_problems(arms: Sequence[Arm]) -> None:
    sources = [flatten(describe({"train": arm.parsed.datamodule.train})) for arm in arms]
    require(not differing(sources), "Settings are chosen on one held-out set, so all runs need the same data.train.")

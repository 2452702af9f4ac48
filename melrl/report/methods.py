"""Which runs are seeds of one method, what each method is called, and at which steps it can be read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from melrl.errors import require
from melrl.report.scores import CurvePoint, Trial, differing, flatten, format_setting
from melrl.runs.changes import INCIDENTAL, schedule_end
from melrl.runs.fingerprints import conflict

UNTRAINED = "Untrained"
OBJECTIVE, BUDGET, CHECKPOINT = "model.objective", "trainer.max_generated_tokens", "ckpt_path"
CHANGED = "changed after step"
TRAINING_SET = "data.train_fingerprint"
MARKS = {BUDGET: "token budget", CHECKPOINT: "checkpoint"}
LONGEST_VALUE = 32
WEIGHTS = ("model.name", "model.name_hash", "model.adapter", "model.adapter_hash", "model.quantization", "model.dtype")


@dataclass(eq=False)
class Method:
    settings: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    name: str = ""

    @property
    def kind(self) -> str:
        if named := self.settings.get(OBJECTIVE, self.settings.get("model")):  # a subclass may fix its objective
            return str(named).rpartition(".")[2]
        return Path(self.settings.get("model.adapter", UNTRAINED)).name

    @property
    def budgeted(self) -> bool:
        return BUDGET in self.settings

    @property
    def trained(self) -> bool:
        """False for runs of `melrl validate`, which only score."""
        return all(trial.trained for trial in self.trials)

    @property
    def seeded(self) -> bool:
        """Whether its weights depend on a training seed, as those of a model that is only loaded do not."""
        return bool({OBJECTIVE, "model", "model.adapter"} & self.settings.keys())

    def differs_only_in_objective(self, other: "Method") -> bool:
        """Whether only their objectives differ."""
        return all(key.startswith(OBJECTIVE) for key in differing([self.settings, other.settings]))

    def adds_a_budget_to(self, other: "Method") -> bool:
        return self.budgeted and differing([self.settings, other.settings]) == [BUDGET]

    def at(self, step: int) -> CurvePoint:
        return CurvePoint(tuple((trial, step) for trial in self.trials if step in trial.steps))

    def end(self) -> CurvePoint:
        return CurvePoint(tuple((trial, trial.steps[-1]) for trial in self.trials))

    def curve(self) -> list[CurvePoint]:
        """A point for each step that was validated by every run that got so far."""
        if not self.trained:
            return [self.end()]
        steps = sorted({step for trial in self.trials for step in trial.steps})
        steps = [step for step in steps if all(step in one.steps or step > one.steps[-1] for one in self.trials)]
        if not self.budgeted:
            return [self.at(step) for step in steps]
        first_end = min(trial.steps[-1] for trial in self.trials)  # each seed spends the budget at its own step
        return [*(self.at(step) for step in steps if step < first_end), self.end()]


def find_methods(trials: Sequence[Trial], names: Mapping[str, str], notes: list[str]) -> list[Method]:
    any_trained = any(trial.trained for trial in trials)
    # Seeds may have budgets, or best checkpoints, of their own. Only when one seed has several do they tell arms apart.
    plain = _with_fingerprints([(_settings(trial), trial) for trial in trials])
    methods: list[Method] = []
    for settings, trial in plain:
        if any_trained and _is_untrained(trial):
            notes.append(f"{trial} has no validation after step 0 yet: left out.")
            continue
        siblings = [other for theirs, other in plain if theirs == settings]
        seeds = len({one.seed for one in siblings})
        if BUDGET in settings and len({(one.seed, one.budget) for one in siblings}) > seeds:
            settings = settings | {BUDGET: trial.budget}
        if CHECKPOINT in settings and len({(one.seed, one.steps[-1]) for one in siblings}) > seeds:
            settings = settings | {"step": trial.steps[-1]}
        method = next((one for one in methods if one.settings == settings), None)
        for step, lines in trial.changes.items():
            notes.append(f"{trial} changed after step {step} ({'; '.join(lines)}), so it is pooled with no other run.")
        if method is None or trial.changes:
            methods.append(method := Method(settings))
        method.trials.append(trial)
    for method in methods:
        method.trials = _one_for_each_seed(method.trials, notes)
    _name(methods)
    return _rename(methods, names)


def starting_points(methods: Sequence[Method]) -> list[Method]:
    """Step 0 of the trained runs, as one method for each model that they started from."""
    starts: list[Method] = []
    begun = ((method, trial) for method in methods if method.trained for trial in method.trials if 0 in trial.steps)
    for method, trial in begun:
        model = weights(method.settings)
        start = next((one for one in starts if one.settings == model), None)
        if start is None:
            starts.append(start := Method(model))
        if all(trial.seed != other.seed for other in start.trials):  # one seed draws the same samples in every method
            start.trials.append(trial)
    keys = differing([start.settings for start in starts])
    for start in starts:
        start.name = _with_settings(UNTRAINED, start, keys)
    taken = {method.name for method in methods} & {start.name for start in starts}
    require(not taken, f"{', '.join(taken)} names the model at step 0. Give the method another name.")
    return starts


def weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in WEIGHTS}


def _is_untrained(trial: Trial) -> bool:
    return trial.steps == [0] and "model.adapter" not in flatten(trial.config)


def _settings(trial: Trial) -> dict[str, Any]:
    flat = flatten(trial.config)
    settings = {key: value for key, value in flat.items() if key != "seed_everything" and not INCIDENTAL.match(key)}
    settings.pop("data.train.clean_up", None)  # what it changes shows in the set's fingerprint
    if not trial.trained:  # so the objective matters only if it made a checkpoint
        return settings | {CHECKPOINT: True} if trial.steps[-1] else weights(settings)
    settings[TRAINING_SET] = (trial.info["data"].get("train") or {}).get("fingerprint")
    settings |= flatten({"model.loaded_from": trial.info.get("loaded_from")})
    settings |= flatten(
        {"trainer.max_steps": schedule_end(trial.config), CHANGED: ", ".join(map(str, trial.changes)) or None}
    )
    return settings | ({BUDGET: True} if trial.budget is not None else {})


def _with_fingerprints(plain: list[tuple[dict[str, Any], Trial]]) -> list[tuple[dict[str, Any], Trial]]:
    """Add a fingerprint to the settings wherever one name has stood for different things."""
    for settings, trial in plain:
        for key, fingerprint in trial.fingerprints.items():
            name = TRAINING_SET if key.startswith("data.train.") else key
            namesakes = [
                other.fingerprints.get(key) for theirs, other in plain if theirs.get(name) == settings.get(name)
            ]
            counts = not INCIDENTAL.match(key) and (trial.trained or key in WEIGHTS)
            if counts and conflict(namesakes):
                settings[f"{key}_hash"] = fingerprint
    return plain


def _one_for_each_seed(trials: list[Trial], notes: list[str]) -> list[Trial]:
    kept: dict[Any, Trial] = {}
    for trial in sorted(trials, key=lambda one: -one.steps[-1]):
        first = kept.setdefault(trial.seed, trial)
        if first is not trial:
            notes.append(f"{trial} repeats the settings and the seed of {first}, so it is no new evidence: left out.")
    return sorted(kept.values(), key=lambda trial: trial.seed or 0)


def _name(methods: Sequence[Method]) -> None:
    """Name each method by its objective and the settings that set it apart."""
    # Outside the objective, a difference is named even between two objectives: it may be the real cause of a gain.
    common = differing([one.settings for one in methods if one.trained])
    for method in methods:
        keys = differing([one.settings for one in methods if (one.kind, one.trained) == (method.kind, method.trained)])
        if method.trained:
            keys += [key for key in common if key not in keys and not key.startswith(OBJECTIVE)]
        # A class that differs speaks for its own arguments, unless another method has that class too.
        for parent in list(keys):
            value = method.settings.get(parent)
            if sum(one.kind == method.kind and one.settings.get(parent) == value for one in methods) == 1:
                keys = [key for key in keys if not key.startswith(f"{parent}.")]
        keys = [key for key in keys if key != TRAINING_SET or "data.train" not in keys]
        method.name = _with_settings(
            method.kind, method, keys + [key for key in (BUDGET, CHECKPOINT, CHANGED) if key not in keys]
        )
    chosen = [method.name for method in methods]
    for number, (method, name) in enumerate(zip(methods, chosen, strict=True)):
        if chosen.count(name) > 1:
            method.name += f" #{chosen[: number + 1].count(name)}"


def _with_settings(name: str, method: Method, keys: Sequence[str]) -> str:
    parts = []
    for key in (key for key in keys if key in method.settings):
        value, leaf = format_setting(method.settings[key]), key.rpartition(".")[2]
        if re.fullmatch(r"([A-Za-z_]\w*\.)+[A-Z]\w*", value):  # a class path
            value = value.rpartition(".")[2]
        if len(value) > LONGEST_VALUE:
            value = f"…{value[-LONGEST_VALUE:]}"
        is_clear = sum(other.rpartition(".")[2] == leaf for other in keys) == 1
        if key == CHANGED:
            parts.append(f"{CHANGED} {value}")
        else:
            parts.append(MARKS[key] if key in MARKS and value == "true" else f"{leaf if is_clear else key}={value}")
    return f"{name} ({', '.join(parts)})" if parts else name


def _rename(methods: Sequence[Method], names: Mapping[str, str]) -> list[Method]:
    new_names = {select(methods, old): new for old, new in names.items()}
    named: dict[str, Method] = {}
    for method in methods:
        method.name = new_names.get(method, method.name)
        require(bool(method.name.strip()), "A method's name cannot be empty.")
        first = named.setdefault(method.name, method)
        if first is not method:
            # Adapters exported from several seeds differ in path, and only the user knows that they belong together.
            require(
                differing([first.settings, method.settings]) == ["model.adapter"] and first.trained == method.trained,
                f"{first.trials[0]} and {method.trials[0]} are different methods, so both cannot be named "
                f"{method.name!r}. Give each its own name.",
            )
            first.trials += method.trials
    return list(named.values())


def select(methods: Sequence[Method], key: str | Path) -> Method:
    """The method with this name, or the one that holds this run folder."""
    found = [one for one in methods if one.name == key] or [
        one
        for one in methods
        if any(trial.run.path.resolve() == Path(key).expanduser().resolve() for trial in one.trials)
    ]
    choices = ", ".join(repr(method.name) for method in methods)
    require(bool(found), f"No method is called {str(key)!r}. Give one of {choices}, or a run's folder.")
    return found[0]

"""Meta-Experience Learning (Huang et al., 2026, arXiv 2602.10224)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Literal

from melrl import limits
from melrl.errors import require
from melrl.objectives.base import Actor, Objective, Plan
from melrl.objectives.grpo import GRPO
from melrl.objectives.losses import NLLLoss
from melrl.objectives.mel.analysts import Analyst, FreeAnalyst
from melrl.objectives.mel.experience import MetaExperience
from melrl.objectives.mel.leaks import LeakDetector
from melrl.objectives.mel.validators import Replay, Validator, with_unaided_rates
from melrl.objectives.terms import Term
from melrl.records import Completion, Group


class MEL(Objective):
    """Any objective, plus supervised learning on the policy's own analyses of its mistakes that pass a replay.

    Args:
        base: The objective that learns from the rollouts. By default, GRPO.
        analyst: Writes the analyses: FreeAnalyst (the default), or GuidedAnalyst for small and base models.
        validator: Decides which to keep: Replay (the default), StrictReplay, ShuffledReplay or NoReplay.
        leak_detector: Finds the answer in what a replay is given.
        pairs: Distinct (wrong, right) pairs to analyse for each mixed group, or "all".
        weight: The weight of the NLL term.
        unaided_attempts: Fresh attempts with no help at each replayed problem, logged as `mel/unaided`.
    """

    min_group_size = 2

    def __init__(
        self,
        # None, since the config parser would hand a default instance's values on to any class that replaces it.
        base: Objective | None = None,
        analyst: Analyst | None = None,
        validator: Validator | None = None,
        leak_detector: LeakDetector | None = None,
        pairs: int | Literal["all"] = 2,
        weight: float = 1.0,
        unaided_attempts: int = 0,
    ) -> None:
        require(pairs == "all" or pairs >= 1, f"MEL's pairs is at least 1, or 'all', not {pairs}.")
        require(min(weight, unaided_attempts) >= 0, "MEL's weight and unaided_attempts must not be negative.")
        limits.require_within("MEL's unaided_attempts", unaided_attempts, 0, limits.SAMPLES)
        self.base = base or GRPO()
        self.analyst = analyst or FreeAnalyst()
        self.validator = validator or Replay()
        self.leak_detector = leak_detector or LeakDetector()
        self.pairs = pairs
        self.weight = weight
        self.unaided_attempts = unaided_attempts

    def select(self, groups: Sequence[Group], actor: Actor) -> Sequence[Group]:
        return self.base.select(groups, actor)

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        # The base plans first, so its random numbers are the same with and without MEL.
        base_plan = self.base.plan(groups, actor)
        pairs = [self.pairs_of(group, actor) for group in groups]
        with actor.phase("analysis"):
            analysed = self.analyst.analyse([pair for of_group in pairs for pair in of_group], actor)
        with actor.phase("replay"):
            judged = self._judge([e for e in analysed if e.outcome is None], actor)
        verdicts = iter(judged)
        experiences = [e if e.outcome else next(verdicts) for e in analysed]
        in_order = iter(experiences)
        return base_plan + Plan(
            self.terms([[*islice(in_order, len(of_group))] for of_group in pairs], actor),
            _metrics(experiences, judged),
            {"experiences": [experience.to_record() for experience in experiences]},
        )

    def terms(self, experiences: Sequence[Sequence[MetaExperience]], actor: Actor) -> list[Term]:
        """What to learn from each group's judged meta-experiences. A variant overrides this."""
        kept = [[e.sample for e in of_group if e.kept and e.sample] for of_group in experiences]
        return [Term(kept, NLLLoss(), weight=self.weight, metric="mel/nll")]

    def pairs_of(self, group: Group, actor: Actor) -> list[MetaExperience]:
        # Small models repeat themselves, and two pairs with the same texts are one pair.
        usual = actor.prompt(group.problem)
        wrong, right = ([*dict.fromkeys(_as_read(each, usual) for each in side)] for side in (group.wrong, group.right))
        pairs: Sequence[int] = range(len(wrong) * len(right))  # by number, since listing them all is quadratic
        if self.pairs != "all" and self.pairs < len(pairs):
            pairs = actor.random.sample(pairs, self.pairs)
        return [MetaExperience(group.problem, wrong[pair // len(right)], right[pair % len(right)]) for pair in pairs]

    def with_hints(self, written: list[MetaExperience], validator: Validator, actor: Actor) -> list[MetaExperience]:
        """Each with the text that `validator` would give its replay, and whether that leaks the answer."""
        return [
            replace(e, hint=hint, leak=self.leak_detector.leaks(hint, e.problem, actor) if hint else None)
            for e, hint in zip(written, validator.hints(written, actor), strict=True)
        ]

    def _judge(self, written: list[MetaExperience], actor: Actor) -> list[MetaExperience]:
        judged = self.validator.judge(self.with_hints(written, self.validator, actor), actor)
        return with_unaided_rates(judged, actor, self.unaided_attempts) if self.unaided_attempts else judged


def _as_read(completion: Completion, usual_opening: str) -> str:
    """What the analyst reads of an attempt. The question is shown anyway, but not an opening that `reset` gave."""
    is_usual = completion.opening in (None, usual_opening)
    return completion.transcript if is_usual else f"User: {completion.opening}\n{completion.transcript}"


def _metrics(experiences: list[MetaExperience], written: list[MetaExperience]) -> dict[str, float | None]:
    outcomes = [experience.outcome for experience in experiences]
    return {
        "mel/pairs": len(experiences),
        "mel/written": len(written),
        **{f"mel/{outcome}": outcomes.count(outcome) for outcome in ("kept", "cut_off", "too_long", "empty")},
        "mel/formatted": _mean(bool(e.bifurcation and e.critique and e.heuristic) for e in written),
        "mel/retention": _mean(e.kept for e in written),
        "mel/retention_leaking": _mean(e.kept for e in written if e.leak),
        "mel/retention_clean": _mean(e.kept for e in written if e.leak is False),
        "mel/leak_rate": _mean(bool(e.leak) for e in written),
        "mel/leak_undecided": _mean(e.leak is None for e in written),
        "mel/replay_pass": _mean(replay["correct"] for e in written for replay in e.replays),
        "mel/unaided": _mean(e.unaided for e in written if e.unaided is not None),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None

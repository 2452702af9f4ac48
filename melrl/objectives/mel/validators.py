"""Deciding which meta-experiences to keep: the paper's replay, a stricter one, and two ablations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from melrl import limits
from melrl.errors import require
from melrl.objectives.base import Actor
from melrl.objectives.mel import prompts
from melrl.objectives.mel.experience import MetaExperience
from melrl.prompt_format import fill, require_slots


class Validator(ABC):
    """Decides which analyses to keep. MEL asks it for the hints, checks them for leaks, then asks for verdicts."""

    def hints(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[str]:
        """The text that each replay is given. By default, the whole analysis."""
        return [experience.text for experience in experiences]

    @abstractmethod
    def judge(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        """Each meta-experience with its outcome, in order."""


class NoReplay(Validator):
    """An ablation: keep every analysis, unchecked."""

    def judge(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        return [replace(experience, outcome="kept") for experience in experiences]


@dataclass
class Replay(Validator):
    """The paper's rule: keep a meta-experience if one replay with it is right.

    Args:
        prompt: The replay's message, with `{experience}`, and `{prompt}` for the question and its instruction.
    """

    prompt: str = prompts.REPLAY

    def __post_init__(self) -> None:
        require_slots(self.prompt, "replay", "experience", "prompt")

    def judge(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        return [
            replace(e, outcome=e.outcome or ("kept" if e.replays[0]["correct"] else "rejected"))
            for e in self.replay(experiences, actor, count=1)
        ]

    def replay(self, experiences: Sequence[MetaExperience], actor: Actor, count: int) -> list[MetaExperience]:
        """Replays, as one batch, those that have no outcome yet."""
        results = list(experiences)
        messages = {}
        for index, experience in enumerate(experiences):
            if experience.outcome is None:
                message = fill(self.prompt, experience=experience.hint, prompt=actor.prompt(experience.problem))
                if experience.hint and actor.fits(actor.encode(message, experience.problem)):
                    messages[index] = message
                else:
                    results[index] = replace(experience, outcome="too_long" if experience.hint else "no_hint")
        problems = [experiences[index].problem for index in messages]
        for index, group in zip(
            messages, actor.attempt(problems, prompts=[*messages.values()], count=count), strict=True
        ):
            replays = tuple({"text": replay.transcript, "correct": replay.correct} for replay in group.completions)
            results[index] = replace(results[index], replays=replays, completions=group.completions)
        return results


@dataclass
class ShuffledReplay(Replay):
    """A control: the replay is given another problem's meta-experience, so whatever passes does so by chance."""

    def hints(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[str]:
        donors = ([other.text for other in experiences if other.problem != own.problem] for own in experiences)
        return [actor.random.choice(texts) if texts else "" for texts in donors]


@dataclass
class StrictReplay(Replay):
    """Replays the heuristic alone, rejects leaks, and asks that the replays beat attempts with no help.

    Args:
        attempts: The number of replays, and of fresh attempts.
        margin: How many more of the replays must be right.
    """

    attempts: int = 8
    margin: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.require_within("The validator's attempts", self.attempts, 1, limits.SAMPLES)
        require(1 <= self.margin <= self.attempts, f"margin must be from 1 to attempts, not {self.margin}.")

    def hints(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[str]:
        return [experience.heuristic for experience in experiences]

    def judge(self, experiences: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        screened = [replace(e, outcome="leaked") if e.leak else e for e in experiences]
        compared = with_unaided_rates(self.replay(screened, actor, self.attempts), actor, self.attempts)
        return [replace(e, outcome=e.outcome or ("kept" if self._helps(e) else "rejected")) for e in compared]

    def _helps(self, experience: MetaExperience) -> bool:
        assert experience.unaided is not None
        right = sum(replay["correct"] for replay in experience.replays)
        return bool(right - round(experience.unaided * self.attempts) >= self.margin)


def with_unaided_rates(experiences: Sequence[MetaExperience], actor: Actor, count: int) -> list[MetaExperience]:
    """Add each replayed problem's pass rate on fresh attempts. Its group's is biased, being picked as mixed."""
    problems = list(dict.fromkeys(e.problem for e in experiences if e.replays and e.unaided is None))
    with actor.phase("unaided"):
        rates = {g.problem: fmean(c.correct for c in g.completions) for g in actor.attempt(problems, count=count)}
    return [replace(e, unaided=rates.get(e.problem, e.unaided)) if e.replays else e for e in experiences]

"""Lessons that a program or a stronger model gives, in place of the policy's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from melrl.errors import require
from melrl.objectives.base import Actor
from melrl.objectives.mel import prompts
from melrl.objectives.mel.analysts import Analyst, read_analysis
from melrl.objectives.mel.experience import MetaExperience


class GivenAnalyst(Analyst):
    """Takes each analysis from a function. It is then replayed and trained on as if the policy had written it.

    Args:
        lesson: `lesson(problem, wrong, right)`, plain or async, returns the text, or None to pass over a pair.
        prompt: The instruction under which the text is taught, with `{question}`, `{wrong}` and `{right}` in it.
    """

    def __init__(self, lesson: Callable[..., Any], prompt: str = prompts.ANALYSIS) -> None:
        require(
            callable(lesson), f"GivenAnalyst's lesson is a function of (problem, wrong, right), not {lesson!r:.80}."
        )
        super().__init__(prompt)
        self.lesson = lesson

    def analyse(self, pairs: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        texts = actor.call(self.lesson, [(pair.problem, pair.wrong, pair.right) for pair in pairs])
        return [self._taught(pair, text, actor) for pair, text in zip(pairs, texts, strict=True)]

    def _taught(self, pair: MetaExperience, text: Any, actor: Actor) -> MetaExperience:
        require(isinstance(text, str | None), f"GivenAnalyst's lesson returned {text!r:.80}. Return text, or None.")
        if not text:
            return replace(pair, outcome="empty")
        shown = replace(actor.demonstrate(pair.problem, text), prompt_tokens=self.context(pair, actor))
        return read_analysis(pair, shown if actor.fits(shown.prompt_tokens, len(shown.tokens)) else None)

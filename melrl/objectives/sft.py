"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

from melrl.errors import MelrlError
from melrl.objectives.base import Actor, Objective, Plan
from melrl.objectives.losses import NLLLoss
from melrl.objectives.terms import Sample, Term
from melrl.problems.cells import UnreadableCell, messages_in, plain_name, text_as_is
from melrl.records import Group, Messages, Problem

USUAL_COLUMNS = ("completion", "messages", "conversations", "conversation")


@dataclass
class SFT(Objective):
    """The mean NLL over all tokens of given replies, with their end tokens. It samples nothing.

    Args:
        column: Holds the reply, or a chat whose assistant's turns are taught. By default `completion` or `messages`.
    """

    column: str | None = None

    needs_rollouts = False

    def check(self, problems: Sequence[Problem]) -> None:
        if lacking := [problem for problem in problems if not self.reply(problem)]:
            raise MelrlError(
                f"{len(lacking):,} of the {len(problems):,} problems of {lacking[0].source} have no reply for SFT in "
                f"`{self.column or '` or `'.join(USUAL_COLUMNS[:2])}`, such as {lacking[0].question!r:.80}. Its "
                f"columns are {', '.join(map(str, lacking[0].extra))}. Set SFT's `column`, or remove those rows."
            )

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        shown = [actor.demonstrate(group.problem, self.reply(group.problem)) for group in groups]
        samples = [[Sample.of(each)] if actor.fits(each.prompt_tokens, len(each.tokens)) else [] for each in shown]
        return Plan([Term(samples, NLLLoss(), per="token")], {"sft/too_long": samples.count([])})

    def reply(self, problem: Problem) -> str | Messages:
        """What to teach for a problem. Empty if its row has nothing."""
        cells = {"answer": problem.answer, "messages": problem.messages or None}
        cells |= {plain_name(str(name)): cell for name, cell in problem.extra.items() if cell is not None}
        names = USUAL_COLUMNS if self.column is None else [plain_name(self.column)]
        cell = next((cells[name] for name in names if cells.get(name) is not None), None)
        try:
            messages = messages_in(cell)
            return text_as_is(cell) if not messages else messages * any(m["role"] == "assistant" for m in messages)
        except UnreadableCell:
            return ""

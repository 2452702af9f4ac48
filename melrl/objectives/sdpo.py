"""Self-Distillation Policy Optimization (Hübotter et al., 2026, arXiv 2601.20802)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from melrl.errors import require
from melrl.objectives.base import Actor, Objective, Plan
from melrl.objectives.losses import DistillationLoss
from melrl.objectives.teacher import Teacher
from melrl.objectives.terms import Sample, Term
from melrl.prompt_format import fill, require_slots
from melrl.records import Group

DEMONSTRATION = """\
Here is one right answer to the problem below:
{solution}

Now answer it yourself.

{prompt}"""

FEEDBACK = """\
An earlier attempt at the problem below failed:
{feedback}

{prompt}"""


@dataclass
class SDPO(Objective):
    """The model is its own teacher: it scores each rollout again, having read another, right one of the group.

    Args:
        teacher: "average", a moving average of the policy; "policy"; "reference"; or another model.
        rate: After each step, the average moves this share of the way to the policy.
        top_k: Compare the distributions on the student's this many likeliest tokens. 0 uses the sampled token alone.
        alpha: 1 is KL(student || teacher), 0 is KL(teacher || student), and between is Jensen-Shannon.
        ratio_cap: The most that a token's ratio to the sampling policy counts for.
        per: "token" is a mean over the taught tokens. "problem" is TRL's: over all rollouts, of each one's mean.
        prompt: The teacher's message, with `{solution}`, and `{prompt}` for the question and its instruction.
        feedback: The teacher of a wrong rollout also reads its feedback, and so needs no right one.
        feedback_prompt: Goes around that message, or the bare question: with `{feedback}` and `{prompt}`.
    """

    teacher: str = "average"
    rate: float = Teacher.rate
    top_k: int = 100
    alpha: float = 0.5
    ratio_cap: float = 2.0
    per: Literal["token", "problem"] = "token"
    prompt: str = DEMONSTRATION
    feedback: bool = False
    feedback_prompt: str = FEEDBACK

    min_group_size = 2

    def __post_init__(self) -> None:
        require_slots(self.prompt, "teacher's", "solution", "prompt")
        require_slots(self.feedback_prompt, "feedback", "feedback", "prompt")
        require(self.feedback or self.feedback_prompt == FEEDBACK, "SDPO's feedback_prompt needs feedback=true.")
        self._teacher = Teacher(self.teacher, self.top_k, self.rate)
        self._loss = DistillationLoss(self.alpha, self.ratio_cap)
        self._loss.check_teacher(self._teacher)

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        rollouts = [[self._sample(index, group, actor) for index in range(len(group.completions))] for group in groups]
        taught = [[sample for sample in samples if sample.weight] for samples in rollouts]
        term = Term(taught if self.per == "token" else rollouts, self._loss, self.per, teacher=self._teacher)
        return Plan([term], {"sdpo/taught": sum(map(len, taught)) / max(1, sum(map(len, rollouts)))})

    def _sample(self, index: int, group: Group, actor: Actor) -> Sample:
        """A rollout, whose teacher reads the first other right one that fits the context. With none, weight 0."""
        own = group.completions[index]
        prompt = actor.prompt(group.problem) if own.opening is None else own.opening
        others = (each for at, each in enumerate(group.completions) if each.correct and at != index)
        messages: Iterable[str] = (fill(self.prompt, solution=other.transcript, prompt=prompt) for other in others)
        if self.feedback and not own.correct and (own.feedback or own.turns > 1):
            feedback = own.feedback if own.turns == 1 else own.transcript  # an episode's is all that it was told
            messages = (
                fill(self.feedback_prompt, feedback=feedback, prompt=each) for each in chain(messages, [prompt])
            )
        for message in messages:
            context = actor.encode(message, group.problem)
            if actor.fits(context, len(own.tokens)):
                return Sample.of(own, teacher_prompt=context)
        return Sample.of(own, weight=0.0)

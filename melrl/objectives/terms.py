"""Loss terms: which tokens, under which loss, averaged how."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, cast

from torch import Tensor

from melrl.errors import require
from melrl.objectives.teacher import Teacher
from melrl.records import Completion, Tokens


@dataclass(frozen=True)
class Sample:
    """One sequence to learn from.

    Attributes:
        prompt: Context, which gets no loss.
        target: The tokens that get the loss.
        advantage: One number for the sequence, or one for each target token.
        weight: Multiplies this sample's loss.
        mask: False for target tokens that are only context. They get no loss, and count in no length.
        sampler_logprobs: What the sampler gave the target, to measure its gap to the trainer.
        teacher_prompt: What the term's teacher reads in place of `prompt`.
    """

    prompt: Tokens
    target: Tokens
    advantage: float | Sequence[float] = 1.0
    weight: float = 1.0
    mask: Sequence[bool] | None = None
    sampler_logprobs: Sequence[float] = field(default=(), repr=False)
    teacher_prompt: Tokens | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        tokens = all(isinstance(each, tuple) for each in (self.prompt, self.target, self.teacher_prompt or ()))
        require(tokens, "A Sample takes tuples of token ids, as from actor.encode and completion.tokens.")
        require(() not in (self.prompt, self.teacher_prompt), "A Sample's prompt needs at least one token.")
        for name, values in (("advantage", self.advantage), ("mask", self.mask)):
            if hasattr(values, "tolist"):  # a tensor or an array
                values = cast(Any, values).tolist()
                object.__setattr__(self, name, values)
            if isinstance(values, Sequence):
                require(len(values) == len(self.target), f"A Sample's {name} needs one value for each target token.")

    @classmethod
    def of(
        cls,
        completion: Completion,
        advantage: float | Sequence[float] = 1.0,
        weight: float = 1.0,
        *,
        teacher_prompt: Tokens | None = None,
    ) -> "Sample":
        """The very tokens that were sampled, after the prompt that they had. An environment's are masked."""
        prompt, tokens = completion.prompt_tokens, completion.tokens
        mask = None if all(completion.mask) else completion.mask
        return cls(prompt, tokens, advantage, weight, mask, completion.logprobs, teacher_prompt=teacher_prompt)

    @property
    def length(self) -> int:
        return len(self.target) if self.mask is None else sum(self.mask)

    @property
    def has_advantage(self) -> bool:
        return any(self.advantage) if isinstance(self.advantage, Sequence) else bool(self.advantage)


@dataclass(frozen=True)
class LogProbs:
    """The log-probs [tokens] of one whole sample. It unpacks as `new, old, reference`, and has the others by name.

    Only `new`, `entropy` and `top` have a gradient.
    """

    new: Tensor
    old: Tensor  # before this step's first update
    reference: Tensor | None = None  # under the initial policy, for a loss that sets `uses_reference`
    sampler: Tensor | None = None  # for a sample that has `sampler_logprobs`
    entropy: Tensor | None = None  # for a loss that sets `uses_entropy`
    teacher: Tensor | None = None  # for a term that has a teacher
    top: Tensor | None = None  # [tokens, top_k + 1], if that has a `top_k`
    teacher_top: Tensor | None = None  # the teacher's, of the same tokens

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((self.new, self.old, self.reference))


class Loss(ABC):
    """Gives each token of a sample its loss. The flags tell the trainer which passes it can leave out."""

    uses_old: ClassVar[bool] = True
    uses_advantage: ClassVar[bool] = True
    uses_reference: ClassVar[bool] = False
    uses_entropy: ClassVar[bool] = False
    zero_without_advantage: ClassVar[bool] = False
    at_sampling_temperature: ClassVar[bool] = True  # or else at temperature 1
    policy_gradient: ClassVar[bool] = True  # so a sampler's ratio to the trainer weights it, at that temperature

    @abstractmethod
    def __call__(self, logprobs: LogProbs, advantage: Tensor) -> Tensor:
        """The loss [tokens], given the advantage [tokens]."""

    def token_metrics(self, logprobs: LogProbs, advantage: Tensor) -> Mapping[str, Tensor]:
        """Values [tokens] by name. Each is logged as its mean over all the step's tokens that gave it."""
        return {}

    def check_teacher(self, teacher: Teacher | None) -> None:  # noqa: B027
        """Refuse a term's teacher, or its lack of one."""


@dataclass(frozen=True)
class Term:
    """One summand of the loss.

    Attributes:
        samples: A list for each group of the step, in order. A list may be empty.
        loss: The loss of each token.
        per: "problem" takes the mean over a sample's tokens, then over its group, then over all groups, where an
            empty group adds 0. "token" takes one mean over all tokens.
        weight: Multiplies the term.
        metric: A name under which to log the loss's plain mean per token.
        teacher: Scores each sample's target too, for `logprobs.teacher`.
    """

    samples: Sequence[Sequence[Sample]]
    loss: Loss
    per: Literal["problem", "token"] = "problem"
    weight: float = 1.0
    metric: str | None = None
    teacher: Teacher | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require(self.per in ("problem", "token"), f"A Term's per is 'problem' or 'token', not {self.per!r}.")
        require(isinstance(self.loss, Loss), f"A Term's loss is an instance of a Loss class, not {self.loss!r}.")
        nested = all(isinstance(group, Sequence) for group in self.samples)
        require(nested, "A Term's samples are a list of lists: one list for each group.")
        require(isinstance(self.teacher, Teacher | None), f"A Term's teacher is a Teacher, not {self.teacher!r}.")
        self.loss.check_teacher(self.teacher)

    def shares(self, groups: Sequence[int]) -> Iterator[tuple[Sample, float]]:
        """The samples of a mini-batch that need computing, each with the factor on its summed token losses.

        The factors are fixed here, from the whole mini-batch, so no split over passes or ranks can change them.
        """
        counted = [[sample for sample in self.samples[group] if sample.length] for group in groups]
        tokens = sum(sample.length for samples in counted for sample in samples)
        for samples in counted:
            for sample in samples:
                denominator = tokens if self.per == "token" else len(groups) * len(samples) * sample.length
                share = self.weight * sample.weight / denominator
                if share and (sample.has_advantage or not self.loss.zero_without_advantage):
                    yield sample, share

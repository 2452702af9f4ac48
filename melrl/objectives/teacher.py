"""Who scores a sample's tokens a second time."""

from dataclasses import dataclass

from melrl import limits
from melrl.errors import require


@dataclass(frozen=True)
class Teacher:
    """A model that scores a term's samples: before the first update, without gradients, at the loss's temperature.

    Attributes:
        model: "policy"; "average", a moving average of it; "reference"; or the hub name or folder of another model
            with the same tokenizer.
        top_k: Also give both distributions, cut to the policy's `top_k` likeliest tokens and one bucket for the rest.
        rate: After each step, the average moves this share of the way to the policy.
    """

    model: str = "policy"
    top_k: int = 0
    rate: float = 0.05

    def __post_init__(self) -> None:
        require(isinstance(self.model, str) and bool(self.model), f"A teacher's model is a name, not {self.model!r}.")
        limits.require_within("A teacher's top_k", self.top_k, 0, limits.TOP_TOKENS)
        require(0 < self.rate <= 1, f"A teacher's rate must be above 0 and at most 1, not {self.rate}.")
        unused = self.model != "average" and self.rate != Teacher.rate
        require(not unused, f"Only the teacher 'average' has a rate, and this one is {self.model!r}.")

    @property
    def is_another_model(self) -> bool:
        return self.model not in ("policy", "average", "reference")

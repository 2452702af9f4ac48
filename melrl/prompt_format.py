"""The settings and templates that turn a question into a prompt."""

import re
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from melrl.errors import require


class Filled(str):
    """A message from an objective's template. A control token counts in the template's own text, and nowhere else."""

    template_spans: list[tuple[int, int]]


def fill(template: str, **texts: str) -> Filled:
    """One pass, so a `{right}` inside a question or a solution is left alone."""
    pieces = re.split(rf"\{{({'|'.join(texts)})\}}", template)
    pieces[1::2] = [texts[name] for name in pieces[1::2]]
    filled = Filled("".join(pieces))
    filled.template_spans = list(pairwise(accumulate(map(len, pieces), initial=0)))[::2]
    return filled


def require_slots(template: str, what: str, *names: str) -> None:
    missing = [f"{{{name}}}" for name in names if f"{{{name}}}" not in template]
    require(not missing, f"The {what} prompt must contain {' and '.join(missing)}.")


def swapped(message: str, old: str, new: str) -> str:
    """The message with `new` for its last `old`, or else at its end. A template's own text stays marked."""
    start = message.rfind(old) if old else -1
    if start < 0:
        start, old, new = len(message), "", "\n\n" * bool(message) + new
    filled, shift = Filled(message[:start] + new + message[start + len(old) :]), len(new) - len(old)
    spans = getattr(message, "template_spans", [])
    filled.template_spans = [(a, min(b, start)) if a <= start else (a + shift, b + shift) for a, b in spans]
    return filled


@dataclass(frozen=True)
class PromptFormat:
    """How a question becomes a prompt.

    Attributes:
        system: The system prompt. By default, whatever the chat template puts there.
        instruction: Follows each question. By default the reward's own, which asks for its answer format.
        template: Plain text with `{prompt}` in it, and `{system}` if wanted, in place of the model's chat template.
        stop: Strings that end a completion, which then counts as finished.
        template_args: Variables for the chat template, such as Qwen3's `enable_thinking`.
    """

    system: str | None = None
    instruction: str | None = None
    template: str | None = None
    stop: list[str] = field(default_factory=list)
    template_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require(self.template is None or "{prompt}" in self.template, "data.prompt.template must contain {prompt}.")
        require(all(self.stop), "data.prompt.stop holds an empty string, which would end every completion at once.")
        require(
            self.template is None or not self.template_args,
            "data.prompt.template_args go to the model's chat template, which data.prompt.template replaces.",
        )

    def over(self, shared: "PromptFormat") -> "PromptFormat":
        """With what it leaves unset taken from `shared`. Stop strings and template arguments add up."""
        arguments = {**(shared.template_args or {}), **(self.template_args or {})}
        return PromptFormat(
            system=shared.system if self.system is None else self.system,
            instruction=shared.instruction if self.instruction is None else self.instruction,
            template=self.template or shared.template,
            stop=list(dict.fromkeys([*shared.stop, *self.stop])),
            template_args=None if self.template else arguments or None,
        )

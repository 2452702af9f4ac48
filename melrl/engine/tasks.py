"""How a source's problems are posed, played and graded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from melrl.environments.base import MAX_TURNS
from melrl.errors import require
from melrl.policy.prompts import Prompter, message
from melrl.policy.turns import tool_schemas
from melrl.prompt_format import PromptFormat
from melrl.records import Problem, Tokens
from melrl.rewards import Reward


class Message(str):
    """A problem's own message, which `encode` can then put among that problem's other turns."""

    problem: Problem


@dataclass(frozen=True)
class Task:
    """`own_format` is what a source sets for itself over `data.prompt`, with its tools as a template argument."""

    reward: Reward
    instruction: str
    own_format: PromptFormat | None = None
    environment: Callable[[], Any] | None = None
    tools: Sequence[Callable[..., Any]] = ()
    max_turns: int = 1

    @classmethod
    def of(
        cls,
        reward: Reward,
        shared: PromptFormat,
        own: PromptFormat | None = None,
        environment: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        max_turns: int | None = None,
    ) -> "Task":
        whole = own.over(shared) if own else shared
        if tools:
            require(whole.template is None, "Tools need the chat template, which data.prompt.template replaces.")
            own = whole = replace(whole, template_args={**(whole.template_args or {}), "tools": tool_schemas(tools)})
        instruction = reward.instruction if whole.instruction is None else whole.instruction
        turns = (max_turns or MAX_TURNS) if environment or tools else 1
        return cls(reward, instruction, own and whole, environment, tools or (), turns)

    @property
    def is_episodic(self) -> bool:
        return bool(self.environment or self.tools)

    def message(self, problem: Problem, question: str | None = None) -> Message:
        """The problem's message, or the one that it would have with another question."""
        question = problem.question if question is None else question
        text = Message(question if problem.verbatim else message(question, self.instruction))
        text.problem = problem
        return text

    def prompter(self, shared: Prompter) -> Prompter:
        return shared.with_format(self.own_format) if self.own_format else shared

    def stops(self, shared: Prompter) -> tuple[str, ...]:
        """Those that a sampler does not know of already."""
        return (
            tuple(stop for stop in self.own_format.stop if stop not in shared.stop_strings) if self.own_format else ()
        )

    def encode(
        self, shared: Prompter, problem: Problem, text: str | Sequence[Mapping[str, Any]] | None = None
    ) -> Tokens:
        """The problem's prompt, with `text` in place of its own message."""
        return self.prompter(shared).encode(self.message(problem) if text is None else text, problem)

"""How a source's problems are posed and graded."""

from dataclasses import dataclass

from melrl.policy.prompts import Prompter, message
from melrl.prompt_format import PromptFormat
from melrl.records import Problem, Tokens
from melrl.rewards import Reward


class Message(str):
    """A problem's own message, which `encode` can then put among that problem's other turns."""

    problem: Problem


@dataclass(frozen=True)
class Task:
    """`own_format` is what a source sets for itself, over `data.prompt`."""

    reward: Reward
    instruction: str
    own_format: PromptFormat | None = None

    @classmethod
    def of(cls, reward: Reward, shared: PromptFormat, own: PromptFormat | None = None) -> "Task":
        whole = own.over(shared) if own else shared
        return cls(reward, reward.instruction if whole.instruction is None else whole.instruction, own and whole)

    def message(self, problem: Problem) -> Message:
        text = Message(problem.question if problem.verbatim else message(problem.question, self.instruction))
        text.problem = problem
        return text

    def prompter(self, shared: Prompter) -> Prompter:
        return shared.with_format(self.own_format) if self.own_format else shared

    def stops(self, shared: Prompter) -> tuple[str, ...]:
        """Those that a sampler does not know of already."""
        return (
            tuple(stop for stop in self.own_format.stop if stop not in shared.stop_strings) if self.own_format else ()
        )

    def encode(self, shared: Prompter, problem: Problem, text: str | None = None) -> Tokens:
        """The problem's prompt, with `text` in place of its own message."""
        return self.prompter(shared).encode(self.message(problem) if text is None else text, problem)

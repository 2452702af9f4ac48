"""Tells which replies start inside the model's thinking, which only their prompts show."""

from dataclasses import replace
from os.path import commonprefix

from melrl.policy.prompts import Prompter
from melrl.records import Completion, Tokens
from melrl.thinking import ends_with_opening, reply_span


class OpenThinking:
    def __init__(self, prompter: Prompter) -> None:
        # What the template writes after any message. A `<think>` before that is the user's text, and opens nothing.
        backwards = [prompter.decode(prompter.encode(message))[::-1] for message in "ab"]
        self._prompter, self._reply_header = prompter, commonprefix(backwards)[::-1]  # noqa: RUF071 (text, not paths)
        self._opened: dict[Tokens, bool] = {}

    def mark(self, reply: Completion, before: Tokens) -> Completion:
        """`before` is the prompt, or for a later reply, what was added since the one before it."""
        if before not in self._opened:
            self._opened[before] = self._ends_in_thinking(self._prompter.decode(before))
        return replace(reply, opened_think=self._opened[before], thinking_marks=self._prompter.thinking_marks)

    def _ends_in_thinking(self, prompt: str) -> bool:
        header, marks = self._reply_header, self._prompter.thinking_marks
        reply = "".join(prompt.rpartition(header)[1:]) if header.strip() else ""
        return ends_with_opening(prompt, marks) or reply_span(reply, marks)[1] < len(reply)

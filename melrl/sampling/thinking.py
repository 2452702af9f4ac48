"""Tells which completions start inside the model's thinking, which only their prompts show."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from melrl.policy.prompts import Prompter
from melrl.records import Completion
from melrl.thinking import Marks, ends_with_opening, reply_span


def mark_open_thinking(prompter: Prompter, completions: Sequence[Completion]) -> list[Completion]:
    # What the template writes after any message. A `<think>` before that is the user's text, and opens nothing.
    backwards = [prompter.decode(prompter.encode(message))[::-1] for message in "ab"]
    reply_header, marks = commonprefix(backwards)[::-1], prompter.thinking_marks  # noqa: RUF071 (text, not paths)
    prompts = {completion.prompt_tokens for completion in completions}
    opened = {prompt: _ends_in_thinking(prompter.decode(prompt), reply_header, marks) for prompt in prompts}
    return [replace(each, opened_think=opened[each.prompt_tokens], thinking_marks=marks) for each in completions]


def _ends_in_thinking(prompt: str, reply_header: str, marks: Marks | None) -> bool:
    reply = "".join(prompt.rpartition(reply_header)[1:]) if reply_header.strip() else ""
    return ends_with_opening(prompt, marks) or reply_span(reply, marks)[1] < len(reply)

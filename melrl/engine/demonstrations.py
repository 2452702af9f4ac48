"""A given reply or chat, in the tokens that the model would have had to write."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from melrl.engine.tasks import Task
from melrl.errors import require
from melrl.policy import turns
from melrl.policy.prompts import Prompter
from melrl.records import Completion, Problem


def demonstration(
    task: Task, shared: Prompter, problem: Problem, reply: str | Sequence[Mapping[str, Any]]
) -> Completion:
    """See `Actor.demonstrate`."""
    prompter = task.prompter(shared)
    messages = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else list(reply)
    replies = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    require(bool(replies), f"The chat of problem {problem.id} has no turn of the assistant's.")
    messages = messages[: replies[-1] + 1]
    if replies[0]:  # a whole chat, in which the problem's own message has its usual form
        asked = {"role": "user", "content": problem.question}
        messages = [asked | {"content": task.message(problem)} if each == asked else each for each in messages]
    prompt = task.encode(shared, problem, messages[: replies[0]] or None)
    context, mask = prompt, list[bool]()
    for written, run in groupby(messages[replies[0] :], key=lambda each: each["role"] == "assistant"):
        said = list(run)
        require(not written or len(said) == 1, f"The chat of problem {problem.id} has two replies in a row.")
        tokens = (turns.as_reply if written else turns.after_reply)(prompter, problem, context, said)
        context += tokens
        mask += [written] * len(tokens)
    text, own = messages[-1]["content"], tuple(messages[replies[0] :])
    return Completion(text, True, prompt, context[len(prompt) :], mask=tuple(mask), messages=own)

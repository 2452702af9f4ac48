"""What lies between two replies of an episode, and how a model's own format shows and calls tools.

An episode's tokens only grow. No turn is rendered again: the template gives only what surrounds it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import get_json_schema

from melrl.errors import MelrlError, require
from melrl.policy.prompts import CUT, NO_TOOLS, Prompter, plain_turns
from melrl.records import Problem, Tokens

_REPLY = f"reply{CUT}"  # stands for the reply, so that what follows it can be found
_CALL_ID = "call00000"  # Mistral's template wants nine characters


def after_reply(prompter: Prompter, problem: Problem, reply: Tokens, messages: Sequence[Mapping[str, Any]]) -> Tokens:
    """The tokens from a finished reply to the next: its end of turn, the `messages`, and the generation prompt."""
    said = [{**each, "content": prompter.escaped_observation(each["content"])} for each in messages]
    if _is_raw(prompter, problem):
        text = "".join(each["content"] for each in said)
    elif prompter.template is not None:
        text = "\n\n" + plain_turns(said, add_generation_prompt=True)
    else:
        text = _rendered_after_reply(prompter, problem, said)
    ending = prompter.decode(reply[-8:])
    for end in (*_stop_texts(prompter), *(stop.strip() for stop in prompter.stop_strings)):
        if end and ending.rstrip().endswith(end) and text.lstrip().startswith(end):  # the model has written this part
            text = text.lstrip().removeprefix(end)
            break
    return _following(prompter, reply, text)


def as_reply(prompter: Prompter, problem: Problem, context: Tokens, messages: Sequence[Mapping[str, Any]]) -> Tokens:
    """An assistant's message as the model would write it after `context`, up to and with its end token."""
    (message,) = prompter.escaped(messages)
    text, end = message["content"], prompter.tokenizer.eos_token_id
    if prompter.template is not None and not _is_raw(prompter, problem):
        text = f" {text}"
    elif not _is_raw(prompter, problem):
        end, asked = prompter.end_of_turn(), [*_system_of(prompter, problem), {"role": "user", "content": "?"}]
        prompt, whole = prompter.chat(asked, add_generation_prompt=True), prompter.chat([*asked, message])
        is_prefill = problem.messages and problem.messages[-1]["role"] == "assistant"
        if whole.startswith(prompt) and not is_prefill:  # unless the prompt opens thinking, which the whole leaves out
            text = whole.removeprefix(prompt)
    tokens = _following(prompter, context, text)
    ends = [at for at, token in enumerate(tokens) if token in prompter.stop_ids]
    return tokens[: ends[0] + 1] if ends else (*tokens, min(prompter.stop_ids) if end is None else end)


def _is_raw(prompter: Prompter, problem: Problem) -> bool:
    """Whether the prompt is the user's own text, with no roles in it that melrl knows of."""
    return prompter.format.template is not None or bool(problem.verbatim and not problem.messages)


def _following(prompter: Prompter, before: Tokens, text: str) -> Tokens:
    """The tokens of escaped text that goes on from others. Alone, a tokenizer might put a space before it."""
    first, *others = text.split(CUT)
    end = before[-1] if before[-1] in prompter.stop_ids else min(prompter.stop_ids)
    tokens = prompter.tokenize(prompter.decode([end]) + first)
    return (*(tokens[1:] if tokens[:1] == (end,) else prompter.tokenize(first)), *prompter.joined(others))


def _rendered_after_reply(prompter: Prompter, problem: Problem, messages: Sequence[Mapping[str, Any]]) -> str:
    reply: dict[str, Any] = {"role": "assistant", "content": _REPLY}
    if is_call := messages[0]["role"] == "tool":
        function = {"name": prompter.escaped_observation(messages[0].get("name", "")), "arguments": {"a": _REPLY}}
        reply["tool_calls"] = [{"type": "function", "id": _CALL_ID, "function": function}]
        messages = [
            {**each, "name": prompter.escaped_observation(each.get("name", "")), "tool_call_id": f"call{at:05d}"}
            for at, each in enumerate(messages)
        ]
    chat = [*_system_of(prompter, problem), {"role": "user", "content": "?"}, reply, *messages]
    _, found, text = prompter.chat(chat, add_generation_prompt=True).rpartition(_REPLY)
    require(bool(found), "The model's chat template leaves out earlier replies, so it cannot hold an episode.")
    ends = [text.index(end) for end in _stop_texts(prompter) if end in text]
    return text[min(ends, default=0) if is_call else 0 :]  # past the rest of the call, which the model has written


def _system_of(prompter: Prompter, problem: Problem) -> list[Any]:
    """The real system message, since it can change the generation prompt, as SmolLM3's /no_think does."""
    own = [each for each in problem.messages[:1] if each["role"] == "system"]
    if own or problem.verbatim or prompter.format.system is None:
        return list(prompter.escaped(own))
    return list(prompter.escaped([{"role": "system", "content": prompter.format.system}]))


def _stop_texts(prompter: Prompter) -> list[str]:
    return [prompter.decode([token]) for token in sorted(prompter.stop_ids)]


def tool_schemas(tools: Sequence[Callable[..., Any]]) -> list[dict[str, Any]]:
    names = [getattr(tool, "__name__", "") for tool in tools]
    require(all(names) and len(set(names)) == len(names), f"Each tool needs a name of its own, and they have {names}.")
    try:
        return [get_json_schema(tool) for tool in tools]
    except Exception as error:  # its two kinds, and whatever resolving a hint raises
        raise MelrlError(
            f"A tool needs type hints, and a docstring with each argument under `Args:`. {error}"
        ) from error


def check_tools(prompter: Prompter, problem: Problem) -> None:
    """Refuse a template that does not show the tools, or their results."""
    schemas = (prompter.format.template_args or {})["tools"]
    require(not problem.verbatim or bool(problem.messages), "Tools need the chat template, and verbatim text has none.")
    shown = prompter.render("?")
    require(all(schema["function"]["name"] in shown for schema in schemas), NO_TOOLS)
    result = {"role": "tool", "name": schemas[0]["function"]["name"], "content": "4711"}
    require("4711" in _rendered_after_reply(prompter, problem, [result]), NO_TOOLS)


def parsed_calls(prompter: Prompter, context: Tokens, reply: Tokens) -> list[Any] | None:
    """A reply's calls, with None for a malformed one. None if the tokenizer declares no format for them."""
    if "tool_calls" not in (getattr(prompter.tokenizer, "response_template", None) or {}).get("fields", ()):
        return None
    schemas = (prompter.format.template_args or {})["tools"]
    try:
        message = prompter.tokenizer.parse_response(list(reply), prefix=list(context), tools=schemas)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return [None]
    return [call.get("function") if isinstance(call, Mapping) else None for call in message.get("tool_calls") or ()]

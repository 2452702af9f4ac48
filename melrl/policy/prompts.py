"""Text to tokens and back, for chat models and for base models."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from melrl.errors import MelrlError, require
from melrl.prompt_format import Filled, PromptFormat
from melrl.records import Messages, Problem, Tokens, Verbatim
from melrl.thinking import Marks

logger = logging.getLogger("melrl")

PLAIN_TEMPLATE = "User: {prompt}\n\nAssistant:"
NO_TOOLS = "The model's chat template knows no tools. Choose a model whose does, or write an environment."
PLAIN_STOP = "\nUser:"
# For templates that hold today's date, so that a prompt is the same on every day. It is Llama 3's own default.
TEMPLATE_DATE = datetime(2024, 7, 26)
# A macro, since transformers passes a template no function.
_DATE_FIELDS = "".join(
    f"|replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in [*"aAbBcdeFHIjmMpSTxXyY", "-d", "-m"]
)
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FIELDS + " }}{% endmacro %}{{ '' }}"

# Marks where text is tokenized in two pieces, so that no control token can form there. transformers' own
# `sanitize_control_tokens` does not serve a plain template.
CUT = uuid4().hex


def message(question: str, instruction: str) -> str:
    return f"{question}\n{instruction}" if instruction else question


def _messages(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


def plain_turns(messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
    """A chat for a model that has no template."""
    turns = [f"{each['role'].capitalize()}: {each['content']}" for each in messages]
    return "\n\n".join(turns + ["Assistant:"] * add_generation_prompt)


def _declared_marks(tokenizer: Any) -> Marks | None:
    """The thinking marks of the tokenizer's response template, which gives each as a pattern, a text or texts."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    thinking: dict[str, Any] = next((fields[name] for name in ("reasoning_content", "thinking") if name in fields), {})

    def pattern(side: str) -> str:
        texts = thinking.get(side, [])
        either = "|".join(re.escape(text.strip()) for text in ([texts] if isinstance(texts, str) else texts))
        return str(thinking.get(f"{side}_pattern", either))

    marks = Marks(pattern("open"), pattern("close"))
    return marks if all(marks) else None


class Prompter:
    """A tokenizer with a prompt format, and everything that ends a completion."""

    def __init__(self, tokenizer: Any, prompt_format: PromptFormat, config: Any, generation_config: Any = None) -> None:
        self.tokenizer, self.format = tokenizer, prompt_format
        self._configs = config, generation_config
        self._others: dict[str, Prompter] = {}
        self.template = prompt_format.template
        self.stop_strings = tuple(prompt_format.stop)
        if self.template is None and not tokenizer.chat_template:
            self.template = PLAIN_TEMPLATE
            self.stop_strings += (PLAIN_STOP,)
        self._check_template_args()
        # These can disagree, as in Qwen's base models, and a model that uses any of them means to stop.
        declared = (
            tokenizer.eos_token_id,
            getattr(config.get_text_config(), "eos_token_id", None),
            getattr(generation_config, "eos_token_id", None),
            self.end_of_turn(),
        )
        listed = (ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None)
        self.stop_ids = frozenset(token for ids in listed for token in ids)
        self.thinking_marks = _declared_marks(tokenizer)
        frame = self.template or self.chat(_messages(("user", "?"), ("assistant", "."), ("user", "?")))
        self._control_starts = self._find_control_starts(frame)
        no_place = self.template and prompt_format.system and "{system}" not in self.template
        if no_place and self._control_starts.search(self.template or ""):
            logger.warning("data.prompt.template has no {system}, so the system prompt goes before all of its turns.")

    def with_format(self, prompt_format: PromptFormat) -> "Prompter":
        if (key := repr(prompt_format)) not in self._others:
            self._others[key] = Prompter(self.tokenizer, prompt_format, *self._configs)
        return self._others[key]

    def render(self, prompt: str) -> str:
        """The text that the model reads when the user says `prompt`."""
        return self._templated(prompt, self.format.system).replace(CUT, "")

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], problem: Problem | None = None) -> Tokens:
        """A prompt's tokens. Only a template makes control tokens: one that is typed in `prompt` is spelled out.

        A message takes the place of the question among the `problem`'s other turns. A list of messages is a whole chat.
        """
        if not isinstance(prompt, str):
            text, is_chat = self._formatted_chat(tuple(prompt)), self.template is None
        elif problem and problem.verbatim:
            text = self._verbatim(prompt, problem.question, problem.verbatim)
            is_chat = self.template is None and bool(problem.verbatim.messages)
        else:
            chat = list(problem.chat if problem else ()) or _messages(("user", ""))
            asked = max(at for at, each in enumerate(chat) if each["role"] == "user")
            chat[asked] = {**chat[asked], "content": prompt}
            text, is_chat = self._formatted_chat(tuple(chat)), self.template is None
        first, *others = text.split(CUT)
        # A chat template writes its own begin token, and other text may.
        begin = self.tokenizer.bos_token
        add_begin = not is_chat and not (begin and first.startswith(begin))
        return (*self.tokenizer(first, add_special_tokens=add_begin, verbose=False)["input_ids"], *self.joined(others))

    def joined(self, pieces: Sequence[str]) -> Tokens:
        """The tokens of pieces that follow a cut. Each goes behind a line break, or a space might be put before it."""
        skipped = len(self.tokenize("\n")) if pieces else 0
        return tuple(token for piece in pieces for token in self.tokenize(f"\n{piece}")[skipped:])

    def tokenize(self, text: str) -> Tokens:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def escaped(self, value: Any) -> Any:
        """The value with a cut inside each control token that is no template's, at any depth."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.escaped, value)]
        if not isinstance(value, str):
            return value
        spans = value.template_spans if isinstance(value, Filled) else []
        meant = {match.start() for span in spans for match in self._control_starts.finditer(value, *span)}
        return self._control_starts.sub(lambda match: match[0] + CUT * (match.start() not in meant), value)

    def escaped_observation(self, text: str) -> str:
        """`escaped`, and also in the marks that only some turns have, such as Qwen's `</tool_response>`."""
        return self._all_control_starts.sub(lambda match: match[0] + CUT, text)

    @cached_property
    def _all_control_starts(self) -> re.Pattern[str]:
        return self._find_control_starts(self.template or self.tokenizer.get_chat_template())

    def _formatted_chat(self, messages: Messages) -> str:
        """A chat in this format. Its own system message goes before the format's."""
        well_formed = all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages)
        require(bool(messages) and well_formed, "A chat is a list of messages, each with a `role` and a `content`.")
        has_system = messages[0]["role"] == "system"
        system, turns = messages[0]["content"] if has_system else self.format.system, messages[has_system:]
        if [each["role"] for each in turns] == ["user"]:
            return self._templated(turns[0]["content"], system)
        return self._turns(self.escaped([*_messages(("system", system or ""))[: system is not None], *turns]))

    def _templated(self, prompt: str, system: str | None) -> str:
        if self.template is not None:
            texts = self.escaped({"{prompt}": prompt, "{system}": system or ""})
            text = re.sub(r"\{(prompt|system)\}", lambda slot: texts[slot[0]], self.template)
            before = system if system == self.format.system else texts["{system}"]  # the setting is template too
            return f"{before}\n\n{text}" if system and "{system}" not in self.template else text
        turns = [("system", system)] if system is not None else []
        return self.chat(self.escaped(_messages(*turns, ("user", prompt))), add_generation_prompt=True)

    def _turns(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Escaped messages, up to where the reply starts. A last one of the assistant's is left open, to go on from."""
        require(
            self.format.template is None,
            "A row of several messages needs the chat template, which data.prompt.template replaces. Set that in the "
            "`prompt` of the sources that want it.",
        )
        continued = messages[-1]["role"] == "assistant"
        if self.template is not None:  # the model has no chat template
            return plain_turns(messages, add_generation_prompt=not continued)
        return self.chat(messages, add_generation_prompt=not continued, continue_final_message=continued)

    def _verbatim(self, prompt: str, question: str, verbatim: Verbatim) -> str:
        """A verbatim row's text. Where its special tokens count, those of a lesson around it still do not."""
        before, own, after = "", "", self.escaped(prompt)
        if verbatim.special_tokens:
            before, own, after = after.rpartition(self.escaped(question))
            own = own and question
        if not verbatim.messages:
            return self._inside_last_user_turn(before, own, after) if own else after
        messages = list(verbatim.messages) if verbatim.special_tokens else self.escaped(verbatim.messages)
        messages[verbatim.asked] = {**messages[verbatim.asked], "content": before + own + after}
        return self._turns(messages)

    def _inside_last_user_turn(self, before: str, text: str, after: str) -> str:
        """Put `before` and `after` inside the last user's turn of `text`, which is in the model's chat format."""
        if (before or after) and (end_id := self.end_of_turn()) is not None:
            chat = self.chat(_messages(("user", "?"), ("assistant", CUT), ("user", CUT)))
            end = self.decode([end_id])
            header = chat.split(CUT)[1].partition(end)[2].lstrip()
            if header and header in text:
                start = text.rindex(header) + len(header)
                content, *rest = text[start:].partition(end)
                return "".join([text[:start], before, content, after, *rest])
        return before + text + after

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        template = self.tokenizer.get_chat_template()
        template = _FIXED_DATE + template if "strftime_now" in template else template
        options |= self.format.template_args or {}
        try:
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
        except (TemplateError, ValueError, TypeError) as error:
            roles = ", ".join(each["role"] for each in messages)
            cause = str(error).replace(CUT, "")
            raise MelrlError(f"The model's chat template rejects a prompt ({roles:.200}): {cause:.400}") from error

    def _check_template_args(self) -> None:
        own = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        for name in self.format.template_args or ():
            variable = re.search(
                rf"\b{re.escape(str(name))}\b", "" if self.template else self.tokenizer.get_chat_template()
            )
            require(bool(variable) or name != "tools", NO_TOOLS)
            require(self.template is None, "data.prompt.template_args go to a chat template, and the model has none.")
            require(name not in {*own, "messages"}, f"data.prompt.template_args cannot set `{name}`, which is melrl's.")
            require(
                bool(variable),
                f"The model's chat template has no variable `{name}`, which data.prompt.template_args sets.",
            )

    def end_of_turn(self) -> int | None:
        if self.template is not None:
            return None
        after_reply = self.chat(_messages(("user", "?"), ("assistant", CUT))).partition(CUT)[2]
        added = self.tokenizer.added_tokens_decoder
        return next((token for token in self.tokenize(after_reply) if token in added and added[token].special), None)

    def _find_control_starts(self, frame: str) -> re.Pattern[str]:
        """The first character of each special token, and of each that parts turns, as DeepSeek's do unmarked."""
        rests: dict[str, list[str]] = {}
        for index, token in self.tokenizer.added_tokens_decoder.items():
            text = token.content.strip()
            if len(text) > 1 and (token.special or index in self.stop_ids or text in frame):
                rests.setdefault(text[0], []).append(re.escape(text[1:]))
        return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rests[first])})" for first in rests) or "(?!)")

"""Text to tokens and back, for chat models and for base models."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from melrl.errors import MelrlError, require
from melrl.prompt_format import Filled, PromptFormat
from melrl.records import Problem, Tokens, Verbatim
from melrl.thinking import Marks

logger = logging.getLogger("melrl")

PLAIN_TEMPLATE = "User: {prompt}\n\nAssistant:"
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
_CUT = uuid4().hex


def message(question: str, instruction: str) -> str:
    return f"{question}\n{instruction}" if instruction else question


def _messages(*turns: tuple[str, str]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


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
            self._end_of_turn(),
        )
        listed = (ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None)
        self.stop_ids = frozenset(token for ids in listed for token in ids)
        self.thinking_marks = _declared_marks(tokenizer)
        self._control_starts = self._find_control_starts()
        no_place = self.template and prompt_format.system and "{system}" not in self.template
        if no_place and self._control_starts.search(self.template or ""):
            logger.warning("data.prompt.template has no {system}, so the system prompt goes before all of its turns.")

    def with_format(self, prompt_format: PromptFormat) -> "Prompter":
        if (key := repr(prompt_format)) not in self._others:
            self._others[key] = Prompter(self.tokenizer, prompt_format, *self._configs)
        return self._others[key]

    def render(self, prompt: str) -> str:
        """The text that the model reads when the user says `prompt`."""
        return self._templated(prompt).replace(_CUT, "")

    def encode(self, prompt: str, problem: Problem | None = None) -> Tokens:
        """A prompt's tokens. Only a template makes control tokens: one that is typed in `prompt` is spelled out.

        For a verbatim problem, `prompt` takes the place of its question.
        """
        verbatim = problem and problem.verbatim
        text = self._verbatim(prompt, problem.question, verbatim) if problem and verbatim else self._templated(prompt)
        first, *others = text.split(_CUT)
        # A chat template writes its own begin token, and other text may.
        begin, is_chat = self.tokenizer.bos_token, self.template is None and (not verbatim or bool(verbatim.messages))
        add_begin = not is_chat and not (begin and first.startswith(begin))
        tokens = list(self.tokenizer(first, add_special_tokens=add_begin, verbose=False)["input_ids"])
        if others:  # behind a line break, since a tokenizer may put a space before a text's start
            skipped = len(self.tokenize("\n"))
            tokens += [token for piece in others for token in self.tokenize(f"\n{piece}")[skipped:]]
        return tuple(tokens)

    def tokenize(self, text: str) -> Tokens:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _escaped(self, value: Any) -> Any:
        """The value with a cut inside each control token that is no template's, at any depth."""
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._escaped, value)]
        if not isinstance(value, str):
            return value
        spans = value.template_spans if isinstance(value, Filled) else []
        meant = {match.start() for span in spans for match in self._control_starts.finditer(value, *span)}
        return self._control_starts.sub(lambda match: match[0] + _CUT * (match.start() not in meant), value)

    def _templated(self, prompt: str) -> str:
        system = self.format.system
        if self.template is not None:
            texts = self._escaped({"{prompt}": prompt, "{system}": system or ""})
            text = re.sub(r"\{(prompt|system)\}", lambda slot: texts[slot[0]], self.template)
            return f"{system}\n\n{text}" if system and "{system}" not in self.template else text
        turns = [("system", system)] if system is not None else []
        return self._chat(self._escaped(_messages(*turns, ("user", prompt))), add_generation_prompt=True)

    def _verbatim(self, prompt: str, question: str, verbatim: Verbatim) -> str:
        """A verbatim row's text. Where its special tokens count, those of a lesson around it still do not."""
        before, own, after = "", "", self._escaped(prompt)
        if verbatim.special_tokens:
            before, own, after = after.rpartition(self._escaped(question))
            own = own and question
        if not verbatim.messages:
            return self._inside_last_user_turn(before, own, after) if own else after
        require(
            self.format.template is None,
            "Verbatim messages need the chat template, which data.prompt.template replaces. Set that in the `prompt` "
            "of the sources that want it.",
        )
        messages = list(verbatim.messages) if verbatim.special_tokens else self._escaped(verbatim.messages)
        messages[verbatim.asked] = {**messages[verbatim.asked], "content": before + own + after}
        continued = messages[-1]["role"] == "assistant"
        if self.template is not None:  # the model has no chat template
            turns = [f"{each['role'].capitalize()}: {each['content']}" for each in messages]
            return "\n\n".join(turns if continued else [*turns, "Assistant:"])
        return self._chat(messages, add_generation_prompt=not continued, continue_final_message=continued)

    def _inside_last_user_turn(self, before: str, text: str, after: str) -> str:
        """Put `before` and `after` inside the last user's turn of `text`, which is in the model's chat format."""
        if (before or after) and (end_id := self._end_of_turn()) is not None:
            chat = self._chat(_messages(("user", "?"), ("assistant", _CUT), ("user", _CUT)))
            end = self.decode([end_id])
            header = chat.split(_CUT)[1].partition(end)[2].lstrip()
            if header and header in text:
                start = text.rindex(header) + len(header)
                content, *rest = text[start:].partition(end)
                return "".join([text[:start], before, content, after, *rest])
        return before + text + after

    def _chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        template = self.tokenizer.get_chat_template()
        template = _FIXED_DATE + template if "strftime_now" in template else template
        options |= self.format.template_args or {}
        try:
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
        except (TemplateError, ValueError, TypeError) as error:
            roles = ", ".join(each["role"] for each in messages)
            cause = str(error).replace(_CUT, "")
            raise MelrlError(f"The model's chat template rejects a prompt ({roles:.200}): {cause:.400}") from error

    def _check_template_args(self) -> None:
        own = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        for name in self.format.template_args or ():
            require(self.template is None, "data.prompt.template_args go to a chat template, and the model has none.")
            require(name not in {*own, "messages"}, f"data.prompt.template_args cannot set `{name}`, which is melrl's.")
            require(
                bool(re.search(rf"\b{re.escape(str(name))}\b", self.tokenizer.get_chat_template())),
                f"The model's chat template has no variable `{name}`, which data.prompt.template_args sets.",
            )

    def _end_of_turn(self) -> int | None:
        if self.template is not None:
            return None
        after_reply = self._chat(_messages(("user", "?"), ("assistant", _CUT))).partition(_CUT)[2]
        added = self.tokenizer.added_tokens_decoder
        return next((token for token in self.tokenize(after_reply) if token in added and added[token].special), None)

    def _find_control_starts(self) -> re.Pattern[str]:
        """The first character of each special token, and of each that parts turns, as DeepSeek's do unmarked."""
        frame = self.template or self._chat(_messages(("user", "?"), ("assistant", "."), ("user", "?")))
        rests: dict[str, list[str]] = {}
        for index, token in self.tokenizer.added_tokens_decoder.items():
            text = token.content.strip()
            if len(text) > 1 and (token.special or index in self.stop_ids or text in frame):
                rests.setdefault(text[0], []).append(re.escape(text[1:]))
        return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rests[first])})" for first in rests) or "(?!)")

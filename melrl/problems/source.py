"""The settings that say where a problem set lies and how to read it."""

import math
import re
from dataclasses import dataclass

from melrl.environments.base import MakeEnvironment, Tools, check_settings
from melrl.errors import MelrlError, require
from melrl.problems.curriculum import Curriculum
from melrl.prompt_format import PromptFormat
from melrl.rewards.weighted import RewardLike

# `{{name}}` stands for `{name}`, and `{name}` for a column. Any other brace is text.
SLOT = re.compile(r"\{(\{[^\W\d][\w. -]*\})\}|\{([^\W\d][\w. -]*)\}")
_OF_ROWS = ("split", "config", "question", "answer", "skip", "encoding", "verbatim", "template", "clean_up")


@dataclass(frozen=True)
class Source:
    """Where a problem set lies, and how to read it.

    Attributes:
        path: A catalog name, a Hugging Face dataset id, a file, a folder, or a `Curriculum`.
        split: The split to read. By default `train` for training and `test` for validation, or the only one.
            In a workbook, the sheet.
        config: The configuration of a Hugging Face dataset.
        question: The question's column. `a.b` names a nested field, and `a+b` joins two columns.
        answer: The answer's column. `a.b` names a nested field.
        name: The set's name in metrics. By default the catalog name or the file's stem.
        limit: Take at most this many problems, from a fixed shuffled order that no seed changes.
        skip: First pass over this many problems of that order. `limit: 100` and `skip: 100` share none.
        encoding: A text file's encoding, where it is not UTF-8, UTF-16 or Windows-1252.
        verbatim: Give the model exactly each row's messages or text. It needs no answer column.
        template: The question, with `{column}` for each cell that goes in. It needs no answer column.
        special_tokens: Special tokens in verbatim rows count as such, and are not spelled out.
        reward: Its own reward, in place of data.reward.
        prompt: Its own prompt settings, over data.prompt.
        environment: Its own environment, in place of data.environment. Likewise `tools` and `max_turns`.
        clean_up: Take questions and answers through the maths clean-up. By default, only for a maths reward.
        weight: Its share of a list of training sources, relative to the others' weights.
    """

    path: str | Curriculum
    split: str | None = None
    config: str | None = None
    question: str | None = None
    answer: str | None = None
    name: str | None = None
    limit: int | None = None
    skip: int = 0
    encoding: str | None = None
    verbatim: bool = False
    template: str | None = None
    special_tokens: bool = False
    reward: RewardLike | list[RewardLike] | None = None
    prompt: PromptFormat | None = None
    weight: float | None = None
    environment: MakeEnvironment | None = None
    tools: Tools | None = None
    max_turns: int | None = None
    clean_up: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.path, Curriculum):
            for name in (name for name in _OF_ROWS if getattr(self, name)):
                raise MelrlError(f"{self.path} makes its own problems, so `{name}` has no effect.")
        else:
            object.__setattr__(self, "path", str(self.path))  # so that a pathlib.Path serves too
        require(self.path != "", "A source needs a path: a catalog name, a Hugging Face dataset id or a file.")
        require(self.limit is None or self.limit > 0, f"{self.path}: limit must be at least 1, not {self.limit}.")
        require(self.skip >= 0, f"{self.path}: skip must be at least 0, not {self.skip}.")
        try:
            "".encode(self.encoding or "utf-8")  # `codecs.lookup` would also take base64
        except LookupError as error:
            raise MelrlError(f"{self.path}: {error}. Give a name such as utf-8, cp1251 or gbk.") from error
        positive = self.weight is None or 1e-12 <= self.weight < math.inf
        require(positive, f"{self.path}: weight must be positive, not {self.weight}.")
        require(self.verbatim or not self.special_tokens, f"{self.path}: special_tokens needs `verbatim: true`.")
        check_settings(f"{self.path}: ", self.environment, self.tools, self.max_turns)
        if self.template is not None:
            require(bool(self.slots), f"{self.path}: template names no column, as {{question}} would.")
            require(self.question is None, f"{self.path}: template makes the question, so `question` has no effect.")
        for name in ("system", "instruction", "template") if self.verbatim else ():
            require(not getattr(self.prompt, name, None), f"{self.path} is verbatim, so prompt.{name} has no effect.")

    @property
    def exact(self) -> bool:
        """Whether it says itself how a row becomes a prompt."""
        return self.verbatim or self.template is not None

    @property
    def as_is(self) -> bool:
        """Whether its prompts are taken with no clean-up."""
        return self.exact or self.clean_up is False

    @property
    def slots(self) -> list[str]:
        return [column for _, column in SLOT.findall(self.template or "") if column]

"""The plain data that flows through a step: problems, completions, verdicts and groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from html import escape
from typing import Any

from melrl.thinking import Marks, reply_span

Tokens = tuple[int, ...]
Messages = tuple[Mapping[str, Any], ...]  # each with a `role` and a `content`


@dataclass(frozen=True)
class Verbatim:
    """A prompt as its source wrote it: `messages`, of which number `asked` is the question, or else plain text."""

    messages: Messages = ()
    asked: int = 0
    special_tokens: bool = False


@dataclass(frozen=True)
class Problem:
    """A question and its reference answer, which is empty where a task has none.

    Attributes:
        extra: The source's other columns, for custom rewards.
        source: The name of its set.
        verbatim: The whole prompt, for a verbatim source.
        chat: For any other row that is a chat, its messages. The last of the user's is the question.
    """

    id: str
    question: str
    answer: str
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False)
    source: str = field(default="", compare=False, repr=False)
    verbatim: Verbatim | None = field(default=None, compare=False, repr=False)
    chat: Messages = field(default=(), compare=False, repr=False)

    @property
    def messages(self) -> Messages:
        """The row's messages, or none for a row of text."""
        return self.verbatim.messages if self.verbatim else self.chat

    def to_record(self) -> dict[str, str]:
        return {"problem_id": self.id, "question": self.question, "answer": self.answer}


class Status(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    TIMED_OUT = "timed_out"


@dataclass(frozen=True)
class Verdict:
    """What a reward says of one completion. The reward may be shaped; the status alone says whether it is right.

    Each of `parts` is logged as `train/reward/<name>`. In a sum of rewards, `deciding_reward` is the one that gave the
    status. `feedback` is the checker's own words, for objectives and records, and `extra` has more keys for a record.
    A verdict that does not apply adds nothing to a sum.
    """

    status: Status
    reward: float
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)
    deciding_reward: float | None = field(default=None, repr=False, compare=False)
    feedback: str = field(default="", kw_only=True)
    extra: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, hash=False)
    applies: bool = field(default=True, kw_only=True, repr=False)

    @property
    def correct(self) -> bool:
        return self.status is Status.RIGHT


@dataclass(frozen=True)
class Completion:
    """One episode: a single reply, or several with an environment's messages between them.

    Attributes:
        text: The last reply, without its end token or stop string.
        finished: False if the length cap cut a reply off, or the context was full.
        prompt_tokens: The context that it was sampled from.
        tokens: All ids after the prompt, the end token included.
        logprobs: The sampler's log-probability of each token, and 0 where the model wrote none.
        entropy: The mean entropy, in nats, of the distributions that the tokens were drawn from. NaN from vLLM.
        status: The grade, or None where nothing graded it.
        reward: The score to learn from.
        opened_think: Whether the prompt left thinking open, so that the text is a draft until it closes that.
        thinking_marks: Those that the model's tokenizer declares.
        mask: For each token, whether the model wrote it.
        messages: The turns after the prompt.
        feedback: The checker's words.
        opening: The user's message that began it, if it was played with an environment or tools.
        tool_calls: How many the model made, and `tool_errors` how many of those failed. None without tools.
        extra: What its reward adds to its record.
        reward_parts: The named rewards that `reward` is made of, before their weights.
        deciding_reward: Of those, the one that gave the status. None where the reward is no sum.
    """

    text: str
    finished: bool = True
    prompt_tokens: Tokens = field(default=(), repr=False)
    tokens: Tokens = field(default=(), repr=False)
    logprobs: tuple[float, ...] = field(default=(), repr=False)
    entropy: float = field(default=0.0, repr=False)
    status: Status | None = None
    reward: float = 0.0
    opened_think: bool = field(default=False, repr=False)
    reward_parts: Mapping[str, float] = field(default_factory=dict, repr=False, hash=False)
    deciding_reward: float | None = field(default=None, repr=False)
    thinking_marks: Marks | None = field(default=None, repr=False)
    mask: tuple[bool, ...] = field(default=(), repr=False)
    messages: Messages = field(default=(), repr=False, hash=False)
    feedback: str = ""
    opening: str | None = field(default=None, repr=False)
    tool_calls: int | None = field(default=None, repr=False)
    tool_errors: int = field(default=0, repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        """A single reply's mask and messages follow from its tokens and text, also after `replace`."""
        if len(self.mask) != len(self.tokens) and all(self.mask):
            object.__setattr__(self, "mask", (True,) * len(self.tokens))
        if len(self.messages) <= 1:
            object.__setattr__(self, "messages", ({"role": "assistant", "content": self.text},))

    @property
    def length(self) -> int:
        """How many tokens the model wrote."""
        return self.mask.count(True)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def transcript(self) -> str:
        """The episode as text for a model to read, with each turn's role and the feedback. A lone reply is its text."""
        if self.opening is None:
            return self.text
        turns = [f"{message['role'].capitalize()}: {message['content']}" for message in self.messages]
        return "\n".join(turns + [f"Feedback: {self.feedback}"] * bool(self.feedback))

    @property
    def correct(self) -> bool:
        return self.status is Status.RIGHT

    def graded(self, verdict: Verdict) -> "Completion":
        return replace(
            self,
            status=verdict.status,
            reward=verdict.reward,
            reward_parts=verdict.parts,
            deciding_reward=verdict.deciding_reward,
            feedback=verdict.feedback or self.feedback,
            extra=verdict.extra,
        )

    @property
    def is_draft(self) -> bool:
        """Whether it never closes the thinking that its prompt opened."""
        return self.opened_think and reply_span(self.text, self.thinking_marks)[0] == 0

    @property
    def reply(self) -> str:
        """The text that it commits to: what follows its thinking."""
        return "" if self.is_draft else self.text[slice(*reply_span(self.text, self.thinking_marks))]

    @property
    def is_whole(self) -> bool:
        """Whether it is finished, and no draft."""
        return self.finished and not self.is_draft


@dataclass(frozen=True)
class Group:
    """The graded attempts at one problem."""

    problem: Problem
    completions: tuple[Completion, ...]

    @property
    def rewards(self) -> list[float]:
        return [completion.reward for completion in self.completions]

    @property
    def right(self) -> list[Completion]:
        return [completion for completion in self.completions if completion.correct]

    @property
    def wrong(self) -> list[Completion]:
        return [completion for completion in self.completions if not completion.correct]

    @property
    def mixed(self) -> bool:
        """Whether the group holds both a right and a wrong attempt."""
        return bool(self.right and self.wrong)

    @property
    def varied(self) -> bool:
        """Whether it is mixed, or the reward that decides what is right gives its attempts different scores."""
        scores = {each.reward if each.deciding_reward is None else each.deciding_reward for each in self.completions}
        return self.mixed or len(scores) > 1

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {
                **completion.extra,
                **self.problem.to_record(),
                "sample": index,
                "text": completion.text,
                "finished": completion.finished,
                "length": completion.length,
                "status": completion.status,
                "correct": completion.correct,
                "reward": completion.reward,
                **{f"reward/{name}": value for name, value in completion.reward_parts.items()},
                "feedback": completion.feedback,
                **({} if completion.opening is None else _episode_record(completion)),
            }
            for index, completion in enumerate(self.completions)
        ]

    def _repr_html_(self) -> str:
        problem = [("Problem", self.problem.question), ("Answer", self.problem.answer)]
        return html_panels([problem, *([(f"{c.status}, reward {c.reward:g}", c.transcript)] for c in self.completions)])


def _episode_record(completion: Completion) -> dict[str, Any]:
    return {"opening": completion.opening, "messages": list(completion.messages)}


def html_panels(rows: Sequence[Sequence[tuple[str, str]]]) -> str:
    """Rows of (title, text) panels for a notebook. Model text is escaped, and kept from MathJax."""
    panel = (
        '<div style="flex:1;min-width:0;margin:2px;padding:6px;border:1px solid #8886;border-radius:4px">'
        '<b>{}</b><pre style="white-space:pre-wrap;margin:4px 0 0">{}</pre></div>'
    )
    lines = ("".join(panel.format(escape(title), escape(text)) for title, text in row) for row in rows)
    return "".join(f'<div style="display:flex">{line}</div>' for line in lines)

"""Writing the analyses: in one generation, or heading by heading."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from melrl import limits
from melrl.errors import require
from melrl.objectives.base import Actor
from melrl.objectives.mel import prompts
from melrl.objectives.mel.experience import MetaExperience
from melrl.objectives.terms import Sample
from melrl.prompt_format import fill, require_slots
from melrl.records import Completion, Tokens

PARTS = ("bifurcation", "critique", "heuristic")


@dataclass
class Analyst(ABC):
    """Gives each pair an analysis, with the prompt under which the policy is to learn it.

    Args:
        prompt: The instruction, with `{question}`, `{wrong}` and `{right}` in it.
    """

    prompt: str = prompts.ANALYSIS

    def __post_init__(self) -> None:
        require_slots(self.prompt, "analysis", "question", "wrong", "right")

    @abstractmethod
    def analyse(self, pairs: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        """Each pair with its text and sample, or with the outcome that ends it."""

    def context(self, pair: MetaExperience, actor: Actor) -> Tokens:
        text = fill(self.prompt, question=pair.problem.question, wrong=pair.wrong, right=pair.right)
        return actor.encode(text)


@dataclass
class FreeAnalyst(Analyst):
    """The paper's way: the whole analysis in one generation.

    Args:
        max_tokens: An analysis that has not ended by then is dropped as cut off.
    """

    max_tokens: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.require_within("The analyst's max_tokens", self.max_tokens, 1, limits.NEW_TOKENS)

    def analyse(self, pairs: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        contexts = dict(enumerate(self.context(pair, actor) for pair in pairs))
        fitting = {index: context for index, context in contexts.items() if actor.fits(context, self.max_tokens)}
        written = dict(zip(fitting, actor.complete([*fitting.values()], max_new_tokens=self.max_tokens), strict=True))
        return [read_analysis(pair, written.get(index)) for index, pair in enumerate(pairs)]


def read_analysis(pair: MetaExperience, completion: Completion | None) -> MetaExperience:
    """The pair with the analysis that a completion holds. None stands for one that had no room in the context."""
    if completion is None:
        return replace(pair, outcome="too_long")
    text = completion.text.strip()
    if not completion.finished or not text:
        return replace(pair, text=text, outcome="empty" if completion.finished else "cut_off")
    # A heading starts a line, perhaps numbered or in Markdown, and ends with a colon or the line.
    pieces = re.split(r"(?im)^[ \t#*_\d.)-]*(bifurcation|critique|heuristic)(?: point|s)?[ *_]*(?::[*_]*|$)", text)
    found = {title.lower(): body.strip() for title, body in zip(pieces[1::2], pieces[2::2], strict=True)}
    return _with_parts(pair, text, [found.get(part, "") for part in PARTS], Sample.of(completion))


def _with_parts(pair: MetaExperience, text: str, parts: Sequence[str], sample: Sample) -> MetaExperience:
    return replace(pair, text=text, bifurcation=parts[0], critique=parts[1], heuristic=parts[2], sample=sample)


@dataclass
class _Draft:
    pair: MetaExperience
    context: Tokens
    tokens: Tokens = ()
    mask: tuple[bool, ...] = ()
    parts: list[str] = field(default_factory=list)
    outcome: str | None = None

    def add(self, tokens: Tokens, trained: bool) -> None:
        self.tokens += tokens
        self.mask += (trained,) * len(tokens)


@dataclass
class GuidedAnalyst(Analyst):
    """For models that do not follow a format: we write each heading, and the model continues it.

    Args:
        part_tokens: The most tokens for each part. A part that runs on ends at its last whole sentence.
        headings: For each of the three parts, a title, a colon and any opening words. They get no loss.
    """

    part_tokens: int = 128
    headings: tuple[str, str, str] = prompts.HEADINGS

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.require_within("The analyst's part_tokens", self.part_tokens, 1, limits.NEW_TOKENS)
        titled = len(self.headings) == 3 and all(heading.find(":") > 0 for heading in self.headings)
        require(titled, "The analyst needs three headings, each a title followed by a colon.")

    def analyse(self, pairs: Sequence[MetaExperience], actor: Actor) -> list[MetaExperience]:
        headings = [actor.tokenize("\n\n" * (part > 0) + heading) for part, heading in enumerate(self.headings)]
        room = sum(len(heading) + self.part_tokens for heading in headings)
        drafts = [_Draft(pair, self.context(pair, actor)) for pair in pairs]
        for draft in drafts:
            draft.outcome = None if actor.fits(draft.context, room) else "too_long"
        for part, heading in enumerate(headings):
            live = [draft for draft in drafts if draft.outcome is None]
            for draft in live:
                draft.add(heading, trained=False)
            later_titles = [later.partition(":")[0] for later in self.headings[part + 1 :]]
            prefixes = [draft.context + draft.tokens for draft in live]
            completions = actor.complete(prefixes, max_new_tokens=self.part_tokens, stop=later_titles)
            for draft, completion in zip(live, completions, strict=True):
                self._continue(draft, part, completion, actor)
        return [self._finish(draft) for draft in drafts]

    def _continue(self, draft: _Draft, part: int, completion: Completion, actor: Actor) -> None:
        ended = completion.finished and actor.decode(completion.tokens[:-1]) == completion.text
        body = completion.tokens[:-1] if ended else _whole_sentences(completion, actor)
        if not actor.decode(body).strip():
            draft.outcome = "cut_off" if completion.text.strip() else "empty"
        # Decoded after its heading, since a tokenizer may drop the space that starts a text.
        shown = completion.tokens if draft.outcome == "cut_off" else body
        draft.parts.append(actor.decode(actor.tokenize(self.headings[part]) + shown).strip())
        # The end token is trained only where the model itself ended the whole analysis.
        draft.add(completion.tokens if ended and part == len(PARTS) - 1 else body, trained=True)

    def _finish(self, draft: _Draft) -> MetaExperience:
        text = "\n\n".join(draft.parts)
        if draft.outcome is not None:
            return replace(draft.pair, text=text, outcome=draft.outcome)
        parts = [part.partition(":")[2].strip() for part in draft.parts]
        return _with_parts(draft.pair, text, parts, Sample(draft.context, draft.tokens, mask=draft.mask))


def _whole_sentences(completion: Completion, actor: Actor) -> Tokens:
    """The sampled tokens up to the last sentence's end. The point of "3.5" or of a list's "2." is none."""
    ends = re.finditer(r"(?m)^[ \t]*\d+\.(?=\s|$)|([.!?。][\"')\]*]*(?=\s)|(?<!\d)[.!?。]\Z)", completion.text)
    sentences = {completion.text[: match.end()] for match in ends if match[1]}
    for count in range(len(completion.tokens) if sentences else 0, 0, -1):
        tokens = completion.tokens[:count]
        # A token may join the full stop to a line break, but one of white space alone is left out.
        if actor.decode(tokens).rstrip() in sentences and actor.decode(tokens[-1:]).strip():
            return tokens
    return ()

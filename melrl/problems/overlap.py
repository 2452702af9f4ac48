"""Finding a benchmark's questions inside the training questions, whatever their markup and whatever surrounds them."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from os.path import commonprefix

from melrl.problems.problem_set import ProblemSet
from melrl.records import Problem

LONG = 40  # bytes of wording. A shorter question counts only where it stands as a sentence of its own
MANY = 10  # with this many questions, text that all of them share is an instruction and not a story
SMALL = 2**17  # bytes of wording. Below it a DFA, which searches three times as fast, takes at most 128 MB

# Operators and decimal points stay: without them "12 * 3", "12 / 3" and "1.23" would be one problem.
_POINT = "\x01"
_IGNORED = bytes(byte for byte in range(128) if not (chr(byte).isalnum() or chr(byte) in "+-=<>*/" + _POINT))
_DECIMAL_POINT = re.compile(r"\.(?<=\d\.)(?=\d)")
_SIZING = re.compile(r"\\(?:(?:left|right|displaystyle)\b|[dt](?=frac))")
_EMPHASIS = re.compile(r"(\*(?<!\S\*)\**+)(?=\S)([^*]*[^\s*])\1")
_WIDE_PUNCTUATION = re.compile(r"[^\0-\x7f\w×÷]+")

_STOP = r"""[.?!;"“”\n。]|:(?!\s?\d)"""
_GAP = r"[^\w+\-=<>/×÷\x01]"
_SENTENCE_ENDS = re.compile(rf"{_GAP}*?(?:\Z|{_STOP}|<[/|]?[a-z_]{{3}}|(?<=\s)[(\[]?[A-Z][A-Za-z]|\[/[A-Z])")
# Words, or the end of the formula or figure that the question closed with.
_WORDS_FOLLOW = re.compile(
    rf"{_GAP}*?(?:[\s,][(\[]?[a-z]{{2}}|[A-Z][a-z]{{2}}|(?<!\s)[$\]](?:\s|[A-Z][a-z])|[^\W\0-\x7f])"
)
_SENTENCE_STARTS = re.compile(rf"(?:\A|{_STOP}|:|\w\w\|?>|[A-Z]\]){_GAP}*+\Z")
_CUTS = (re.compile(r"[^A-Za-z\d]"), re.compile(r"[.?!:\n。？：]"))


class _Corpus:
    """The wording of every prompt of a set, as one text. Each message to the model is an entry of its own."""

    def __init__(self, problems: ProblemSet) -> None:
        entries = [(problem.id, text) for problem in problems for text in _messages(problem, "system", "tool")]
        self.ids, self.texts = [each for each, _ in entries], [text for _, text in entries]
        self.wordings = [*map(_wording, self.texts)]
        self.follow_ups = Counter(text for problem in problems for text in set(_messages(problem)[1:]))
        self.text = b"\n".join(self.wordings)
        self.starts = [0, *accumulate(len(wording) + 1 for wording in self.wordings)]


def find_overlap(train: ProblemSet, validation: ProblemSet) -> list[str]:
    """The ids of the training problems that hold a question of `validation`, whatever its case, spacing and markup."""
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    if not train._corpus:
        train._corpus.append(_Corpus(train))
    (corpus,) = train._corpus
    questions = _questions(validation, corpus.follow_ups)
    whole, cores = set(map(_wording, questions)), set(map(_wording, _without_shared_text(questions)))
    long_cores = {core for core in cores if len(core) >= LONG and len(questions) >= MANY}
    equal, sought = (whole | cores) - {b""}, list((whole | long_cores) - {b""})
    found = {index for index, wording in enumerate(corpus.wordings) if wording in equal}
    if b"" in whole:  # a question of symbols alone must match as it is
        as_written = set(questions)
        found.update(index for index, text in enumerate(corpus.texts) if text in as_written)
    if sought:
        # One pass over all the training text, in time that does not depend on the number of questions sought.
        search = BytesAhoCorasick(sought, implementation=Implementation.DFA if sum(map(len, sought)) < SMALL else None)
        spans: dict[int, list[tuple[int, int]]] = {}
        for _, start, end in search.find_matches_as_indexes(corpus.text, overlapping=True):
            if (index := bisect_right(corpus.starts, start) - 1) not in found:
                spans.setdefault(index, []).append((start - corpus.starts[index], end - corpus.starts[index]))
        found.update(index for index in spans if _any_stands_apart(corpus.texts[index], spans[index]))
    ids = {corpus.ids[index] for index in found}
    return [problem.id for problem in train if problem.id in ids] if ids else []


def find_same_episodes(train: ProblemSet, validation: ProblemSet) -> list[str]:
    """`find_overlap`, among problems with the same secret: the answer, and where openings repeat, the other columns."""
    repeat = any(len({problem.question for problem in each}) < len(each) for each in (train, validation))
    shared = [name for name in validation[0].extra if name in train[0].extra and name != validation.question_column]

    def by_secret(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
        groups: dict[str, list[Problem]] = {}
        for each in problems:
            cells = [each.extra.get(name) for name in shared] if repeat or not each.answer else []
            groups.setdefault(repr([each.answer, *map(str, cells)]), []).append(each)
        return groups

    suspects, asked = set(find_overlap(train, validation)), by_secret(validation)
    return [
        found
        for secret, alike in by_secret(each for each in train if each.id in suspects).items()
        if secret in asked
        for found in find_overlap(train.with_problems(alike), validation.with_problems(asked[secret]))
    ]


def _messages(problem: Problem, *other_roles: str) -> list[str]:
    return [turn["content"] for turn in problem.messages if turn["role"] in ("user", *other_roles)] or [
        problem.question
    ]


def _questions(benchmark: ProblemSet, follow_ups: Counter[str]) -> list[str]:
    """The user's turns, but for examples that most of its chats share, and follow-ups such as "Are you sure?"."""
    chats = [list(dict.fromkeys(_messages(problem))) for problem in benchmark]
    counts, questions = Counter(text for chat in chats for text in chat), []
    for chat in chats:
        first, *later = [text for text in chat if counts[text] <= max(1, len(chats) / 2)] or chat
        questions += [first, *(text for text in later if counts[text] == 1 and follow_ups[text] <= 1)]
    return questions


def _wording(question: str) -> bytes:
    return _letters(_without_markup(question))


def _without_markup(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("–", "-")
    if "*" in text:
        text = _EMPHASIS.sub(r"\2", text)
    return _DECIMAL_POINT.sub(_POINT, _SIZING.sub("", text) if "\\" in text else text)


def _letters(text: str) -> bytes:
    text = text.lower()
    return (text if text.isascii() else _WIDE_PUNCTUATION.sub("", text)).encode().translate(None, _IGNORED)


@cache
def _width(character: str) -> int:
    return len(_letters(character))


def _any_stands_apart(question: str, spans: list[tuple[int, int]]) -> bool:
    """Whether a span of the wording is a question of its own: `What is 5 + 3` is not, in `What is 5 + 30?`."""
    text = _without_markup(question)
    bytes_through = list(accumulate(map(_width, text)))
    for start, end in spans:
        first, after = bisect_right(bytes_through, start), bisect_right(bytes_through, end - 1) + 1
        before, long = text[max(first - 20, 0) : first], end - start >= LONG
        new_word = not (before[-1:].isascii() and before[-1:].isalnum()) and not before.endswith(_POINT)
        starts = _SENTENCE_STARTS.search(before) or (new_word and (long or text[first : first + 2].istitle()))
        if starts and (_SENTENCE_ENDS.match(text, after) or (long and _WORDS_FOLLOW.match(text, after))):
            return True
    return False


def _without_shared_text(questions: Sequence[str]) -> set[str]:
    """A benchmark's questions without the text that opens and closes them all, which may be an instruction.

    Its questions may all begin or end alike as well, so the cut is also made at the nearest end of a sentence.
    """
    if len(questions) < 2:
        return set()
    opening = commonprefix(questions)  # noqa: RUF071
    closing = commonprefix([question[::-1] for question in questions])  # noqa: RUF071
    starts, ends = (
        {max((match.end() for match in cut.finditer(shared)), default=0) for cut in _CUTS}
        for shared in (opening, closing)
    )
    return {
        question[start : len(question) - end]
        for question in questions
        for start in starts
        for end in ends
        if start or end
    }

"""Splits off what may frame a whole answer: "Answer:" or a choice's letter before it, and a domain after it."""

import re
from typing import NamedTuple

from melrl.rewards.answers.names import letters
from melrl.rewards.answers.spelling import REALS, TEXT, compact, phrase, unmarked

_CHOICE = re.compile(
    rf"(?:{phrase('(?i:option|choice)')} )?"
    rf"(?:\( ?{TEXT}?([A-J]) ?\)(?:[.:]?(?: |$)|(?=\d))|{TEXT}?([A-J])(?:[.:)] |\)?$))(.*)"
)
_ANOTHER_CHOICE = re.compile(
    r"(?<![\w\\])(?:[A-J][.:)]|\([a-j]\)|[a-zA-Z]{2,}\W{1,3}[A-J]\b)|^[A-J](?: ?[A-J])*(?:,|$)|^[,/]|^not$"
)
_REMARK = re.compile(phrase("or|and|nor|but|is|was|if|unless|maybe|perhaps|probably|possibly|wrong|incorrect"))

_ANNOUNCEMENT = re.compile(rf"{phrase('(?i:(?:the )?(?:final )?answer(?: is)?)')}(?: ?: ?| (?!=))")

_SYSTEMS = {
    "real": ("real|reals|realnumbers?", re.escape(REALS), "R"),
    "positive real": ("positivereals?(?:numbers?)?", r"\\mathbb\{R\}(?:\^\+|\^\{\+\}|_\{>0\})"),
    "integer": ("integers?", r"\\mathbb\{Z\}", "Z"),
    "natural": ("positiveintegers?|naturalnumbers?", r"\\mathbb\{[NZ]\}(?:\^\+|\^\{[+*]\}|_\{>0\})|\\mathbb\{N\}", "N"),
    "rational": ("rationals?(?:numbers?)?", r"\\mathbb\{Q\}"),
    "complex": ("complex(?:numbers?)?", r"\\mathbb\{C\}"),
}
_LEAD = re.compile(rf",? ?(?:{phrase('for all|for every|for any|for each|where|for')}|\\forall)|,| \((?=[a-z] ?\\in)")


class Domain(NamedTuple):
    variable: str
    numbers: str  # empty in a bare "for all x"
    is_quantified: bool

    @property
    def is_implied(self) -> bool:
        """Whether it is what the letter means anyway. `for all rational x` is a weaker claim than none."""
        if self.variable in "jkmn":
            return self.numbers in ("", "integer") or (self.numbers == "natural" and self.is_quantified)
        return self.numbers in ("", "real") or (self.variable, self.numbers) == ("z", "complex")


def without_announcement(text: str) -> str:
    """`The answer is 12` as `12`."""
    return text[announcement.end() :] if (announcement := _ANNOUNCEMENT.match(text)) else text


def split_choice(text: str) -> tuple[str, str]:
    """`(B) 12` as B and 12. No letter where what follows names another, or goes on as a sentence about this one."""
    if not (choice := _CHOICE.fullmatch(text)):
        return "", text
    option = choice[3].strip()
    if _REMARK.match(option) or _ANOTHER_CHOICE.search(unmarked(option)):
        return "", text
    return choice[1] or choice[2], option


def split_domain(text: str) -> tuple[str, Domain | None]:
    """Take off `for all real x` or `, k \\in \\mathbb{Z}`. A narrower one, such as `for all even n`, stays."""
    for lead in list(_LEAD.finditer(text))[-3:]:
        body, statement = text[: lead.start()].strip(), compact(text[lead.end() :])
        statement = statement.removesuffix(")") if lead[0].endswith("(") else statement
        domain = _read_domain(statement, is_quantified=bool(re.search("all|every|any|each", lead[0])))
        if domain and domain.variable in letters(body):
            return body, domain
    return text, None


def _read_domain(statement: str, is_quantified: bool) -> Domain | None:
    if is_quantified and re.fullmatch("[a-z]", statement):
        return Domain(statement, "", True)
    for numbers, spellings in _SYSTEMS.items():
        system = "|".join(spellings)
        pattern = rf"([a-z])(?:\\in|in|is(?:an?|any|anarbitrary)?)(?:{system})|(?:{spellings[0]})([a-z])"
        if match := re.fullmatch(pattern, statement):
            return Domain(match[1] or match[2], numbers, is_quantified)
    return None

"""The English that the grader knows: the names of units, and which words can name things that are counted."""

import re

from melrl.rewards.answers.numerals import NUMBER_WORDS
from melrl.rewards.answers.spelling import DOLLAR

# One unit to a comma: its symbols, in their own letter case, and then its names, which may also be plurals.
_UNITS = rf"""
    mm millimeter millimetre 毫米, cm centimeter centimetre 厘米, dm decimeter decimetre 分米, m meter metre 米,
    km kilometer kilometre 千米 公里, nm nanometer nanometre, in inch inches, ft foot feet, yd yard, mi mile, acre,
    ha hectare, mg milligram, g gram 克, kg kilogram kilo 千克, lb £ pound, oz ounce, ton tonne,
    mL ml milliliter millilitre 毫升, L l liter litre 升, cc, gal gallon, qt quart, pint,
    ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, day 天, week, month, yr year 年, am AM, pm PM,
    {DOLLAR} dollar USD, ¢ cent, € euro EUR, ¥ yuan yen 元, ° deg degree 度, rad radian, \% percent,
    C celsius centigrade coulomb, F fahrenheit farad, K kelvin, N newton, kN, J joule, kJ, W watt, kW, MW, kWh, V volt,
    mV, kV, A amp ampere, mA, \Omega ohm, T tesla, Hz hertz, kHz, MHz, GHz, Pa pascal, kPa, MPa, atm, eV, keV, MeV, GeV,
    \mum micrometer micron, \mug, \mus, \muF, \muC, k\Omega, M\Omega, erg, lux, AU, pc parsec, mol mole, cal calorie,
    KB kB kilobyte, MB megabyte, GB gigabyte, TB terabyte, kcal, dB decibel, rpm, mph, kph kmph
"""
_UNIT_OF = {spelling: names.split()[0] for names in _UNITS.split(",") for spelling in names.split()}

# What follows is, as near as a list can be, the closed classes of English, and the words of direction and change. Each
# alters a number, hedges it, or gives it a sense. A noun or an adjective that is in none of them only labels it.
_MEANINGFUL = NUMBER_WORDS | frozenset(
    """
    and or nor but not no non never none neither either both if unless except when whenever where whereas while else
    for with without from than then thus versus as at by to of on off in out over under above below between beyond
    within around about near per is are was were be has does equal this that his its all any some each every other
    many much few several various numerous more most less least fewer greater larger smaller higher lower max maximum
    minimum maybe perhaps probably possibly roughly nearly almost approx sometimes always yes unknown guess
    true false wrong incorrect invalid impossible undefined infinite
    fail err lose misse violate contradict exceed differ diverge seem appear suffice
    plus minus negative root factorial squared cubed half halve halved twice double doubled triple tripled inverse
    reciprocal multiple power base mod modulo modulus remainder
    mille score lakh crore myriad grand gross mega giga milli micro ish
    increase decrease gain loss losse profit rise fall growth decline reduction surplus deficit debt short extra excess
    up down forward backward left right east west north south clockwise counterclockwise anticlockwise
    before after ago early earlier late later ahead behind faster slower older younger longer shorter
    """.split()  # noqa: SIM905
)
# Plurals with no s, the counters of Chinese, and things to count whose singular is in the list above
_OTHER_PLURALS = frozenset(
    """
    roots multiples powers bases remainders
    people men women mice geese teeth oxen fish sheep deer cattle dice vertices radii tetrahedra polyhedra
    个 人 名 种 次 只 本 条 张 件 辆 岁
    """.split()  # noqa: SIM905
)
_SINGULARS = {
    "people": "person",
    "children": "child",
    "men": "man",
    "women": "woman",
    "mice": "mouse",
    "teeth": "tooth",
}


def unit_of(word: str) -> str | None:
    """The standard symbol of a unit. A short symbol's case matters: mW is not MW, and k is no kelvin."""
    lower = word.lower()
    spellings = [word, *([lower, lower.removesuffix("s")] if len(word) > 2 else [])]
    spellings += [lower] if lower in ("cm", "km", "kg", "ml", "ft", "lb") else []
    return next((_UNIT_OF[spelling] for spelling in spellings if spelling in _UNIT_OF), None)


def singular(word: str) -> str:
    """A stem that a noun shares with its plural."""
    word = _SINGULARS.get(word.lower(), word.lower())
    return re.sub(r"(?:ies|ie|y|es|e|(?<!s)s)$", "", re.sub(r"ves?$", "f", word))


def is_meaningful(word: str) -> bool:
    word = word.lower()
    if {word, word.removesuffix("s"), re.sub("xes$", "x", word)} & _MEANINGFUL and word not in _OTHER_PLURALS:
        return True
    is_number = re.search(
        r"(?:illion|(?:teen|tie|illion|eleven|twelf)th|fold)s?$|[〇零一二三四五六七八九十百千万亿半负]", word
    )
    return bool(is_number or re.search(r"[^ae]wards?$|^(?:north|south)(?:ea|we)st|(?:ate|ab|ib|ct|ar|gh)ly$", word))


def is_plain_word(word: str) -> bool:
    """Whether it can be a noun or an adjective that says nothing of the number before it. `xyz` and `abc` cannot."""
    is_spoken = len(word) > 2 and re.search("(?i:[aeiou]|[^x]y[^z])|^[A-Z]+s$", word) and word not in "abcdefghijk uvw"
    return bool(is_spoken or word in _OTHER_PLURALS) and not is_meaningful(word)


def is_note_of_things(words: list[str]) -> bool:
    """Whether a reference's note only labels its number. It does, unless its head says more, as in `km north`."""
    lower = [word.lower() for word in words]
    cut = next((i for i, word in enumerate(lower) if word in ("of", "in", "on", "with", "than", "per")), len(words))
    if cut == 0 or {"or", "not", "plus", "minus"} & set(lower) or lower[0] in ("and", "at", "to", "times"):
        return False
    head = words[cut - 1]
    is_noun = head.endswith("s") or is_plain_word(head) or unit_of(head) or head == "TV"
    return bool(is_noun) and not re.search("hundred|thousand|illion", " ".join(lower))


def is_plural(word: str) -> bool:
    return is_plain_word(word) and (
        word.lower() in _OTHER_PLURALS or bool(re.search(r"(?i:..[^su]s|..men|children)$|^[A-Z]+s$", word))
    )

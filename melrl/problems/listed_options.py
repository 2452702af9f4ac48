"""A question that lists its options, and whose answer is one option's text. Its letter answers it too."""

import re
from itertools import pairwise
from string import ascii_uppercase

from melrl.rewards.answers.comparison import same_without_algebra

_FIRST = re.compile(r"(?<![A-Za-z\d])(\(?)A([).:：、．])")
_MARKUP = re.compile(r"\\(?:text|math)(?:bf|rm)? ?\{ ?(\(?[A-Z][).:]) ?\\? ?\}|\\q?quad|\\ |\$")
REACH = 2000  # characters from the question's end


def with_letter(question: str, answer: str) -> str:
    """`(B) 12` for `12`, which the grader pays for either. Any other answer stays as it is."""
    options = _options(question[-REACH:])
    named = [letter for letter, text in options.items() if same_without_algebra(answer, text)]
    lettered = f"({''.join(named)}) {answer}"
    is_clear = len(named) == 1 and not any(same_without_algebra(answer, letter) for letter in options)
    return lettered if is_clear and all(same_without_algebra(lettered, each) for each in (answer, *named)) else answer


def _options(question: str) -> dict[str, str]:
    """The last run of A, B and so on in one style. The last option ends with its line."""
    if "B" not in question:
        return {}
    question = _MARKUP.sub(lambda match: f" {match[1] or ''} ", question)
    for first in reversed(list(_FIRST.finditer(question))):
        options, rest = {}, question[first.end() :]
        for letter, following in pairwise(ascii_uppercase[:11]):
            text, *later = re.split(rf"(?<![A-Za-z]){re.escape(first[1] + following + first[2])}", rest, maxsplit=1)
            options[letter] = text.strip().partition("\n")[0].strip(" ,;；")
            if not later:
                break
            rest = later[0]
        if len(options) > 1:
            return options
    return {}

r"""LaTeX typed with single backslashes. JSON, YAML and Python read `\frac` as a form feed and `rac`, and so on."""

import re

_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\r": "r", "\t": "t", "\v": "v"}
_CONTROL = re.compile(r"[\a\x08\f\r\t\v]")

# Text never holds a bell or a backspace. The other characters have uses of their own, so the command must be known.
_COMMAND = re.compile(
    r"""
      [\a\x08] (?=[a-zA-Z])
    | \f (?= rac | (?:orall|box|colorbox|lat|rown|rak|loor|ill|ootnote|ootnotesize|ramebox) (?![a-zA-Z]) | [a-z]++\{ )
    | \r (?= ight\b | ight(?:left)?(?:arrow|harpoon|squig) | (?:angle|ceil|floor|brace|brack|[vV]ert|times)(?![a-zA-Z])
           | (?:ho|m) (?![a-zA-Z]) (?![ ][a-z]{2}) | (?:ef|ule|oot|aisebox|enewcommand)\{ )
    | \t (?= imes | riangle | heta | frac | binom | ext[a-z]{0,10}+[ ]?\{
           | (?:anh|au|ilde|herefore|extstyle|hinspace|hick(?:sim|approx)|woheadrightarrow) (?![a-zA-Z]) | ag\{
           | (?:an|o|op) (?![a-zA-Z]) (?![ ][a-z]{2}|[ ]?[=.]) )      # not the word "an", nor a variable in code
    | (?<=\S[ ]) \t (?=o[ ])                                          # between two values, even "x \to infinity"
    | \v (?= (?:ec|ee|ert|dots|dash|Dash|space|ar(?:phi|epsilon|theta|rho|pi|sigma|kappa|nothing)) (?![a-zA-Z]) )
    """,
    re.VERBOSE,
)
_NO_WORD = r"(?:abla|otin|eq|leq|geq|less|gtr|exists|parallel|subseteq|olimits|ewline|[ew]arrow)(?![a-zA-Z])"
_A_WORD_TOO = r"(?:e|u|i|ot|eg|mid|sim|cong)(?![a-zA-Z])"
_BREAK_OR_COMMAND = re.compile(rf"\n(?=({_NO_WORD}|{_A_WORD_TOO}))")
_PLAINLY_A_COMMAND = re.compile(
    rf"""
      \n (?={_NO_WORD}) (?!eq(?:[._(]|\d*[ ]?[=:]))    # but `eq1 = ...` opens a line of code
    | (?<=\S[ ]) \n (?=(?:e|mid)[ ][\w\\-])            # a relation between two values
    | \A \n (?=(?:u|eg)(?![a-zA-Z]))
    | (?<=[\w({{]) \n (?=u(?:[)}}]|\Z))
    """,
    re.VERBOSE,
)
_BEFORE_A_WORD = re.compile(r"(?<![\n\t])([\f\r\t])([a-z]++)")  # but not indented code
_FORMULA = re.compile(r"\$\$.*?\$\$|(\$(?![\d.,]++\s++[a-z]{3})[^$]{1,200}+\$)(?!\d)", re.DOTALL)


def restore_commands(text: str) -> str:
    """The text with a backslash and a letter in place of each control character that plainly began a command."""
    return _COMMAND.sub(lambda match: "\\" + _LETTERS[match[0]], text) if _CONTROL.search(text) else text


def restore_typed(text: str) -> str:
    r"""Restore the commands in a string of JSON or YAML, where even a line break may be the start of `\neq`."""
    if "\n" in text and _BREAK_OR_COMMAND.search(text):
        if "\\" not in text:  # in a formula of someone who doubles backslashes, a line break is meant
            text = _FORMULA.sub(lambda match: _BREAK_OR_COMMAND.sub(r"\\n", match[0]) if match[1] else match[0], text)
        text = _PLAINLY_A_COMMAND.sub(r"\\n", text)
    return restore_commands(text)


def doubtful_command(text: str) -> str | None:
    r"""A command such as `\nu` that may have been meant where `restore_typed` left a control character."""
    if match := _BEFORE_A_WORD.search(text):
        return rf"\{_LETTERS[match[1]]}{match[2]:.20}"
    for match in _BREAK_OR_COMMAND.finditer(text):
        before, after = text[max(match.start() - 2, 0) : match.start()], text[match.end(1) : match.end(1) + 1]
        # A real line often follows a sentence or `$$`, and `e)` is an option.
        if not (before.rstrip().endswith((".", "?", "$$", "]", ";")) or "\n" in before or after in (")", ".")):
            return rf"\n{match[1]}"
    return None

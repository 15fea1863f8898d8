"""Finds the control characters that a backslash in YAML's double quotes makes by accident."""

import re

QUOTING_HINT = "put the text in single quotes, or write each backslash twice"

# A meant \n or \t may come before any word, so only LaTeX's own commands are suspect. The
# one-letter ones are spared where they start an item or an abbreviation: "\ne) ", "\ni.e.".
_LATEX_N = (
    r"n(?:abla|atural|e?q|earrow|eg|ewcommand|ewline|ewpage|exists|[gl]eq(?:slant)?|gtr|less|mid"
    r"|cong|sim|parallel|su[bp]seteq|(?:[Ll]eft|[Rr]ight)arrow|oindent|olimits|onumber|orm|ot"
    r"|otin|otag|ormalsize|um|[eiu](?!\)|\.[a-z]\.|\. ))"
)
_LATEX_T = (
    r"t(?:ag|anh?|au|binom|ext(?:bf|it|rm|sf|tt|sc|up|normal|style|color|degree|backslash)?|frac"
    r"|herefore|heta|hinspace|ilde|imes|iny|o|op|riangle[a-z]*|t)"
)
_LATEX_N_OR_T = rf"(?:{_LATEX_N}|{_LATEX_T})(?![A-Za-z])"  # \neq and \times, but not \nNext
_RARELY_MEANT = r"[abefvNLP][A-Za-z]{0,20}|r[A-Za-z]{1,20}|[0_]"  # \boxed, \frac, \right, \_
_ESCAPE = re.compile(rf"(?P<suspect>\\(?:{_LATEX_N_OR_T}|{_RARELY_MEANT}))|\\.")
_MEANINGS = {
    "a": "a bell", "b": "a backspace", "e": "an escape", "f": "a form feed", "n": "a new line",
    "r": "a carriage return", "t": "a tab", "v": "a vertical tab", "N": "a line break",
    "L": "a line break", "P": "a paragraph break", "0": "a null", "_": "a no-break space",
}  # fmt: skip
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def check_escapes(quoted: str) -> None:
    """Raises ValueError if the source of a double-quoted text has an escape that looks unmeant."""
    for match in _ESCAPE.finditer(quoted):
        if suspect := match["suspect"]:
            raise ValueError(
                f"in double quotes, the {suspect[:2]} of {suspect} is a control character "
                f"({_MEANINGS[suspect[1]]}): {QUOTING_HINT}"
            )


def check_characters(text: str) -> None:
    """Raises ValueError if a text holds a control character other than a tab or a line's end."""
    if control := _CONTROL_CHARACTER.search(text):
        raise ValueError(f"the text holds the control character U+{ord(control[0]):04X}")

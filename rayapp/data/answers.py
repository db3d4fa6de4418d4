"""Extracts the final answer from a completion or from a record's field, as a formula to compare."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rayapp.data.read.field_paths import value_at
from rayapp.data.read.formats import Unreadable

_MAX_DIGITS = 1000
_MAX_NESTING = 8


def _nested(opening: str, closing: str, never: str = "") -> str:
    """A regular expression for balanced brackets."""
    pattern = "(?!)"
    for _ in range(_MAX_NESTING):
        pattern = f"[{opening}](?:[^{opening}{closing}{never}]++|{pattern})*+[{closing}]"
    return pattern


_BRACES, _BRACKETS = _nested("{", "}"), _nested(r"(\[", r")\]", r"\n")
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"([-+]?) ?({_DIGITS})(?:/({_DIGITS}))?")
_LETTER = r"[^\W\d_π]"
_FUNCTION = r"(?:sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])"
_UNIT = r"(?:[kcm]?m|[km]?g|m?[lL]|s|h|hrs?|min|sec|mph|lbs?|oz|ft|mi|st|nd|rd|th|[ap]m)\b"

_POWERS_OF_TEN = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = "|".join(_POWERS_OF_TEN)


def _digits_only(found: re.Match[str]) -> str:
    return re.sub(r"\D", "", found[0])


def _in_ascii(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def _vulgar_fraction(found: re.Match[str]) -> str:
    return r"\frac{{{}}}{{{}}}".format(*_in_ascii(found[1]).split("\N{FRACTION SLASH}"))


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    above = int(whole + fixed + period) - int(f"0{whole}{fixed}")
    return rf"\frac{{{above}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


_REWRITES: list[tuple[str, Any]] = [
    ("[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]|\N{EN DASH}(?=[\\d\\\\$])", "-"),
    (r"(?:\b[Nn]egative |(?<=\bis )minus |负|(?:(?<=\bis )|(?<== ))- )(?=\$?\d)", "-"),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\[, ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<![\d.,_^/])(?<!\d )(?<!frac )[1-9]\d{0,2}([ '\u2019_])\d{3}(?:\1\d{3})*+(?!\d)", _digits_only),
    (r"(?<=[\d)a-z])\*\*(?=[\d(])", "^"),
    (r"\*\*|\\\$|[€£¥₹°]|\^ ?(?:\\circ\b|\{\\circ\})", ""),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?:(?<=\d) )?([¼-¾⅐-⅞])", _vulgar_fraction),
    (r"(?<![\d.])(\d{0,50})\.(\d{0,50})\\(?:overline|bar)\{(\d{1,50})\}", _repeating_decimal),
    (
        rf"(?<=\d)(?: ({_SCALE})\b|\\?[ ,]?\\text\{{ ?({_SCALE})\b[^{{}}]*\}})",
        lambda found: rf"\times10^{{{_POWERS_OF_TEN[found[1] or found[2]]}}}",
    ),
    (r"\\boxed\{\s*\}", " "),
    (r"\\boxed +(-?\d+(?:\.\d+)?)", r"\\boxed{\1}"),
    ("⁻?[⁰¹²³⁴-⁹]+", lambda found: f"^{_in_ascii(found[0])}"),
    (" ?≠ ?", r" \\neq "),
]
_SPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
# Markdown's headings begin with the mark that GSM8K puts before its answers.
_HEADING = re.compile(r"(?!.*answer)\s*(?:\d+[.)] +[a-z]|[a-z]{3})", re.IGNORECASE)
_CONJUNCTION = re.compile(r",? (?:and|or) ")
_BOXED = re.compile(rf"\\(?:boxed|fbox) *({_BRACES})")
_BOXES = re.compile(rf"{_BOXED.pattern}(?:(?:[\s$,]|\\[()]|and|or)++{_BOXED.pattern})*+")
# A dollar sign before a digit closes nothing: "$5 and $6" are prices.
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|\$([^$\n]+)\$(?!\d)|\\\(((?:[^\\]|\\[^()])++)\\\)|\\\[((?:[^\\]|\\[^\[\]])++)\\\]"
)
# Up to three letters that touch a number or an operator are variables, as in 2xy and ab + 1.
_WORD = re.compile(
    rf"(?<=\d) ?{_UNIT}(?! ?[-+^]\s?\w)|(?P<formula>{_BRACES}|\\[a-zA-Z]+|{_FUNCTION}|(?<=\d)[eE](?=[-+]?\d)"
    rf"|(?:(?<=[\d+^])|(?<=\+ ))[a-z]{{1,3}}(?!{_LETTER})|[a-z]{{1,3}}(?=\^| ?\+))"
    rf"|{_LETTER}(?:'?{_LETTER})++|[^\W\d_πa-zA-Z]"
)
_OPERAND = rf"(?:{_DIGITS}|\\[a-zA-Z]+ *|\\[{{}}%]|[a-zA-Z]+|[π∞√%]|{_BRACES}|{_BRACKETS})"
# A hyphen between digits makes a range, as in "pages 3-5".
_OPERATOR = r"(?: *(?:[+*/^×÷·=≤≥±]|[<>]=?) *-?| +- +|(?<!\d)-|-(?!\d)|_|:(?=\d)|(?<=\d)[.,](?=\d)| +(?=\\))"
_FORMULA = re.compile(rf"(?:(?<![\w)])-)?{_OPERAND}(?:{_OPERATOR}?{_OPERAND})*+")
_MATHEMATICAL = re.compile(r"[\d\\π∞]|[a-z] ?[+^=] ?[a-z]")
_NOT_ONE_FORMULA = re.compile(r"[\n$#\"'?]|\\[(\[]|<<|^[^\\]*\d +\d|[.:] |^- ")
_TRAILING_UNIT = re.compile(r"(?<=[\d}])(?:\\?[ ,~])*+\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?$")


def final_answer(text: str) -> str | None:
    """Looks inside `<answer>` tags first, then after `</think>`, then in the whole text."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    reply = text.rpartition("</think>")[2]
    tagged = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    places = dict.fromkeys([tagged, reply, text])
    return next(filter(None, map(_answer_in, places)), None)


def _answer_in(text: str) -> str | None:
    """The later of the last `\\boxed{}` and the first formula after the last `####`, or else the last formula."""
    _, mark, after = text.rpartition("####")
    line, _, below = after.strip().partition("\n")
    marks_answer = mark and not _BOXED.search(after) and not (below and _HEADING.match(line))
    if marks_answer and (formulas := _formulas(line) or _formulas(after)):
        return _trim(formulas[0])
    if boxes := [found[0] for found in _BOXES.finditer(text)]:
        return _trim(", ".join(dict.fromkeys(box[1:-1] for box in _BOXED.findall(boxes[-1]))))
    formulas = _formulas(text)
    return _trim(formulas[-1]) if formulas else None


def plain_number(formula: str) -> Fraction | None:
    if len(formula) > _MAX_DIGITS or not (found := _NUMBER.fullmatch(formula)):
        return None
    above, below = (Fraction(Decimal(part.replace(",", ""))) for part in (found[2], found[3] or "1"))
    return (-above if found[1] == "-" else above) / below if below else None


def expected_answer(record: dict[str, Any], field: str, numeric: bool) -> str:
    if (value := value_at(record, field)) is None:
        raise Unreadable(f"a reward in train.grpo.rewards compares with {field!r}, which is not here")
    if not numeric:
        return str(value).strip()
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    # In a reply, "5!" is an exclamation.
    if (answer := text if re.fullmatch(r"\d+!", text) else final_answer(text)) is None:
        raise Unreadable(
            f"{field!r} holds no number or formula for the reward numeric_answer to compare with. "
            "For words, use exact_match"
        )
    return answer


def _formulas(text: str) -> list[str]:
    """The formulas in a text, in order. A text without words is one formula, even if it has commas."""
    whole = _CONJUNCTION.sub(", ", text.strip().rstrip(".!"))
    if re.search(r"[^\W_]|∞", whole) and not _NOT_ONE_FORMULA.search(_without_words(whole)):
        return [whole]
    formulas: list[str] = []
    letters: list[str] = []  # Such as the $x$ after an answer. They count only if there is nothing else.
    end = 0
    for found in _DELIMITED.finditer(text):
        inside = found[found.lastindex or 0].strip()
        if found[2] and inside[:1].isdigit() and re.search(r" [a-zA-Z]{3}", re.sub(_BRACES, "", inside)):
            continue  # A price, and the words after it.
        formulas += _undelimited(text[end : found.start()])
        (letters if len(inside) < 2 and not inside.isdigit() else formulas).append(inside)
        end = found.end()
    return formulas + _undelimited(text[end:]) or list(filter(None, letters))


def _undelimited(text: str) -> list[str]:
    return list(filter(_MATHEMATICAL.search, _FORMULA.findall(_without_words(text.replace("$", "")))))


def _without_words(text: str) -> str:
    return _WORD.sub(lambda found: found["formula"] or "\n", text)


def _trim(formula: str) -> str:
    """Removes a unit in `\\text`, and the arithmetic that leads up to a result."""
    formula = _TRAILING_UNIT.sub("", formula.strip().rstrip(".,")).strip()
    working, _, result = formula.rpartition("=")
    is_arithmetic = not re.search(r"[a-zA-Z<>!]", re.sub(r"\\[a-z]+", "", working))
    return result.strip() if is_arithmetic and result.strip() else formula

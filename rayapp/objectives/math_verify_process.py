"""The child process that compares formulas: reads pairs as lines of JSON, and writes whether each is equal."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import sympy
import sympy.physics.units  # `simplify` imports it, which takes the stock `parse_expr`.
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from math_verify.grader import should_treat_as_complex

# CPU time, so that a busy machine gives the same rewards.
_SECONDS = 3
_BYTES = 2 << 30
# With math-verify's 15, all numbers below 1e-15 are equal.
_DIGITS = 1000
# Its list of units has single letters, which would make 2c equal to 2d.
_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)
_AS_LATEX: list[tuple[str, Any]] = [
    (r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-z])(pi|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1 "),
    (r"(?<=\d)e([-+]?\d+)", r"\\times 10^{\1}"),
    (r"^([^,(\[{]*[^,(\[{\d.])?(\d{1,3}(?:,\d{3})+)(?![\d,])", lambda found: found[0].replace(",", "")),
    (r"\^(-?\d+)", r"^{\1}"),
    (r"\\[dt]?frac +(\d) *(\d)", r"\\frac{\1}{\2}"),
    ("π", r"\\pi "),
    ("∞", r"\\infty "),
    ("[×·]", r"\\times "),
    ("÷", "/"),
    ("≤|<=", r"\\le "),
    ("≥|>=", r"\\ge "),
    ("±", r"\\pm "),
]
_BASE = re.compile(r"[\dA-F]+_\{?(\d+)\}?")


def _parsed(formula: str) -> list[Any]:
    """Returns the formula as a SymPy expression, if it parses, and as text."""
    for pattern, replacement in _AS_LATEX:
        formula = re.sub(pattern, replacement, formula)
    latex = formula
    try:
        latex = normalize_latex(formula, _NORMALIZATION)
        real = not should_treat_as_complex(latex)
        return [latex2sympy(latex, is_real=real, normalization_config=None), latex]
    except Exception:  # The parser raises nothing narrower.
        return [latex.replace(" ", "")]


def _equal(*formulas: str) -> bool:
    """math-verify ignores a numeral's base, and the difference between numbers below its precision."""
    if len({int(found[1]) for found in map(_BASE.fullmatch, formulas) if found}) > 1:
        return False
    expected, answer = map(_parsed, formulas)
    if not verify(
        expected, answer, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None
    ):
        return False
    first, second = expected[0], answer[0]
    if "%" in "".join(formulas) or not all(getattr(one, "is_number", False) for one in (first, second)):
        return True
    with suppress(Exception):  # SymPy raises nothing narrower.
        difference = (first - second).doit()
        return not (difference.is_Rational and difference != 0)
    return True


def main() -> None:
    logging.disable()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    # SymPy reads a string, such as a number's digits, by evaluating it as Python. This reads numbers alone,
    # and exactly: math-verify would round decimals to six places.
    sympy.parsing.sympy_parser.parse_expr = lambda text, **_: sympy.Rational(text)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        equal = _equal(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(equal), flush=True)


if __name__ == "__main__":
    main()

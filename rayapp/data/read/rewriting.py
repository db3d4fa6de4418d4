"""The rules that change a document's text before it is tokenized: C4's for lines, and redaction."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Any

from rayapp.recipe.curation import C4
from rayapp.recipe.source import Source

RULES = 1
"""Part of a shard's name. It must change whenever the same text would be rewritten otherwise."""
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
UNSPACED_ALPHABETS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
"""Thai, Lao, Burmese and Khmer."""
SENTENCE_ENDS = ".!?。．！？।॥؟۔።։။។།"
# Thai and Lao end their sentences without a mark.
LINE_END = re.compile(f"[{SENTENCE_ENDS}\"'”’“»«」』\u0e00-\u0eff]")
"""Matches the last character of a line that ends as a sentence does."""

_WORD = re.compile(rf"[{IDEOGRAPHS}]|[{UNSPACED_ALPHABETS}]{{1,4}}|[^\s{IDEOGRAPHS}{UNSPACED_ALPHABETS}]+")
_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)]")
_NOTICE = re.compile(r"javascript|terms of use|(?:privacy|cookie) policy|use(?:s| of)? cookies")

# A field may hold JSON, in which the n of `\n` is no part of what follows it.
_START = r"(?:(?<![0-9A-Za-z_\\])|(?<=\\[nrt]))"
_LETTER = rf"[^\W_{IDEOGRAPHS}{UNSPACED_ALPHABETS}]"
_LOCAL_PART = re.compile(rf"(?:(?<!\\)|(?![nrt]))(?:{_LETTER}|_)(?:{_LETTER}|[_.%+'-])*\Z")
_DOMAIN = re.compile(
    rf"@(?:(?:{_LETTER}|-){{1,63}}\.){{1,10}}(?!(?:png|jpe?g|gif|svg|webp)\b)(?:(?!\d){_LETTER}){{2,24}}"
)
_MOST_LOCAL_CHARS = 64
_IPV4 = re.compile(
    rf"(?=\d){_START}(?<!\d\.)(?<![Vv]ersion )(?:\d{{1,3}}\.){{3}}\d{{1,3}}(?!\.?\d|[A-Za-z_])", re.ASCII
)
_IPV6 = re.compile(
    rf"(?<![0-9A-Fa-f:]:){_START}(?:[0-9A-Fa-f]{{0,4}}:){{2,7}}(?:(?:\d{{1,3}}\.){{3}}\d{{1,3}}|[0-9A-Fa-f]{{0,4}})(?!\w|:\w)",
    re.ASCII,
)
_MAY_HOLD_IPV6 = re.compile(r":(?::|(?:[0-9A-Fa-f]{1,4}:){6})")
_GAP = r"[ \u00a0\u202f\u2010-\u2013-]"
_PHONE = re.compile(
    rf"""(?=[+(\d]){_START}(?<!\d[.-])(?:
        \+[1-9]\d{{0,2}}(?:{_GAP}|\.)?(?:\(\d{{1,4}}\)(?:{_GAP}|\.)?)?\d{{1,12}}(?:(?:{_GAP}|\.)\d{{2,8}}){{0,5}}
        | (?:1(?:{_GAP}|\.)?)?\(\d{{3}}\){_GAP}?\d{{3}}(?:{_GAP}|\.)\d{{4}}
        | (?:1(?:{_GAP}|\.))?\d{{3}}(?:{_GAP}\d{{3}}{_GAP}|\.\d{{3}}\.)\d{{4}}
        | 0[1-9](?:\.\d\d){{4}}
        | (?!\d\d[ -]\d\d[ -](?:19|20)\d\d\b)\(?0[1-9]\d{{0,3}}\)?(?:{_GAP}\d{{2,8}}){{1,4}}
    )(?![.:-]?\d|(?!x\d|ext)[A-Za-z_])""",
    re.ASCII | re.VERBOSE,
)
_LAST_GROUP = re.compile(r"\D\d+\Z")
_SIGNED_DECIMAL = re.compile(r"\+\d+\.\d+")
_PHONE_DIGITS = range(10, 16)


@dataclass(frozen=True)
class Rewriting:
    lines: tuple[bool, int, int] | None = None
    """C4's `line_punctuation`, `line_words` and `longest_word`."""
    redact: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Source) -> "Rewriting":
        c4: C4 | None = source.filters.c4
        lines = (c4.line_punctuation, c4.line_words, c4.longest_word) if c4 else None
        return cls(lines, tuple(sorted(set(source.redact))))

    def __bool__(self) -> bool:
        return bool(self.lines or self.redact)

    @property
    def identity(self) -> list[object]:
        return [RULES, self.lines, self.redact]

    def text(self, text: str) -> str:
        return self.redacted(_good_lines(text, *self.lines) if self.lines else text)

    def redacted(self, value: Any) -> Any:
        """Redact a text, or every text in a record."""
        if not self.redact:
            return value
        if isinstance(value, dict):
            return {key: self.redacted(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.redacted, value))
        if isinstance(value, str):
            for kind in self.redact:
                value = _REDACTORS[kind](value)
        return value


def _good_lines(text: str, punctuation: bool, fewest_words: int, longest_word: int) -> str:
    kept = []
    for line in text.splitlines():
        line = _CITATION.sub("", line).strip()
        if not line or (punctuation and (not LINE_END.match(line[-1]) or line.endswith("..."))):
            continue
        words = line.split() if line.isascii() else _WORD.findall(line)
        too_long = len(line) > longest_word and max(map(len, words)) > longest_word
        if len(words) >= fewest_words and not too_long and not _NOTICE.search(line.lower()):
            kept.append(line)
    return "\n".join(kept)


def _without_emails(text: str) -> str:
    """Goes from each `@` backwards. A search forwards would take time with the square of a word's length."""
    parts, done = list[str](), 0
    for domain in _DOMAIN.finditer(text):
        if local := _LOCAL_PART.search(text, max(done, domain.start() - _MOST_LOCAL_CHARS), domain.start()):
            parts += text[done : local.start()], "<EMAIL>"
            done = domain.end()
    return "".join([*parts, text[done:]])


def _without_ips(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        # Short ones are more often code, such as `a[1::2]` or `add::face`.
        if ":" in match[0] and not re.match(r"[23fF][0-9A-Fa-f]{3}:.*\d", match[0]):
            return match[0]
        try:
            ipaddress.ip_address(match[0])
        except ValueError:
            return match[0]
        return "<IP>"

    return _IPV4.sub(replacement, _IPV6.sub(replacement, text) if _MAY_HOLD_IPV6.search(text) else text)


def _without_phones(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        number = match[0]
        # What follows a number, such as a postal code, may look like more of it.
        while sum(map(str.isdigit, number)) >= _PHONE_DIGITS.stop and _LAST_GROUP.search(number):
            number = _LAST_GROUP.sub("", number)
        is_phone = sum(map(str.isdigit, number)) in _PHONE_DIGITS and not _SIGNED_DECIMAL.fullmatch(number)
        return "<PHONE>" + match[0][len(number) :] if is_phone else match[0]

    return _PHONE.sub(replacement, text)


_REDACTORS = {"email": _without_emails, "ip": _without_ips, "phone": _without_phones}

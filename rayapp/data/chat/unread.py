"""Which of the fields that were not read hold text that a model could have learnt from."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from rayapp.data.chat.turns import WEIGHTS
from rayapp.data.read.field_paths import folded

_METADATA = re.compile(
    r"(.*[_ -])?(u?u?ids?|guid|idx|index|key|hash|source|origin|dataset|subset|split|category|categories|subcategory|"
    r"topic|subject|domain|task|type|kind|tags?|label|level|difficulty|lang|language|locale|licen[cs]e|url|date|time|"
    r"timestamp|at|version|model|generator|author|name|score|rating|ability|style|status|format|role|from|signature|"
    r"finish_reason|tool_choice)"
)
_FOR_REWARDS_OR_BOOKKEEPING = {"meta", "metadata", "extra_info", "reward_model"}
_LETTER = re.compile(r"[^\W\d_]")
# Under other names, a cell without letters is likely a score or a date.
_CONTENT = {
    "input",
    "inputs",
    "context",
    "question",
    "problem",
    "choices",
    "options",
    "solution",
    "numbers",
    "nums",
}
# Chinese, Japanese and Thai have no spaces.
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,5}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_WORDS_OF_PROSE = 6
_DEEPEST_NAME = 3
_MOST_SEARCHES = 64


def unread_text(
    unread: dict[str, Any], texts: Sequence[str], hidden: Collection[str], has_prompt: bool
) -> list[str]:
    """Their names, with dots for what is nested. What only repeats some of the example's `texts` is not lost.

    Identifiers and the like are told by their names, unless they hold prose. Without a prompt, any text may be it.
    """
    names, searches = [], 0
    for name, value in _leaves(unread, "", hidden, has_prompt):
        last = folded(name).rpartition(".")[2]
        if last in WEIGHTS and str(value).lower() not in ("1", "1.0", "true"):
            names.append(name)  # Only a turn's is obeyed.
            continue
        fewest_words = (_WORDS_OF_PROSE if has_prompt else 2) if _METADATA.fullmatch(last) else 1
        for text in _texts_in(value, numbers=last in _CONTENT):
            words = len(list(itertools.islice(_WORD.finditer(text), fewest_words)))
            if words < fewest_words or not (last in _CONTENT or _LETTER.search(text)):
                continue
            searches += 1
            if searches > _MOST_SEARCHES or not _repeats(text.strip(), texts, whole=last == "text"):
                names.append(name)
                break
    return names


def _repeats(text: str, texts: Sequence[str], whole: bool) -> bool:
    """Alpaca's `text` is the whole example over again."""
    if any(text in one for one in texts):
        return True
    lines = (line for one in texts for line in one.splitlines()[:_MOST_SEARCHES])
    return whole and 0 < len(texts) <= _MOST_SEARCHES and all(line.strip() in text for line in lines)


def _leaves(
    fields: dict[str, Any], prefix: str, hidden: Collection[str], has_prompt: bool
) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        name = f"{prefix}{key}"
        if (
            value is None
            or folded(name) in hidden
            or (has_prompt and folded(name) in _FOR_REWARDS_OR_BOOKKEEPING)
        ):
            continue
        if isinstance(value, dict) and name.count(".") < _DEEPEST_NAME - 1:
            yield from _leaves(value, f"{name}.", hidden, has_prompt)
        else:
            yield name, value


def _texts_in(value: Any, numbers: bool = False) -> Iterator[str]:
    if isinstance(value, str) or (numbers and type(value) in (int, float)):
        yield str(value)
    elif isinstance(value, list):
        for one in value:
            yield from _texts_in(one, numbers)
    elif isinstance(value, dict):
        for key, one in value.items():
            if not (isinstance(one, str) and _METADATA.fullmatch(folded(str(key)))):
                yield from _texts_in(one)

"""Find what is probably not trained as a record means it, such as fields of text that no shape reads."""

import functools
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from rayapp.data.chat.fields import QUESTION_KEYS, RecordFields
from rayapp.data.chat.turns import WEIGHTS, Conversation, RawText, Side
from rayapp.data.read.field_paths import folded

Fields = dict[str, Any]

_METADATA = re.compile(
    r"(.*[_ -])?(u?u?ids?|guid|idx|index|key|hash|source|origin|dataset|subset|split|category|categories|subcategory|"
    r"topic|subject|domain|task|type|kind|tags?|label|level|difficulty|lang|language|locale|licen[cs]e|url|date|time|"
    r"timestamp|at|version|model|generator|author|name|score|rating|ability|style|status|format|role|from|signature|"
    r"finish_reason|tool_choice)"
)
_is_metadata = functools.lru_cache(maxsize=1024)(_METADATA.fullmatch)
_FOR_REWARDS_OR_BOOKKEEPING = {"meta", "metadata", "extra_info", "reward_model"}
_LETTER = re.compile(r"[^\W\d_]")
# Under other names, a cell without letters is likely a score or a date.
_CONTENT = re.compile("inputs?|context|question|problem|choices|options|solution|numbers|nums")
# Chinese, Japanese and Thai have no spaces.
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,5}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_WORDS_OF_PROSE = 6
_DEEPEST_NAME = 3
_MOST_SEARCHES = 64
_SHAPE_FIELDS = {*QUESTION_KEYS, "input", "history", "output", "completion", "system", "reasoning"}
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "enable_thinking")


def unused_fields(record: RecordFields, sides: list[Side], has_prompt: bool) -> list[str]:
    """The names of the fields that were not read, and hold text that the sides lack."""
    unused = {record.name(key): one for key, one in record.items() if key not in record.read}
    if not (unused := unused | record.passed_over):
        return []
    named = [theirs or ours for ours, theirs in record.options.columns]
    hidden = set(map(folded, (*named, *_TEMPLATE_SETTINGS, *dict(record.options.answers))))
    return lost_text(unused, [text for side in sides for text in side.texts()], hidden, has_prompt)


def likely_mistakes(record: RecordFields, sides: list[Side]) -> Iterator[str]:
    """Yield keys for `describe_notes`."""
    for ours, _ in record.options.columns:
        if ours in record and ours in _SHAPE_FIELDS and ours not in record.read:
            texts = [text for side in sides for text in side.texts()]
            if lost_text({ours: record[ours]}, texts, (), has_prompt=True):
                yield f"overruled:{record.name(ours)[:60]}"
    if not record.lacks(*_TEMPLATE_SETTINGS) and isinstance(sides[0], Conversation):
        yield from (f"setting:{key}" for key in _TEMPLATE_SETTINGS if record.get(key) not in (None, "", {}))
    if record.options.records == "conversations" and _has_empty_reply(sides[0]):
        yield "empty"
    if len(sides) == 2 and all(map(_repeats_prompt, sides)):
        yield "repeated prompt"


def _has_empty_reply(side: Side) -> bool:
    if isinstance(side, RawText):
        return bool(side.prompt) and not (side.completion or "").strip()
    said = [one["content"].strip() or "tool_calls" in one or "reasoning" in one for one in side.turns]
    return not all(said) and any(side.is_trained(index) for index, some in enumerate(said) if not some)


def _repeats_prompt(side: Side) -> bool:
    prompt = side.prompt.strip() if isinstance(side, RawText) else ""
    return " " in prompt and side.texts()[1].lstrip().startswith(prompt)


def lost_text(fields: Fields, texts: list[str], hidden: Container[str], has_prompt: bool) -> list[str]:
    """The dotted names of the fields whose text does not just repeat some of the example's `texts`.

    Identifiers and the like are told by their names, unless they hold prose. Without a prompt, any text may be it.
    """
    names, searches = [], 0
    for name, value in _leaves(fields, "", hidden, has_prompt):
        last = folded(name).rpartition(".")[2]
        if last in WEIGHTS and str(value).lower() not in ("1", "1.0", "true"):
            names.append(name)  # Only a turn's weight is obeyed.
            continue
        fewest_words = (_WORDS_OF_PROSE if has_prompt else 2) if _is_metadata(last) else 1
        is_content = bool(_CONTENT.fullmatch(last))
        for text in _texts_in(value, numbers=is_content):
            words = len(list(itertools.islice(_WORD.finditer(text), fewest_words)))
            if words < fewest_words or not (is_content or _LETTER.search(text)):
                continue
            searches += 1
            if searches > _MOST_SEARCHES or not _repeats(text.strip(), texts, whole=last == "text"):
                names.append(name)
                break
    return names


def _repeats(text: str, texts: Sequence[str], whole: bool) -> bool:
    """Whether a text is part of the example or, like Alpaca's `text`, the `whole` of it again."""
    if any(text in one for one in texts):
        return True
    lines = (line for one in texts for line in one.splitlines()[:_MOST_SEARCHES])
    return whole and 0 < len(texts) <= _MOST_SEARCHES and all(line.strip() in text for line in lines)


def _leaves(fields: Fields, path: str, hidden: Container[str], has_prompt: bool) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        plain = folded(name := f"{path}{key}")
        if value is None or plain in hidden or (has_prompt and plain in _FOR_REWARDS_OR_BOOKKEEPING):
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
            if not (isinstance(one, str) and _is_metadata(folded(str(key)))):
                yield from _texts_in(one)

"""Messages and tools, however a record spells them, in the form that chat templates take."""

import json
import re
from typing import Any, NamedTuple

from rayapp.data.read.formats import Unreadable, text_of
from rayapp.recipe.section import suggestion

Turn = dict[str, Any]

# Each reply is found by rendering the turns before it, which takes time with the square of their number.
MAX_TURNS = 1000

_CALLS = ("function_call", "tool_call")
_SPELLINGS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "model", *_CALLS),
    "tool": ("tool_response", "function_response", "observation", "function", "ipython"),
}
_ROLES = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}
REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "thoughts")
"""The names of the fields, and the types of the parts, that hold reasoning."""
WEIGHTS = (
    "weight",
    "loss_weight",
    "train",
    "training",
    "trainable",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
)
"""The keys that say whether a turn is trained."""
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_KEYS_OF_TEMPLATES = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTIAL_WEIGHTS = ("train_detail", "reasoning_train_detail")
_MOST_ENCODINGS = 3
_PYTHON_NOTATION = re.compile(r"\s*[\[{][\s\[{]*(array\(|')")


class Conversation(NamedTuple):
    turns: list[Turn]
    given: int
    """How many of the turns are the prompt, whose replies are not trained."""
    tools: list[Any] | None

    def is_trained(self, index: int) -> bool:
        one = self.turns[index]
        return index >= self.given and bool(one.get("weight", one["role"] == "assistant"))

    def texts(self) -> list[str]:
        return [one[key] for one in self.turns for key in ("content", "reasoning_content") if key in one]


class RawText(NamedTuple):
    """Text that goes through no chat template."""

    prompt: str
    completion: str | None

    def texts(self) -> list[str]:
        return [self.prompt, self.completion or ""]


Side = Conversation | RawText
"""One sequence of an example. A preference pair has two."""


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def with_reasoning(one: Turn, reasoning: str) -> Turn:
    return one | dict.fromkeys(_KEYS_OF_TEMPLATES, reasoning)


def list_of(value: Any, field: str) -> list[Any]:
    """A list, or JSON text for one as in a table's cell. One object counts as a list of one."""
    value = decoded(value, field)
    if not isinstance(value, list | dict):
        raise Unreadable(f"{field!r} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def read_turns(value: Any, field: str, unused: dict[str, Any] | None = None) -> list[Turn]:
    """Keys that are not read go to `unused`. A turn has a `weight`, 0 or 1, if its message gives one."""
    rest, messages = {} if unused is None else unused, enumerate(objects_of(value, field))
    return [_turn(one, field, n, rest) for n, message in messages for one in _with_results_apart(message)]


def objects_of(value: Any, field: str) -> list[Any]:
    """A list of objects, also from an object of lists, which is how the hub stores them."""
    value = decoded(value, field)
    if not (isinstance(value, dict) and value and all(isinstance(one, list) for one in value.values())):
        return list_of(value, field)
    if len(set(map(len, value.values()))) > 1:
        raise Unreadable(f"the lists in {field!r} differ in length")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def read_reasoning(value: Any, field: str) -> str:
    """Read reasoning that is text, a list of steps, or parts."""
    if isinstance(value, list):
        return "\n".join(read_reasoning(one, field) for one in value)
    if isinstance(value, dict):
        _require_weight(dict(value), 1, field)
        keys = "text", "value", *REASONING, "content", "summary"
        if given := [value[key] for key in keys if isinstance(value.get(key), str | list)]:
            return read_reasoning(next(filter(None, given), ""), field)
    return text_of(value, field)


def read_tools(value: Any) -> list[Any] | None:
    tools = [decoded(tool, "tools") for tool in list_of(value, "tools")] if value else []
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unreadable(f"'tools' should be a list of objects, not {value!r:.60}")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def with_calls_linked(turns: list[Turn]) -> list[Turn]:
    """Give each tool call an id, and its result that id and name. Some templates need them."""
    if len(turns) > MAX_TURNS:
        raise Unreadable(f"this conversation has {len(turns):,} turns, and the limit is {MAX_TURNS:,}")
    linked, count = [], 0
    unanswered: dict[str, str] = {}
    for one in turns:
        if calls := one.get("tool_calls"):
            calls = [call | {"id": call["id"] or f"call{count + n:05d}"} for n, call in enumerate(calls)]
            one, count = one | {"tool_calls": calls}, count + len(calls)
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif one["role"] == "tool" and unanswered:
            call_id = one.get("tool_call_id") or next(iter(unanswered))
            if call_id in unanswered:
                one = {"tool_call_id": call_id, "name": unanswered.pop(call_id)} | one
        linked.append(one)
    return linked


def decoded(value: Any, field: str) -> Any:
    """Parse JSON text, which may have been encoded more than once. Other values stay as they are."""
    result = value
    try:
        for _ in range(_MOST_ENCODINGS):
            result = json.loads(result) if isinstance(result, str) else result
    except (ValueError, RecursionError):
        cause = f"{field!r} should be a list or an object, or JSON for one, not {value!r:.60}"
        hint = ". That is Python's notation, as `to_csv` writes it. Save the data as JSON Lines or Parquet"
        raise Unreadable(cause + hint if _PYTHON_NOTATION.match(value) else cause) from None
    return result


def _with_results_apart(message: Any) -> list[Any]:
    """Make turns of the tool results that Anthropic's format puts among the parts of a user's message."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not (isinstance(parts, list) and any(map(_is_result, parts))):
        return [message]
    results = [
        {"role": "tool", "content": one.get("content") or "", "tool_call_id": one.get("tool_use_id")}
        for one in filter(_is_result, parts)
    ]
    others = [one for one in parts if not _is_result(one)]
    return results + [message | {"content": others}] * bool(others)


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _turn(message: Any, messages: str, number: int, unused: dict[str, Any]) -> Turn:
    if type(message) is dict and len(message) == 2:  # Nearly all are this plain.
        role, content = message.get("role"), message.get("content")
        if role in ("user", "assistant", "system") and type(content) is str and content.isascii():
            return message
    field = f"{messages}[{number}]"
    if not isinstance(message, dict):
        raise Unreadable(f"{field!r} should be an object with 'role' and 'content', not {message!r:.60}")
    given = {key: value for key, value in message.items() if value is not None}
    role = _pop(given, "role", "from")
    if not isinstance(role, str) or (kind := role.lower().replace("-", "_")) not in _ROLES:
        nearest = suggestion(str(role)[:40], _ROLES).rstrip("?")
        raise Unreadable(f"{field!r} has the role {role!r:.40}, which is not known.{nearest}".rstrip("."))
    content = _pop(given, "content", "value", "parts")
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    made = turn(_ROLES[kind], "")
    if kind in _CALLS and content:
        content, calls = _text_and_calls(content)
    elif made["role"] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    reasoning, calls = _pop_reasoning(given, field) if given else [], list_of(calls, field) if calls else []
    if content is None and not (calls or reasoning):
        raise Unreadable(f"{field!r} has no 'content'")
    if given:
        made |= _pop_weight(given, field)
        for key in [key for key in ("name", "tool_call_id") if key in given]:
            made[key] = text_of(given.pop(key), f"{field}.{key}")
    if isinstance(content, list):
        weight = made.get("weight", made["role"] == "assistant")
        content, thoughts, more_calls = _read_parts(content, f"{field}.content", weight, given)
        reasoning, calls = reasoning + thoughts, calls + more_calls
    made["content"] = text_of("" if content is None else content, f"{field}.content")
    if calls:
        made["tool_calls"] = [_call(call, f"{field}.tool_calls") for call in calls]
    for key, value in given.items():
        unused.setdefault(f"{messages}.{key}", []).append(value)
    return with_reasoning(made, "\n".join(dict.fromkeys(reasoning))) if reasoning else made


def _text_and_calls(value: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets reasoning or other text precede the calls, which may stand between tags."""
    if not isinstance(value, str) or value.lstrip().startswith(("{", "[", '"')):
        return "", value
    thought, closing, rest = value.partition("</think>") if "</think>" in value else ("", "", value)
    text, *tagged = rest.split("<tool_call>")
    if not tagged:
        return thought + closing, rest
    return (thought + closing + text).rstrip(), [one.strip().removesuffix("</tool_call>") for one in tagged]


def _is_data(result: Any) -> bool:
    """Whether a tool's result is JSON data, and not text or parts that hold text."""
    if not isinstance(result, list):
        return not isinstance(result, str | None)
    kinds = (*_TEXT_PARTS, "image", "image_url")
    is_part = (isinstance(one, dict) and one.get("type", "text" * ("text" in one)) in kinds for one in result)
    return not (any(is_part) or all(isinstance(one, str) for one in result))


def _pop(given: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if key in given:
            return given.pop(key)
    return None


def _pop_reasoning(given: dict[str, Any], field: str) -> list[str]:
    keys = [key for key in REASONING if given.get(key) and not isinstance(given[key], bool)]
    return [text for key in keys if (text := read_reasoning(given.pop(key), f"{field}.{key}")).strip()]


def _pop_weight(given: dict[str, Any], field: str) -> dict[str, int]:
    """Take a turn's weight. A fraction is refused, since a token is either trained or not."""
    if partial := next(filter(given.get, _PARTIAL_WEIGHTS), None):
        raise Unreadable(f"{field!r} has {partial!r}, but a turn is trained whole or not at all")
    weights = [0] if TRUTH.get(str(given.get("masked")).lower()) else []
    # A 'loss' with a decimal point is more likely one that was measured.
    for key in (*WEIGHTS, "loss") if str(given.get("loss")) in ("True", "False", "0", "1") else WEIGHTS:
        if key in given:
            if (weight := TRUTH.get(str(value := given.pop(key)).strip().lower())) is None:
                reason = "a turn is trained in full or not at all"
                raise Unreadable(f"'{field}.{key}' should be 0 or 1, not {value!r:.60}: {reason}")
            weights.append(int(weight))
    return {"weight": min(weights)} if weights else {}


def _require_weight(part: dict[str, Any], weight: int, field: str) -> None:
    if _pop_weight(part, field).get("weight", weight) != weight:
        raise Unreadable(f"{field!r} has a part with a weight of its own, but only whole turns can have one")


def _read_parts(parts: list, field: str, weight: int, unused: dict[str, Any]) -> tuple[str, list[str], list]:
    """Split parts into text, reasoning and tool calls. Other keys of text parts go to `unused`."""
    texts, reasoning, calls = [], [], []
    for part in parts:
        keys = part if isinstance(part, dict) else {"text": part}
        given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
        _require_weight(given, weight, field)
        given.pop("masked", None)
        kind = given.get("type", "text" if "text" in given else None)
        if kind in REASONING or kind == "reasoning_text" or given.get("thought") is True:
            reasoning.append(read_reasoning(given, field))
        elif kind in _TEXT_PARTS:
            texts.append(text_of(_pop(given, "text", "value", "content"), field))
            for key in given.keys() - {"type", "cache_control"}:
                unused.setdefault(f"content.{key}", []).append(given[key])
        elif kind in (*_CALLS, "tool_use"):
            calls += list_of(given.get("value", given.get(kind, given)), field)
        else:
            raise Unreadable(f"{field!r} has a part that is not text: {part!r:.60}")
    return "".join(texts), list(filter(str.strip, reasoning)), calls


def _call(call: Any, field: str) -> dict[str, Any]:
    call = decoded(call, field)
    function = decoded(call.get("function") or call, field) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise Unreadable(f"{field!r} should hold objects with 'name' and 'arguments', not {call!r:.60}")
    given = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), "{}")
    if not isinstance(arguments := decoded(given, f"{field}.arguments"), dict):
        raise Unreadable(f"'{field}.arguments' should be an object, not {arguments!r:.60}")
    function = {"name": text_of(function.get("name"), f"{field}.name"), "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}

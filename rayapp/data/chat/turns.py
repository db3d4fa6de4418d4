"""Messages and tools, however a record spells them, in the form that chat templates take."""

import json
import re
from typing import Any

from rayapp.data.formats import Unreadable
from rayapp.recipe.section import suggestion

Turn = dict[str, Any]

# Each reply is found by rendering the turns before it, which takes time with the square of their number.
MAX_TURNS = 1000

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SURROGATE = re.compile("[\ud800-\udfff]")


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def text_of(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise Unreadable(f"{field!r} should hold text, not {value!r:.60}")
    if not value.isascii() and _SURROGATE.search(value):
        raise Unreadable(f"{field!r} holds a lone surrogate, or bytes that are not UTF-8")
    return value


def list_of(value: Any, field: str) -> list[Any]:
    """A table's cell holds a list as JSON text."""
    value = _decoded(value, field)
    if not isinstance(value, list | dict):
        raise Unreadable(f"{field!r} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def read_turns(value: Any, field: str) -> list[Turn]:
    return [_turn(message, field, number) for number, message in enumerate(list_of(value, field))]


def read_tools(value: Any) -> list[Any] | None:
    tools = list_of(value, "tools") if value else []
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unreadable(f"'tools' should be a list of objects, not {value!r:.60}")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def with_calls_linked(turns: list[Turn]) -> list[Turn]:
    """Some templates want an id on every call, and its id and name on its result. ShareGPT has neither."""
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


def _turn(message: Any, field: str, number: int) -> Turn:
    if type(message) is dict and len(message) == 2:  # Nearly all are this plain.
        role, content = message.get("role"), message.get("content")
        if role in ("user", "assistant", "system") and type(content) is str and content.isascii():
            return message
    field = f"{field}[{number}]"
    if not isinstance(message, dict):
        raise Unreadable(f"{field!r} should be an object with 'role' and 'content', not {message!r:.60}")
    given = {key: value for key, value in message.items() if value is not None}
    role = given.get("role", given.get("from"))
    if not isinstance(role, str) or role.lower() not in _ROLES:
        nearest = suggestion(str(role)[:40], _ROLES).rstrip("?")
        raise Unreadable(f"{field!r} has the role {role!r:.40}, which is not known.{nearest}".rstrip("."))
    content, calls = given.get("content", given.get("value")), given.get("tool_calls")
    if role.lower() == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise Unreadable(f"{field!r} has no 'content'")
    made = turn(_ROLES[role.lower()], _content("" if content is None else content, f"{field}.content"))
    made |= {key: text_of(given[key], f"{field}.{key}") for key in ("name", "tool_call_id") if key in given}
    if calls:
        made["tool_calls"] = [_call(call, f"{field}.tool_calls") for call in list_of(calls, field)]
    if key := next((key for key in _REASONING if given.get(key)), None):
        made |= dict.fromkeys(_REASONING[:2], text_of(given[key], f"{field}.{key}"))
    if "weight" in given and given["weight"] != 1:
        if given["weight"] != 0:
            raise Unreadable(f"'{field}.weight' should be 0 or 1, not {given['weight']!r:.60}")
        made["weight"] = 0
    return made


def _content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return text_of(content, field)
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text":
            raise Unreadable(f"{field!r} has a part that is not text: {part!r:.60}")
    return "".join(text_of(part.get("text"), field) for part in content)


def _call(call: Any, field: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise Unreadable(f"{field!r} should hold objects with 'name' and 'arguments', not {call!r:.60}")
    name, arguments = function.get("name"), _decoded(function.get("arguments") or {}, f"{field}.arguments")
    if not isinstance(arguments, dict):
        raise Unreadable(f"'{field}.arguments' should be an object, not {arguments!r:.60}")
    function = {"name": text_of(name, f"{field}.name"), "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _decoded(value: Any, field: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unreadable(
            f"{field!r} should be a list or an object, or JSON for one, not {value!r:.60}"
        ) from None

"""What a chat template leaves out of a conversation, found by rendering it again with markers in its place."""

import re
from collections.abc import Callable

from rayapp.data.chat.template import NONCE
from rayapp.data.chat.turns import Turn, with_reasoning
from rayapp.data.read.formats import Unreadable

Render = Callable[[list[Turn]], str]

_TAG = re.compile(
    r"(</?(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/?THINK\]|<\|channel>thought|<channel\|>)"
)
_MARKER = re.compile(rf"{NONCE}O(\d+)X")


def lost_reasoning(turns: list[Turn], render: Render) -> set[int]:
    """The turns whose reasoning, in a field or between tags, is not all rendered."""
    owners: list[int] = []

    def marker(index: int) -> str:
        owners.append(index)
        return f"{NONCE}O{len(owners) - 1}X"

    marked = list(turns)
    for index, one in enumerate(turns):
        if "reasoning_content" in one:
            marked[index] = with_reasoning(one, marker(index))
        if one["role"] == "assistant" and len(parts := _TAG.split(one["content"] or "")) > 1:
            for place in range(0, len(parts) - 1, 2):  # The opening tag may have been the prompt's.
                if parts[place].strip() and ("/" in parts[place + 1] or parts[place + 1] == "<channel|>"):
                    parts[place] = marker(index)
            marked[index] = marked[index] | {"content": "".join(parts)}
    return _missing(owners, marked, render)


def lost_content(turns: list[Turn], text: str, render: Render) -> set[int]:
    """The turns whose content, or one of whose tool calls, is not rendered. A template may rewrite them."""
    owners: list[int] = []
    marked, position = list(turns), 0
    for index, one in enumerate(turns):
        if (found := text.find((one["content"] or "").strip(), position)) >= 0:
            position = found
        else:
            marked[index] = one | {"content": f"{one['content']}{NONCE}O{len(owners)}X"}
            owners.append(index)
        if len(calls := one.get("tool_calls", ())) > 1:  # Some templates write only the first.
            last = calls[-1] | {"function": calls[-1]["function"] | {"name": f"{NONCE}O{len(owners)}X"}}
            marked[index] = marked[index] | {"tool_calls": [*calls[:-1], last]}
            owners.append(index)
    return _missing(owners, marked, render)


def _missing(owners: list[int], marked: list[Turn], render: Render) -> set[int]:
    if not owners:
        return set()
    try:
        found = set(map(int, _MARKER.findall(render(marked))))
    except Unreadable:  # It looks at the text, so it does not leave it out.
        return set()
    return {owner for number, owner in enumerate(owners) if number not in found}

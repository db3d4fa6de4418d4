"""Find out how a chat template ends replies and what it leaves out, by rendering markers in place of text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rayapp.data.chat.template import NONCE, Template, any_of
from rayapp.data.chat.turns import Turn, turn, with_calls_linked, with_reasoning
from rayapp.data.read.formats import Unreadable

SYSTEM, QUESTION, REPLY, FOLLOW_UP, LAST_REPLY, ARGUMENT, RESULT, TOOL = (f"{NONCE}P{n}X" for n in range(8))
CHAT = list(map(turn, ["user", "assistant"] * 2, [QUESTION, REPLY, FOLLOW_UP, LAST_REPLY]))
WITH_SYSTEM = [turn("system", SYSTEM), *CHAT]
_CALL = {"id": "", "type": "function", "function": {"name": "look", "arguments": {"at": ARGUMENT}}}
_CALLING_REPLY = turn("assistant", "") | {"tool_calls": [_CALL]}
CALLING = with_calls_linked([CHAT[0], _CALLING_REPLY, turn("tool", RESULT), CHAT[3]])
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look", "description": TOOL, "parameters": _PARAMETERS}}]
_LIKE_A_TOKEN = re.compile(r"\s*(<[^<>\s]+>)")
_TAG = re.compile(
    r"(</?(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/?THINK\]|<\|channel>thought|<channel\|>)"
)
_MARKER = re.compile(rf"{NONCE}O(\d+)X")

Render = Callable[[list[Turn]], str]


class CallStyle(NamedTuple):
    """The form in which a template accepts tool calls."""

    arguments_as_text: bool
    no_content: str | None

    def apply(self, turns: list[Turn]) -> list[Turn]:
        return [self._styled(one) if "tool_calls" in one else one for one in turns]

    def _styled(self, reply: Turn) -> Turn:
        calls = [_with_text_arguments(one) if self.arguments_as_text else one for one in reply["tool_calls"]]
        return reply | {"content": reply["content"] or self.no_content, "tool_calls": calls}


class TurnEnds(NamedTuple):
    replies: list[str]
    """What ends a last reply and an earlier one. Empty if the template writes no token there."""
    call: str | None
    """What ends a tool call, if that differs."""
    call_style: CallStyle | None
    """None if the template does not render tool calls."""
    lookalike: str | None
    """What follows a reply and is spelt like a control token, but is no token of this tokenizer."""

    @property
    def all(self) -> list[str]:
        return [*self.replies, *filter(None, [self.call])]


def find_turn_ends(template: Template, added: dict[str, bool], stated: str | None) -> TurnEnds:
    """`added` says of each added token whether it is special. `stated` counts if the template writes it."""
    chat, token = template.render(CHAT, None), any_of(added)
    tails = [_between(chat, LAST_REPLY), _between(chat, REPLY, FOLLOW_UP)]
    found = [stated] if stated and any(stated in tail for tail in tails) else []
    others = (token.search(tail) for tail in tails if not (found and found[0] in tail))
    replies = list(dict.fromkeys([*found, *(match[0] for match in others if match)]))
    first = _LIKE_A_TOKEN.match(tails[0])
    lookalike = first[1] if first and not token.match(first[1]) else None
    style = _call_style(template)
    special = any_of(spelling for spelling, is_special in added.items() if is_special)
    return TurnEnds(replies, style and _call_ending(template, style, replies, special), style, lookalike)


def _call_style(template: Template) -> CallStyle | None:
    for style in (CallStyle(as_text, content) for as_text in (False, True) for content in ("", None)):
        with suppress(Unreadable):
            text = template.render(style.apply(CALLING), TOOLS)
            # A template that expects text prints an object as Python would.
            if ARGUMENT in text and RESULT in text and f"{{'at': '{ARGUMENT}'}}" not in text:
                return style
    return None


def _call_ending(template: Template, style: CallStyle, known: list[str], special: re.Pattern) -> str | None:
    turns = style.apply(CALLING)
    try:
        tail = _between(template.render(turns[:2], TOOLS), ARGUMENT).rstrip()
    except Unreadable:
        return None
    if any(ending in tail for ending in known):
        return None
    *_, last, after = "", *special.split(tail)
    if last and not after:
        return last
    before_result = _between(template.render(turns, TOOLS), ARGUMENT, RESULT)
    following = special.search(before_result.removeprefix(tail))
    return following[0] if following else None


def _between(text: str, start: str, end: str = NONCE) -> str:
    return text.rpartition(start)[2].partition(end)[0] if start in text else ""


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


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

"""How a template closes a reply, learnt by rendering markers."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from rayapp.data.chat.template import NONCE, Template, any_of
from rayapp.data.chat.turns import Turn, turn, with_calls_linked
from rayapp.data.read.formats import Unreadable

SYSTEM, QUESTION, REPLY, FOLLOW_UP, LAST_REPLY, ARGUMENT, RESULT, TOOL = (f"{NONCE}P{n}X" for n in range(8))
CHAT = [
    turn("user", QUESTION),
    turn("assistant", REPLY),
    turn("user", FOLLOW_UP),
    turn("assistant", LAST_REPLY),
]
_CALL = {"id": "", "type": "function", "function": {"name": "look", "arguments": {"at": ARGUMENT}}}
CALLING = with_calls_linked(
    [CHAT[0], turn("assistant", "") | {"tool_calls": [_CALL]}, turn("tool", RESULT), CHAT[3]]
)
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look", "description": TOOL, "parameters": _PARAMETERS}}]
_LIKE_A_TOKEN = re.compile(r"\s*(<[^<>\s]+>)")


class CallStyle(NamedTuple):
    """Templates differ in the tool calls that they accept."""

    arguments_as_text: bool
    no_content: str | None

    def apply(self, turns: list[Turn]) -> list[Turn]:
        return [self._styled(one) if "tool_calls" in one else one for one in turns]

    def _styled(self, reply: Turn) -> Turn:
        calls = list(map(_with_text_arguments, reply["tool_calls"])) if self.arguments_as_text else None
        return reply | {
            "content": reply["content"] or self.no_content,
            "tool_calls": calls or reply["tool_calls"],
        }


class Endings(NamedTuple):
    replies: list[str]
    """Of a last reply and of an earlier one. None at all if the template writes no token there."""
    call: str | None
    """If a tool call ends otherwise."""
    call_style: CallStyle | None
    """None if the template does not render tool calls."""
    lookalike: str | None
    """What follows a reply and is spelt like a control token, but is no token of this tokenizer."""

    @property
    def all(self) -> list[str]:
        return [*self.replies, *filter(None, [self.call])]


def learn_endings(template: Template, added: dict[str, bool], stated: str | None) -> Endings:
    """`added` says of each added token whether it is special. `stated` counts if the template writes it."""
    chat, token = template.render(CHAT, None), any_of(added)
    tails = [_between(chat, LAST_REPLY), _between(chat, REPLY, FOLLOW_UP)]
    found = [match[0] for match in map(token.search, tails) if match]
    if stated and any(stated in tail for tail in tails):
        found = [
            stated,
            *(match[0] for tail in tails if stated not in tail and (match := token.search(tail))),
        ]
    replies = list(dict.fromkeys(found))
    first = _LIKE_A_TOKEN.match(tails[0])
    lookalike = first[1] if first and not token.match(first[1]) else None
    style = _call_style(template)
    special = any_of(spelling for spelling, is_special in added.items() if is_special)
    return Endings(replies, style and _call_ending(template, style, replies, special), style, lookalike)


def _call_style(template: Template) -> CallStyle | None:
    for style in (CallStyle(as_text, content) for as_text in (False, True) for content in ("", None)):
        with suppress(Unreadable):
            text = template.render(style.apply(CALLING), TOOLS)
            # A template that expects text prints an object as Python would.
            if ARGUMENT in text and RESULT in text and f"{{'at': '{ARGUMENT}'}}" not in text:
                return style
    return None


def _call_ending(
    template: Template, style: CallStyle, known: list[str], special: re.Pattern[str]
) -> str | None:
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

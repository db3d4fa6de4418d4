"""Find the characters of a rendered conversation that are the assistant's, for any chat template.

Positions come from rendering again with a marker, never from searching for a message's text.
"""

import functools
import itertools
import re
from contextlib import suppress
from enum import IntFlag
from typing import Any, NamedTuple

from rayapp.data.chat import template_probes as probes
from rayapp.data.chat.template import NONCE, Escaper, Template, any_of
from rayapp.data.chat.turns import Conversation, Turn, turn
from rayapp.data.read.formats import Unreadable

_MARKER = f"{NONCE}MX"
_SLOT = re.compile(rf"{NONCE}C(\d+)X")
_HEADER_KEYS = "role", "name", "tool_call_id"
_BORROW = "Name one that does in data.chat_template, such as chatml"

Spans = list[tuple[int, int]]


class LeftOut(IntFlag):
    """What an example lacks, mostly because the template left it out. Shards hold these numbers, and runs the names."""

    REASONING = 1
    TOOLS = 2
    SYSTEM = 4
    COLUMN = 8
    PASSAGE = 16
    LAST_REASONING = 32
    MESSAGE = 64
    GENERATION_PROMPT = 128


class MarkedText(NamedTuple):
    text: str
    """The record's special tokens are still escaped, so every special token in it is the template's."""
    spans: Spans
    left_out: int = 0
    opening: tuple[int, ...] = ()
    """Ids that precede the text, which is encoded as if nothing did."""


class _Outline(NamedTuple):
    """A rendering with a slot for each turn's content. It serves all conversations with the same roles."""

    literals: list[str]
    slots: list[int]
    edges: list[tuple[int, int]]
    """For each start and end of a reply, the number of slots and of literal characters before it."""
    appended: str


class ReplyFinder:
    def __init__(
        self, template: Template, added: dict[str, bool], escaper: Escaper, stated: str | None, eos: str
    ) -> None:
        """Raises Unreadable if the replies of a plain chat cannot be told from the rest."""
        self._template, self._escaper, self._eos = template, escaper, eos
        self._token, self._longest_token = any_of(added), max(map(len, added), default=0)
        self.turn_ends = probes.find_turn_ends(template, added, stated)
        self._outline = functools.lru_cache(maxsize=256)(self._make_outline)
        if not self._separates(probes.CHAT, None, probes.REPLY):
            raise Unreadable("it does not write each reply apart from the user's turns")
        text, spans = self._find(template.render(probes.CHAT, None), probes.CHAT, None)
        self.follow_a_space = text[: spans[-1][0]].endswith(" ")
        """Whether a reply's header ends with a space."""
        self._prompts_alike = self._prompted_as_rendered(text, probes.CHAT, None)
        self._call_error = self._check_calls()
        self._ignores_system = self._ignores(probes.SYSTEM, probes.WITH_SYSTEM, None)
        self._ignores_tools = self._ignores(probes.TOOL, probes.CHAT, probes.TOOLS)

    def mark(self, conversation: Conversation) -> MarkedText:
        """Render a conversation and find its trained spans. One without a reply gets the generation prompt."""
        turns = list(map(self._escaper.escape_turn, conversation.turns))
        tools = self._escaper.escape(conversation.tools)
        plain = tools is None and all(len(one) == 2 and one["role"] != "tool" for one in turns)
        if not plain and any("tool_calls" in one or one["role"] == "tool" for one in turns):
            if self._call_error or not self.turn_ends.call_style:
                raise Unreadable(self._call_error)
            turns = self.turn_ends.call_style.apply(turns)
        asks = conversation.given == len(turns)
        text = self._template.render(turns, tools, prompt=asks)
        left_out = self._left_out(text, turns, tools, asks)
        if asks:
            return MarkedText(text, [], left_out)
        usual = self._prompts_alike and "reasoning_content" not in turns[-1]
        if not (usual or self._prompted_as_rendered(text, turns, tools)):
            left_out |= LeftOut.GENERATION_PROMPT
        whole, spans = (plain and self._from_outline(text, turns)) or self._find(text, turns, tools)
        trained = list(itertools.compress(spans, map(conversation.is_trained, _replies(turns))))
        for index, one in enumerate(conversation.turns):
            if "weight" in one and one["role"] != "assistant" and conversation.is_trained(index):
                trained = _without_overlaps([*trained, self._other_turn(text, turns, tools, index)])
        return MarkedText(whole, trained, left_out)

    def _ignores(self, marker: str, turns: list[Turn], tools: Any) -> bool:
        with suppress(Unreadable):
            return marker not in self._template.render(turns, tools)
        return False

    def _left_out(self, text: str, turns: list[Turn], tools: Any, asks: bool) -> int:
        render = functools.partial(self._template.render, tools=tools, prompt=asks)
        left_out = LeftOut.TOOLS if tools and self._ignores_tools else 0
        if self._ignores_system and turns[0]["role"] == "system":
            left_out |= LeftOut.SYSTEM
        for index in probes.lost_reasoning(turns, render):
            left_out |= LeftOut.LAST_REASONING if index == len(turns) - 1 else LeftOut.REASONING
        for index in probes.lost_content(turns, text, render):
            left_out |= LeftOut.SYSTEM if turns[index]["role"] == "system" else LeftOut.MESSAGE
        return left_out

    def _prompted_as_rendered(self, text: str, turns: list[Turn], tools: Any) -> bool:
        """Whether the last reply follows the text that it would follow at inference."""
        with suppress(Unreadable):
            if turns[-1]["role"] == "assistant":
                prompt = self._template.render(turns[:-1], tools, prompt=True)
                return text.startswith(prompt.removesuffix(" "))
        return True

    def _other_turn(self, text: str, turns: list[Turn], tools: Any, index: int) -> tuple[int, int]:
        """The span of a trained turn that is no reply. It includes the end of turn, if that is also a reply's."""
        if not (where := self._locate(text, turns, tools, index)):
            raise Unreadable(f"the chat template leaves out turn {index + 1}, which is to be trained")
        ends = (one for one in self.turn_ends.all if text.startswith(one, max(where)))
        return where[0], max(where) + max(map(len, ends), default=0)

    def _find(self, text: str, turns: list[Turn], tools: Any) -> tuple[str, Spans]:
        """The span of each reply, and the text with a last end of turn added if the template writes none."""
        spans: Spans = []
        appended = ""
        for index in _replies(turns):
            start = max(self._start(text, turns, tools, index), spans[-1][1] if spans else 0)
            later = (self._locate(text, turns, tools, other) for other in range(index + 1, len(turns)))
            limit = next((where[0] for where in later if where and where[0] >= start), len(text))
            ends = [at + len(one) for one in self.turn_ends.all if (at := text.rfind(one, start, limit)) >= 0]
            if not ends and index == len(turns) - 1:
                call = self.turn_ends.call if "tool_calls" in turns[index] else None
                appended = call or next(iter(self.turn_ends.replies), self._eos)
                ends = [len(text) + len(appended)]
            elif not ends:
                ends = [max(start, min(limit, (self._locate(text, turns, tools, index) or (0, start))[1]))]
            spans.append((start, max(ends)))
        return text + appended, spans

    def _start(self, text: str, turns: list[Turn], tools: Any, index: int) -> int:
        with suppress(Unreadable):
            prompt = self._template.render(turns[:index], tools, prompt=True)
            if text.startswith(prompt) and prompt != self._template.render(turns[:index], tools):
                return len(prompt)
        if where := self._locate(text, turns, tools, index):
            return where[0]
        raise Unreadable(f"the chat template leaves out turn {index + 1}, which is a reply")

    def _locate(self, text: str, turns: list[Turn], tools: Any, index: int) -> tuple[int, int] | None:
        """Where a turn's content begins and ends. None if the template leaves it out."""
        original = turns[index]
        forms: list[Turn] = [{key: original[key] for key in _HEADER_KEYS if key in original}]
        if calls := original.get("tool_calls"):  # For templates that refuse a result without its call.
            named = [call | {"function": call["function"] | {"name": _MARKER}} for call in calls]
            forms.append(original | {"tool_calls": named})
        for form in forms:
            with suppress(Unreadable):
                marked = [*turns[:index], form | {"content": _MARKER}, *turns[index + 1 :]]
                before, found, after = self._template.render(marked, tools).partition(_MARKER)
                if found:
                    start = self._outside_tokens(text, _shared_length(text, before))
                    return start, len(text) - _shared_length(text[::-1], after[::-1])
        return None

    def _outside_tokens(self, text: str, position: int) -> int:
        reach = self._longest_token
        nearby = self._token.finditer(text, max(0, position - reach), position + reach)
        return next((one.start() for one in nearby if one.start() < position < one.end()), position)

    def _from_outline(self, text: str, turns: list[Turn]) -> tuple[str, Spans] | None:
        """The fast way to find replies. None unless the template only placed the contents, trimmed or not."""
        if (outline := self._outline(tuple(one["role"] for one in turns))) is None:
            return None
        contents = [turns[index]["content"] for index in outline.slots]
        for placed in (contents, map(str.strip, contents)):
            parts = [""] * (2 * len(contents) + 1)
            parts[::2], parts[1::2] = outline.literals, list(placed)
            if "".join(parts) == text:
                filled = [0, *itertools.accumulate(map(len, parts[1::2]))]
                edges = [filled[slots] + literal for slots, literal in outline.edges]
                return text + outline.appended, list(zip(edges[::2], edges[1::2], strict=True))
        return None

    def _make_outline(self, roles: tuple[str, ...]) -> _Outline | None:
        turns = [turn(role, f"{NONCE}C{index}X") for index, role in enumerate(roles)]
        try:
            text = self._template.render(turns, None)
            whole, spans = self._find(text, turns, None)
        except Unreadable:
            return None
        befores = (_SLOT.subn("", whole[:edge]) for span in spans for edge in span)
        edges, parts = [(slots, len(literal)) for literal, slots in befores], _SLOT.split(text)
        return _Outline(parts[::2], list(map(int, parts[1::2])), edges, whole[len(text) :])

    def _check_calls(self) -> str:
        """Why conversations with tool calls cannot be trained with this template, or "" if they can."""
        if not (style := self.turn_ends.call_style):
            return f"the chat template does not render tool calls. {_BORROW}"
        with suppress(Unreadable):
            if self._separates(style.apply(probes.CALLING), probes.TOOLS, probes.ARGUMENT):
                return ""
        return f"the chat template does not write tool results apart from replies. {_BORROW}"

    def _separates(self, turns: list[Turn], tools: Any, first: str) -> bool:
        """Whether each of a probe's two replies is found with its own marker and no other."""
        text, spans = self._find(self._template.render(turns, tools), turns, tools)
        found = [re.findall(rf"{NONCE}P\dX", text[start:end]) for start, end in spans]
        return found == [[first], [probes.LAST_REPLY]]


def _without_overlaps(spans: Spans) -> Spans:
    apart: Spans = []
    for start, end in sorted(spans):
        reached = apart[-1][1] if apart else 0
        apart.append((max(start, reached), max(end, reached)))
    return apart


def _replies(turns: list[Turn]) -> list[int]:
    return [index for index, one in enumerate(turns) if one["role"] == "assistant"]


def _shared_length(one: str, other: str) -> int:
    """The length of the common prefix. Bisection lets C compare the characters."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low

"""Which characters of a rendered conversation are the assistant's, for any template.

Positions come from rendering again with a marker, never from searching for a message's text.
"""

import functools
import itertools
import re
from contextlib import suppress
from enum import IntFlag
from typing import Any, NamedTuple

from rayapp.data.chat import endings as probes
from rayapp.data.chat.omissions import lost_content, lost_reasoning
from rayapp.data.chat.shapes import Dialogue, is_trained
from rayapp.data.chat.template import NONCE, Shield, Template, any_of
from rayapp.data.chat.turns import Turn, turn
from rayapp.data.read.formats import Unreadable

_MARKER = f"{NONCE}MX"
_SLOT = re.compile(rf"{NONCE}C(\d+)X")
_BORROW = "Name one that does in data.chat_template, such as chatml"

Spans = list[tuple[int, int]]


class Remark(IntFlag):
    """What an example lacks, mostly because the template left it out. Shards hold these numbers."""

    REASONING = 1
    TOOLS = 2
    SYSTEM = 4
    COLUMN = 8
    PASSAGE = 16
    LAST_REASONING = 32
    MESSAGE = 64
    GENERATION_PROMPT = 128


class Marked(NamedTuple):
    text: str
    """Still shielded, so every special token in it is the template's."""
    spans: Spans
    remarks: int = 0
    opening: tuple[int, ...] = ()
    """Ids that precede the text, which is encoded as if nothing did."""


class _Outline(NamedTuple):
    """A rendering with a slot for each turn's content. It serves all conversations with the same roles."""

    literals: list[str]
    slots: list[int]
    edges: list[tuple[int, int]]
    """Of the replies: the slots and the literal characters that precede each start and end."""
    appended: str


class Replies:
    def __init__(
        self, template: Template, added: dict[str, bool], shield: Shield, stated: str | None, eos: str
    ) -> None:
        """Raises Unreadable if the replies of a plain chat cannot be told from the rest."""
        self._template, self._shield, self._eos = template, shield, eos
        self._token, self._longest_token = any_of(added), max(map(len, added), default=0)
        self.endings = probes.learn_endings(template, added, stated)
        self._outline = functools.lru_cache(maxsize=256)(self._make_outline)
        if not self._separates(probes.CHAT, None, [probes.REPLY, probes.LAST_REPLY]):
            raise Unreadable("it does not write each reply apart from the user's turns")
        text, spans = self._find(template.render(probes.CHAT, None), probes.CHAT, None, [1, 3])
        self.follow_a_space = text[: spans[-1][0]].endswith(" ")
        """Whether a reply's header ends with one."""
        self._prompts_alike = self._prompted_as_rendered(text, probes.CHAT, None)
        self._call_fault = self._check_calls()
        self._ignored = Remark(0)
        for remark, marker, turns, tools in (
            (Remark.SYSTEM, probes.SYSTEM, [turn("system", probes.SYSTEM), *probes.CHAT], None),
            (Remark.TOOLS, probes.TOOL, probes.CHAT, probes.TOOLS),
        ):
            with suppress(Unreadable):
                self._ignored |= Remark(0) if marker in template.render(turns, tools) else remark

    def mark(self, dialogue: Dialogue) -> Marked:
        """A dialogue that ends before its reply is rendered with the generation prompt."""
        turns, tools = list(map(self._shield.hide_turn, dialogue.turns)), self._shield.hide(dialogue.tools)
        plain = tools is None and all(len(one) == 2 and one["role"] != "tool" for one in turns)
        if not plain and any("tool_calls" in one or one["role"] == "tool" for one in turns):
            if self._call_fault or not self.endings.call_style:
                raise Unreadable(self._call_fault)
            turns = self.endings.call_style.apply(turns)
        remarks = self._ignored and self._ignored & (
            Remark.SYSTEM * (turns[0]["role"] == "system") | Remark.TOOLS * bool(tools)
        )
        asks = dialogue.given == len(turns)
        text = self._template.render(turns, tools, prompt=asks)
        remarks |= self._omissions(text, turns, tools, asks)
        if asks:
            return Marked(text, [], remarks)
        usual = self._prompts_alike and "reasoning_content" not in turns[-1]
        if not (usual or self._prompted_as_rendered(text, turns, tools)):
            remarks |= Remark.GENERATION_PROMPT
        replies = [index for index, one in enumerate(turns) if one["role"] == "assistant"]
        whole, spans = (plain and self._from_outline(text, turns)) or self._find(text, turns, tools, replies)
        trained = [span for index, span in zip(replies, spans, strict=True) if is_trained(dialogue, index)]
        for index, one in enumerate(dialogue.turns):
            if "weight" in one and one["role"] != "assistant" and is_trained(dialogue, index):
                trained = _without_overlaps([*trained, self._other_turn(text, turns, tools, index)])
        return Marked(whole, trained, remarks)

    def _omissions(self, text: str, turns: list[Turn], tools: Any, asks: bool) -> int:
        def render(changed: list[Turn]) -> str:
            return self._template.render(changed, tools, prompt=asks)

        remarks = 0
        for index in lost_reasoning(turns, render):
            remarks |= Remark.LAST_REASONING if index == len(turns) - 1 else Remark.REASONING
        for index in lost_content(turns, text, render):
            remarks |= Remark.SYSTEM if turns[index]["role"] == "system" else Remark.MESSAGE
        return remarks

    def _prompted_as_rendered(self, text: str, turns: list[Turn], tools: Any) -> bool:
        """Whether the last reply follows the text that it would follow at inference."""
        with suppress(Unreadable):
            if turns[-1]["role"] == "assistant":
                return text.startswith(
                    self._template.render(turns[:-1], tools, prompt=True).removesuffix(" ")
                )
        return True

    def _other_turn(self, text: str, turns: list[Turn], tools: Any, index: int) -> tuple[int, int]:
        """The content of a turn that is no reply, and its end of turn if that is a reply's too."""
        if not (where := self._locate(text, turns, tools, index)):
            raise Unreadable(f"the chat template leaves out turn {index + 1}, which is to be trained")
        start, end = where[0], max(where)
        return start, end + max(
            (len(one) for one in self.endings.all if text.startswith(one, end)), default=0
        )

    def _find(self, text: str, turns: list[Turn], tools: Any, replies: list[int]) -> tuple[str, Spans]:
        spans: Spans = []
        appended = ""
        for index in replies:
            start = max(self._start(text, turns, tools, index), spans[-1][1] if spans else 0)
            later = (self._locate(text, turns, tools, other) for other in range(index + 1, len(turns)))
            limit = next((where[0] for where in later if where and where[0] >= start), len(text))
            ends = [at + len(one) for one in self.endings.all if (at := text.rfind(one, start, limit)) >= 0]
            if not ends and index == len(turns) - 1:
                call = self.endings.call if "tool_calls" in turns[index] else None
                appended = call or next(iter(self.endings.replies), self._eos)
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
        forms: list[Turn] = [
            {key: original[key] for key in ("role", "name", "tool_call_id") if key in original}
        ]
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
        nearby = self._token.finditer(
            text, max(0, position - self._longest_token), position + self._longest_token
        )
        return next((one.start() for one in nearby if one.start() < position < one.end()), position)

    def _from_outline(self, text: str, turns: list[Turn]) -> tuple[str, Spans] | None:
        """None unless the template did nothing with the contents but to place them, trimmed or not."""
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
            whole, spans = self._find(
                text, turns, None, [n for n, role in enumerate(roles) if role == "assistant"]
            )
        except Unreadable:
            return None
        befores = (_SLOT.subn("", whole[:edge]) for span in spans for edge in span)
        edges, parts = [(slots, len(literal)) for literal, slots in befores], _SLOT.split(text)
        return _Outline(parts[::2], list(map(int, parts[1::2])), edges, whole[len(text) :])

    def _check_calls(self) -> str:
        if not (style := self.endings.call_style):
            return f"the chat template does not render tool calls. {_BORROW}"
        with suppress(Unreadable):
            if self._separates(
                style.apply(probes.CALLING), probes.TOOLS, [probes.ARGUMENT, probes.LAST_REPLY]
            ):
                return ""
        return f"the chat template does not write tool results apart from replies. {_BORROW}"

    def _separates(self, turns: list[Turn], tools: Any, inside: list[str]) -> bool:
        text, spans = self._find(self._template.render(turns, tools), turns, tools, [1, 3])
        return [re.findall(rf"{NONCE}P\dX", text[start:end]) for start, end in spans] == [
            [one] for one in inside
        ]


def _without_overlaps(spans: Spans) -> Spans:
    apart: Spans = []
    for start, end in sorted(spans):
        reached = apart[-1][1] if apart else 0
        apart.append((max(start, reached), max(end, reached)))
    return apart


def _shared_length(one: str, other: str) -> int:
    """By bisection, so that the characters are compared in C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low

"""Reads the calls of tools in a reply, and writes their results, as the chat template does."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rayapp.data.chat.reply_spans import MarkedText
from rayapp.data.chat.template import any_of
from rayapp.data.chat.template_probes import TOOLS
from rayapp.data.chat.turns import Conversation, Turn, turn, with_calls_linked
from rayapp.data.read.formats import Unreadable
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.errors import UserError

_MARKER = "lastcallargument"
_TAG_BEFORE_JSON = re.compile(r"(<[^<>/]+>|\[[A-Z_]+\])[\s\[]*$")
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, and its template does not.
_QUESTION = turn("user", "Look.")


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": "", "type": "function", "function": {"name": name, "arguments": arguments}}


_PROBE = turn("assistant", "") | {"tool_calls": [_call("look", {"at": _MARKER})]}


class CallFormat:
    """For templates that write a call as a JSON object with its name and arguments, after a tag or as the whole reply."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder = encoder
        try:
            marked = encoder.mark(Conversation(with_calls_linked([_QUESTION, _PROBE]), 1, TOOLS))
            assert encoder.replies
            self._turn_end = any_of(encoder.replies.turn_ends.all)
            written = marked.text[slice(*marked.spans[-1])]
            tag = _TAG_BEFORE_JSON.search(written.partition("{")[0])
            self._tag = tag[1] if tag else ""
            if (self.parse(written) or {}).get("tool_calls") != _PROBE["tool_calls"]:
                raise Unreadable(
                    "the chat template does not write a call as JSON with its name and arguments. "
                    "Name one that does in data.chat_template, such as chatml"
                )
            self.result_ids(_PROBE, ["Seen."])
        except Unreadable as error:
            raise UserError(f"train.grpo.tools: {error}.") from None

    def parse(self, reply: str) -> Turn | None:
        """The reply as a turn with `tool_calls`, or None if it holds no well-formed call."""
        content, *pieces = reply.split(self._tag) if self._tag else ["", reply.removeprefix(_PYTHON_TAG)]
        calls = [call for piece in pieces for call in _calls_at_start(piece, tagged=bool(self._tag))]
        return turn("assistant", content.strip()) | {"tool_calls": calls} if calls else None

    def result_ids(self, reply: Turn, results: Sequence[str]) -> np.ndarray:
        """The tokens between the end of a reply with calls and the start of the next.

        The reply keeps the tokens that were sampled, so a stand-in for it is rendered, and cut off again.
        """
        calls = [_call("look", {"at": ""})] * (len(results) - 1) + _PROBE["tool_calls"]
        linked = with_calls_linked(
            [_QUESTION, _PROBE | {"tool_calls": calls}, *(turn("tool", one) for one in results)]
        )
        for result, call in zip(linked[2:], reply["tool_calls"], strict=True):
            result["name"] = call["function"]["name"]
        text = self._encoder.mark(Conversation(linked, len(linked), TOOLS)).text.partition(_MARKER)[2]
        if not (end := self._turn_end.search(text)):
            raise Unreadable("the chat template writes no token that ends this reply with calls")
        whole, ending = self._encoder.encode([MarkedText(text[end.start() :], []), MarkedText(end[0], [])])
        return whole[len(ending) :]


def _calls_at_start(text: str, tagged: bool) -> list[dict[str, Any]]:
    """Models leave out empty arguments, or write them as a string. Without a tag, a name alone is just JSON."""
    calls = []
    with suppress(ValueError, RecursionError):
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, dict) and isinstance(one.get("name"), str):
                given = one.get("arguments", one.get("parameters"))
                arguments = (
                    json.loads(given) if isinstance(given, str) else {} if given is None and tagged else given
                )
                json.dumps(
                    [one["name"], arguments], ensure_ascii=False
                ).encode()  # It may spell half a character.
                calls += [_call(one["name"], arguments)] if isinstance(arguments, dict) else []
    return calls

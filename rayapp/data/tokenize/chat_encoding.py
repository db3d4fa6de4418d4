"""From the sides of examples to token ids, with a flag on each id that is trained."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rayapp.data.chat.reply_spans import MarkedText, ReplyFinder, Spans
from rayapp.data.chat.template import Escaper, Template, any_of
from rayapp.data.chat.template_probes import CHAT
from rayapp.data.chat.turns import Conversation, RawText, Side
from rayapp.data.read.formats import Unreadable, text_of
from rayapp.data.tokenize.encoders import Encode, Encoded, Reference, read_definition, reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer

TRAINED = np.uint32(1 << 31)

_TOKEN, _AS_USUAL, _UNPREFIXED = range(3)
_NO_TEMPLATE = "the tokenizer has no chat template. Borrow one with data.chat_template: chatml, a model's name, or a file"
# The turn markers of well-known templates. A text that holds one has probably been rendered already.
_TURN_MARKERS = (
    *("<|im_start|>", "<|start_header_id|>", "<|header_start|>", "<|start_of_role|>", "<start_of_turn>"),
    *("<|turn>", "[INST]", "[/INST]", "<|user|>", "<|assistant|>", "<|message|>", "<|START_OF_TURN_TOKEN|>"),
    *(f"<\N{FULLWIDTH VERTICAL LINE}{role}\N{FULLWIDTH VERTICAL LINE}>" for role in ("User", "Assistant")),
)


class ChatEncoder:
    """Encodes text in pieces, cut at special tokens and at the edges of replies.

    So a prompt has the ids that it has at inference, and no text of a record becomes a special token.
    """

    def __init__(self, tokenizer: StoredTokenizer, tokens_folder: str) -> None:
        self.tokenizer, self.reference = tokenizer, reference(tokenizer, tokens_folder)
        added = self.reference.added
        self._unprefixed = _without_prefix_space(tokenizer, tokens_folder)
        self._prefix_after = functools.cache(self._probe_prefix_after)
        kept = tokenizer.special_tokens
        is_special = {one.content: one.special or one.content in kept for one in added.values()}
        # Any added token may be followed by a prefix space, which the encoder without one would leave out.
        self._tokens = {
            one.content: (number, one)
            for number, one in added.items()
            if is_special[one.content] or (self._unprefixed and not (one.normalized or one.single_word))
        }
        self._token_spelling, self._escaper = any_of(self._tokens), Escaper(self.reference.reserved.values())
        self._eos = self.reference.decode([tokenizer.end_id])
        self.replies: ReplyFinder | None = None
        rendered = ""
        if chat := tokenizer.chat:
            template = Template(chat.template, json.loads(chat.variables))
            self.replies = ReplyFinder(template, is_special, self._escaper, chat.end_of_turn, self._eos)
            rendered = template.render(CHAT, None)
        around_any_text = tokenizer.end_id, tokenizer.bos_id
        own = (one for number, one in self.reference.reserved.items() if number not in around_any_text)
        markers = {*_TURN_MARKERS, *(one for one in own if one in rendered and "think" not in one.lower())}
        self._turn_marker = any_of(markers.difference(tokenizer.special_tokens))

    def mark(self, side: Side, whole: bool = False) -> MarkedText:
        """Render a side and find its trained spans. The text ends with the last of them, unless `whole`."""
        if isinstance(side, RawText):
            return self._mark_raw(side)
        if not (self.replies and self.tokenizer.chat):
            raise Unreadable(_NO_TEMPLATE)
        text, spans, left_out, _ = self.replies.mark(side)
        if side.given == len(side.turns):
            text = text.removesuffix(" ")  # In training it is the reply's.
        if side.tools or any(len(turn) > 2 for turn in side.turns):
            text_of(text, "tools")
        if spans and not whole:
            text = text[: spans[-1][1]]
        if not text.startswith(opening := self.tokenizer.chat.opening):
            text, spans = opening + text, [(start + len(opening), end + len(opening)) for start, end in spans]
        return MarkedText(text, _with_headers_spaces(text, spans), left_out)

    def encode(self, sides: list[MarkedText], encode: Encode | None = None) -> list[np.ndarray]:
        """Each side's ids, with the TRAINED bit set. Pieces that recur, such as headers, are encoded once."""
        distinct: list[dict[Any, int]] = [{}, {}, {}]
        pieces, counts = [], []
        for side in sides:
            for kind, piece, trained in self._pieces(side):
                pieces.append((kind, distinct[kind].setdefault(piece, len(distinct[kind])), trained))
            counts.append(len(pieces))
        token_ids = np.array(list(distinct[_TOKEN]), np.uint32)
        encoded = [Encoded(token_ids, np.ones(len(token_ids), np.int64))]
        for texts, encoder in zip(distinct[1:], (encode or self.reference, self._unprefixed), strict=True):
            if texts and encoder:
                encoded.append(encoder(list(map(self._escaper.unescape, texts))))
        all_ids, all_lengths = map(np.concatenate, zip(*encoded, strict=True))

        kinds, numbers, trained_flags = np.array(pieces, np.int64).reshape(-1, 3).T
        index = np.cumsum([0, *map(len, distinct)])[kinds] + numbers
        lengths = all_lengths[index]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        sources = np.repeat((np.cumsum(all_lengths) - all_lengths)[index] - starts[:-1], lengths)
        ids = all_ids[sources + np.arange(starts[-1])].astype(np.uint32)
        ids |= np.repeat(trained_flags.astype(np.uint32) * TRAINED, lengths)
        ends = starts[counts].tolist()
        each = [ids[start:end] for start, end in itertools.pairwise([0, *ends])]
        for one in each:
            one[:1] &= ~TRAINED  # Nothing predicts it.
        return each

    def prompt_ids(self, prompt: str | Conversation) -> list[int]:
        """For inference: the ids that precede the reply in training. A string goes through no template."""
        (ids,) = self.encode([self.mark(RawText(prompt, None) if isinstance(prompt, str) else prompt)])
        return ids.tolist()

    def decode_reply(self, ids: list[int], chat: bool) -> str:
        """Decode a reply as a record would hold it: with the space after a raw prompt, without a header's."""
        decode, end = self.reference.decode, [self.tokenizer.end_id]
        if self._unprefixed:  # Its decoder drops the first space.
            return decode(ids) if chat else decode(end + ids).removeprefix(self._eos)
        return decode(ids).removeprefix(" " if chat and self.replies and self.replies.follow_a_space else "")

    def decode_continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decode new ids without special tokens. A token's leading space depends on the prompt before it."""
        whole, start = (
            self.reference.decode([one for one in ids if one not in self.reference.reserved])
            for ids in (prompt + new, prompt)
        )
        return whole[len(start) :]

    def notes_on(self, side: Side, marked: MarkedText) -> set[str]:
        """Keys for `describe_notes`: what a side spells that looks like markup, and is trained as text."""
        notes = {f"token:{one}" for one in self._escaper.escaped_in(marked.text)}
        return notes | {"rendered"} if any(map(self._turn_marker.search, side.texts())) else notes

    def notes_on_text(self, text: str) -> set[str]:
        return self.notes_on(side := RawText(text, None), self.mark(side))

    def _mark_raw(self, side: RawText) -> MarkedText:
        prompt = self._escaper.escape(side.prompt)
        # With nothing before it, a text's first token would not be learnt. In pretraining it follows this.
        opening = self.tokenizer.prefix_ids or (() if prompt else (self.tokenizer.end_id,))
        if first := self._token_spelling.match(prompt):  # One of data.special_tokens is not added again.
            opening = opening[:-1] if opening[-1:] == (self._tokens[first[0]][0],) else opening
        if side.completion is None:
            return MarkedText(prompt, [], opening=opening)
        bare = side.completion.rstrip()  # Templates write a line break after the end of a turn.
        completion = bare.removesuffix(self._eos) if bare.endswith(self._eos) else side.completion
        text = prompt + self._escaper.escape(completion) + self._eos
        return MarkedText(text, [(len(prompt), len(text))], opening=opening)

    def _pieces(self, side: MarkedText) -> Iterator[tuple[int, Any, bool]]:
        """Yield each piece's kind, its text or id, and whether it is trained."""
        for token_id in side.opening:
            yield _TOKEN, token_id, False
        edges = [0, *itertools.chain.from_iterable(side.spans), len(side.text)]
        kind, strip = _AS_USUAL, False
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            trained, parts = number % 2 == 1, self._token_spelling.split(side.text[start:end])
            for part, spelling in itertools.zip_longest(parts[::2], parts[1::2]):
                token_id, token = self._tokens.get(spelling, (0, None))
                part = part.lstrip() if strip else part
                if part := part.rstrip() if token and token.lstrip else part:
                    yield kind if self._unprefixed else _AS_USUAL, part, trained
                    kind, strip = _UNPREFIXED, False
                if token:
                    yield _TOKEN, token_id, trained
                    kind, strip = _AS_USUAL if self._prefix_after(spelling) else _UNPREFIXED, token.rstrip

    def _probe_prefix_after(self, token: str) -> bool:
        """Whether text after this added token gets a prefix space. That differs by tokenizer and by token."""
        if not self._unprefixed:
            return True
        encode = self.reference.as_spelled
        return encode(f"{token}the")[len(encode(token)) :] != self._unprefixed(["the"]).ids.tolist()


def _with_headers_spaces(text: str, spans: Spans) -> Spans:
    """Give a header's last space to the reply, since most tokenizers join it to the word after it."""
    pairs = itertools.pairwise([(0, 0), *spans])
    return [(start - (start > before and text[start - 1] == " "), end) for (_, before), (start, end) in pairs]


@functools.lru_cache(maxsize=4)
def chat_encoder(tokenizer: StoredTokenizer, tokens_folder: str) -> ChatEncoder:
    return ChatEncoder(tokenizer, tokens_folder)


def _without_prefix_space(tokenizer: StoredTokenizer, tokens_folder: str) -> Encode | None:
    """An encoder that adds no prefix space. None if the tokenizer adds none anyway, or cannot do without it."""
    usual = reference(tokenizer, tokens_folder)
    if not tokenizer.standalone:
        return _after_a_line_break(usual)
    definition = read_definition(tokenizer, tokens_folder)
    steps = {key: _edited(definition[key]) for key in ("normalizer", "pre_tokenizer")}
    if all(step == definition[key] for key, step in steps.items()):
        return None
    unprefixed = Reference(tokenizer, tokens_folder, definition | steps)
    # One that drops spaces and prefixes every word, as T5's does, cannot do without.
    return unprefixed if unprefixed(["a the"]).ids[-1] == usual(["a the"]).ids[-1] else None


def _edited(step: Any) -> Any:
    """A normalizer or pre-tokenizer of tokenizer.json, with its prefix space turned off."""
    if isinstance(step, list):
        return [_edited(one) for one in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("prepend_scheme", "never") != "never":
        return step | {"prepend_scheme": "never", "add_prefix_space": False}
    if step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    return {key: _edited(one) for key, one in step.items()}


def _after_a_line_break(usual: Reference) -> Encode | None:
    """For a tokenizer that cannot be edited: put a line break before each text, and leave its ids out."""
    lead = usual(["\n"]).ids

    def one(text: str) -> np.ndarray:
        ids = usual([f"\n{text}"]).ids
        return ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else usual([text]).ids

    adds_no_prefix = np.array_equal(one("the"), usual(["the"]).ids)
    return None if adds_no_prefix else lambda texts: Encoded.joined(list(map(one, texts)))

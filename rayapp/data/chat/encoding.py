"""From the sides of examples to token ids, with a flag on each id that is trained."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.chat.shapes import Raw, Side
from rayapp.data.chat.spans import Marked, Replies
from rayapp.data.chat.template import Shield, Template, any_of
from rayapp.data.chat.turns import text_of
from rayapp.data.encoders import Encode, Encoded, Reference, reference
from rayapp.data.formats import Unreadable
from rayapp.data.tokenizer import StoredTokenizer

TRAINED = np.uint32(1 << 31)

_TOKEN, _AS_USUAL, _UNPREFIXED = range(3)
_NO_TEMPLATE = "the tokenizer has no chat template. Borrow one with data.chat_template: chatml, a model's name, or a file"


class SideEncoder:
    """Text is encoded in pieces, between special tokens and at the edges of replies.

    So a prompt has the ids that it has at inference, and no text of a record becomes a special token.
    """

    def __init__(self, tokenizer: StoredTokenizer, tokens_folder: str) -> None:
        self.tokenizer, self.reference = tokenizer, reference(tokenizer, tokens_folder)
        added = self.reference.added
        self._special = {one.content: (number, one) for number, one in added.items() if one.special}
        self._special_spelling, self._shield = any_of(self._special), Shield(self._special)
        self._eos = self.reference.decode([tokenizer.end_id])
        self._unprefixed, self._prefix_after_token = _without_prefix_space(tokenizer, tokens_folder)
        self._space = (self._unprefixed or self.reference)([" "]).ids.tolist()[-1:]
        self.replies: Replies | None = None
        if chat := tokenizer.chat:
            template = Template(chat.template, json.loads(chat.variables))
            kinds = {one.content: one.special for one in added.values()}
            self.replies = Replies(template, kinds, self._shield, chat.end_of_turn, self._eos)

    def mark(self, side: Side, whole: bool = False) -> Marked:
        """It ends with its last trained character, unless `whole`."""
        if isinstance(side, Raw):
            return self._mark_raw(side)
        if not (self.replies and self.tokenizer.chat):
            raise Unreadable(_NO_TEMPLATE)
        text, spans, remarks = self.replies.mark(side)
        if side.tools or any(len(turn) > 2 for turn in side.turns):
            text_of(text, "tools")
        if spans and not whole:
            text = text[: spans[-1][1]]
        if not text.startswith(opening := self.tokenizer.chat.opening):
            text, spans = opening + text, [(start + len(opening), end + len(opening)) for start, end in spans]
        return Marked(text, spans, remarks)

    def encode(self, sides: list[Marked], encode: Encode | None = None) -> list[np.ndarray]:
        """Pieces that recur, such as headers, are encoded once."""
        distinct: list[dict[Any, int]] = [{}, {}, {}]
        pieces, counts = [], []
        for side in sides:
            for kind, piece, trained, lent_space in self._pieces(side):
                pieces.append(
                    (kind, distinct[kind].setdefault(piece, len(distinct[kind])), trained, lent_space)
                )
            counts.append(len(pieces))
        encoded = [
            Encoded(np.array(list(distinct[_TOKEN]), np.uint32), np.ones(len(distinct[_TOKEN]), np.int64))
        ]
        for texts, encoder in zip(distinct[1:], (encode or self.reference, self._unprefixed), strict=True):
            if texts and encoder:
                encoded.append(encoder(list(map(self._shield.restore, texts))))
        all_ids, all_lengths = map(np.concatenate, zip(*encoded, strict=True))

        kinds, numbers, trained_flags, lent = np.array(pieces, np.int64).reshape(-1, 4).T
        index = np.cumsum([0, *map(len, distinct)])[kinds] + numbers
        lengths = all_lengths[index]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        sources = np.repeat((np.cumsum(all_lengths) - all_lengths)[index] - starts[:-1], lengths)
        ids = all_ids[sources + np.arange(starts[-1])].astype(np.uint32)
        flags = np.repeat(trained_flags.astype(np.uint32) * TRAINED, lengths)
        spaces = starts[:-1][(lent > 0) & (lengths > 0)]
        flags[spaces[np.isin(ids[spaces], self._space)]] = 0  # It did not fuse, so it is the header's.
        ids |= flags
        ends = starts[counts].tolist()
        each = [ids[start:end] for start, end in itertools.pairwise([0, *ends])]
        for one in each:
            one[:1] &= ~TRAINED  # Nothing predicts it.
        return each

    def _mark_raw(self, side: Raw) -> Marked:
        opening = self.reference.decode(list(self.tokenizer.prefix_ids))
        # With nothing before it, a text's first token would not be learnt. In pretraining it follows this.
        prompt = opening + self._shield.hide(side.prompt) or self._eos
        if side.completion is None:
            return Marked(prompt, [])
        text = prompt + self._shield.hide(side.completion.removesuffix(self._eos)) + self._eos
        return Marked(text, [(len(prompt), len(text))])

    def _pieces(self, side: Marked) -> Iterator[tuple[int, Any, bool, bool]]:
        """Kind, text or id, whether it is trained, and whether it begins with its header's last space."""
        text, edges, lent = side.text, [0], set()
        for start, end in side.spans:
            if text[start - 1 : start] == " " and start > edges[-1] and not text[start : start + 1].isspace():
                lent.add(start := start - 1)
            edges += start, end
        edges.append(len(text))
        kind, strip = _AS_USUAL, False
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            trained, parts = number % 2 == 1, self._special_spelling.split(text[start:end])
            for position in range(0, len(parts), 2):
                part = parts[position].lstrip() if strip else parts[position]
                token_id, token = (
                    self._special[parts[position + 1]] if position + 1 < len(parts) else (0, None)
                )
                if part := part.rstrip() if token and token.lstrip else part:
                    yield (
                        kind if self._unprefixed else _AS_USUAL,
                        part,
                        trained,
                        not position and start in lent,
                    )
                    kind, strip = _UNPREFIXED, False
                if token:
                    yield _TOKEN, token_id, trained, False
                    kind, strip = _AS_USUAL if self._prefix_after_token else _UNPREFIXED, token.rstrip


@functools.lru_cache(maxsize=4)
def side_encoder(tokenizer: StoredTokenizer, tokens_folder: str) -> SideEncoder:
    return SideEncoder(tokenizer, tokens_folder)


def _without_prefix_space(tokenizer: StoredTokenizer, tokens_folder: str) -> tuple[Reference | None, bool]:
    """An encoder for text that goes on from other text, if that takes one. And whether a special token is
    followed by a prefix space."""
    if not tokenizer.standalone:
        return None, True
    definition = storage.read_json(storage.join(tokens_folder, tokenizer.folder, "tokenizer.json"))
    schemes = []

    def edit(step: Any) -> Any:
        if isinstance(step, list):
            return [edit(one) for one in step]
        if not isinstance(step, dict):
            return step
        if step.get("type") == "Prepend":
            schemes.append("always")
            return {"type": "Sequence", "normalizers": []}
        if step.get("prepend_scheme", "never") != "never":
            schemes.append(step["prepend_scheme"])
            return step | {"prepend_scheme": "never", "add_prefix_space": False}
        if step.get("add_prefix_space"):
            schemes.append("always")
            return step | {"add_prefix_space": False}
        return {key: edit(one) for key, one in step.items()}

    definition |= {key: edit(definition[key]) for key in ("normalizer", "pre_tokenizer")}
    if not schemes:
        return None, True
    unprefixed = Reference(tokenizer, tokens_folder, json.dumps(definition).encode())
    # One that drops spaces and prefixes every word, as T5's does, cannot do without.
    same_words = unprefixed(["a the"]).ids[-1] == reference(tokenizer, tokens_folder)(["a the"]).ids[-1]
    return unprefixed if same_words else None, "always" in schemes

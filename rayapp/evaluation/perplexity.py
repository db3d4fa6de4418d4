"""Loss, perplexity and bits per byte, over sliding windows of text or of conversations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rayapp.data.chat.turns import Conversation, Side
from rayapp.data.prepare.source_warnings import warning_of_strays
from rayapp.data.read.files import find_files
from rayapp.data.read.formats import Unreadable
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError
from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.reading import read_texts
from rayapp.evaluation.task import ModelInfo, Predictor, Task, TaskResult, Window, pack
from rayapp.recipe import Recipe
from rayapp.recipe.evaluation import Perplexity

_DEFAULT_MAX_LENGTH = 1024
# The bootstrap draws blocks of this size. Neighbouring tokens are too much alike to be drawn one by one.
_BLOCK_CHARS = 1024
_WINDOWS_PER_TASK = 8


class PerplexityTask(Task):
    unit = "window"

    def __init__(self, settings: Perplexity, models: Sequence[ModelInfo] = ()) -> None:
        """All the models get windows of one length, so that they can be compared."""
        super().__init__(settings)
        shortest = min((one.context_length for one in models if one.context_length), default=math.inf)
        self._length = settings.sequence_length or int(min(_DEFAULT_MAX_LENGTH, shortest))
        if self._length > shortest:
            raise UserError(f"A window of {self._length:,} tokens exceeds a model's context of {shortest:,}.")
        if (settings.stride or 0) > self._length:
            raise UserError(
                f"A stride of {settings.stride:,} would skip text, as a window has {self._length:,} tokens."
            )
        # A window's first token is not scored, so the one before must hold it.
        self._stride = min(settings.stride or self._length, self._length - 1)
        files = find_files(settings.path)
        self._documents = list(read_texts(files, settings.column))
        self._scored: list[tuple[np.ndarray, int]] = []
        """For each document, which of its tokens after the first are scored, and their bytes."""
        self._strays = warning_of_strays(files, "scored")

    @classmethod
    def from_recipe(cls, settings: Perplexity, recipe: Recipe, models: Sequence[ModelInfo]) -> Self:
        if recipe.model.architecture and not settings.sequence_length:  # It has never seen a later position.
            settings = settings.model_copy(update={"sequence_length": recipe.data.sequence_length})
        return cls(settings, models)

    def batches(self, info: ModelInfo, tokenizer: Any, note: Callable[[str], None]) -> list[list[Window]]:
        if self._strays:
            note(f"Warning: {self._strays} To leave them out, name the others with a glob.")
            self._strays = None
        windows: list[Window] = []
        self._scored, scored = [], set()
        chats = any(isinstance(one, Conversation) for _, one in self._documents)
        encoder = functools.cache(lambda: load_encoder(info.tokenizer, info.trust_remote_code, chats))
        for number, (file, document) in enumerate(self._documents):
            ids, counted, size = (
                _text(tokenizer, document)
                if isinstance(document, str)
                else _replies(encoder(), file, document)
            )
            self._scored.append((counted[1:], size))
            start, done = 0, 1
            while done < len(ids):
                if counted[done : start + self._length].any():
                    windows.append(Window(number, start, ids[start : start + self._length], done - start))
                    scored.add(file)
                start, done = start + self._stride, start + self._length
        if unscored := next((file for file, _ in self._documents if file not in scored), None):
            raise UserError(f"No text in {unscored} has a second token, so there is nothing to predict.")
        windows.sort(key=lambda one: -len(one.ids))
        return list(pack(windows, lambda one: len(one.ids), _WINDOWS_PER_TASK * self._length))

    @staticmethod
    def predictor(settings: Perplexity, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        from rayapp.evaluation.losses import window_losses

        return functools.partial(window_losses, model, settings.batch_size)

    def score(self, outputs: list[tuple[int, int, np.ndarray]]) -> TaskResult:
        by_document = [np.zeros(len(counted), np.float32) for counted, _ in self._scored]
        for document, first, losses in outputs:
            by_document[document][first - 1 : first - 1 + len(losses)] = losses
        blocks: dict[str, list[tuple[float, int, float]]] = {}
        for (file, text), losses, (counted, size) in zip(
            self._documents, by_document, self._scored, strict=True
        ):
            parts = np.array_split(
                losses[counted], -(-len(text) // _BLOCK_CHARS) if isinstance(text, str) else 1
            )
            blocks.setdefault(file, []).extend(
                (part.sum(dtype=np.float64), len(part), size / len(parts)) for part in parts
            )
        whole = _result_of([block for listed in blocks.values() for block in listed])
        files = {file: _result_of(listed).scores for file, listed in blocks.items()}
        more = {"sequence_length": self._length, "stride": self._stride, "files": files}
        return whole._replace(scores=whole.scores | more)


def _text(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Its ids, which of them are scored, and the bytes of those. Nothing predicts the first token."""
    ids = np.array(tokenizer.encode(text, split_special_tokens=True), np.int32)
    first = tokenizer.decode(ids[:1].tolist(), skip_special_tokens=True).replace("\ufffd", "?")
    return ids, np.ones(len(ids), bool), len(text.encode()) - len(first.encode())


def _replies(encoder: ChatEncoder, file: str, side: Side) -> tuple[np.ndarray, np.ndarray, int]:
    """The same for the tokens that SFT would train. The token that ends a reply has no bytes."""
    try:
        sequence = TokenSequence.of(*encoder.encode([encoder.mark(side)]))
    except Unreadable as error:
        raise UserError(f"{file}: {error}.") from None
    texts = (
        encoder.decode_reply([one for one in ids if one not in encoder.tokenizer.stop_ids], chat=True)
        for ids, trained in sequence.runs()
        if trained
    )
    return sequence.ids.astype(np.int32), sequence.trained, sum(len(text.encode()) for text in texts)


def _result_of(blocks: list[tuple[float, int, float]]) -> TaskResult:
    nats, tokens, sizes = np.array(blocks).T
    ratios = {
        "loss": Ratio(nats, tokens),
        "perplexity": Ratio(nats, tokens, np.exp),
        "bits_per_byte": Ratio(nats / math.log(2), sizes),
    }
    counts = {"tokens": int(tokens.sum()), "bytes": round(sizes.sum())}
    return TaskResult({name: ratio.value() for name, ratio in ratios.items()} | counts, ratios, {})

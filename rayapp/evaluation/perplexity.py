"""From files of text to runs of tokens, and from their losses to perplexity and bits per byte."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.read.file_warnings import warning_of_strays
from rayapp.data.read.files import find_files
from rayapp.data.read.records import Reading
from rayapp.errors import UserError
from rayapp.evaluation.reading import records_in
from rayapp.evaluation.task import Measured, Ratio, Subject, filled
from rayapp.recipe.evaluation import Perplexity

_LONGEST_BY_DEFAULT = 1024
# What a bootstrap draws. Neighbouring tokens are too much alike to be drawn one by one.
_BLOCK_CHARS = 1024
_WINDOWS_IN_AN_ITEM = 8


class Window(NamedTuple):
    document: int
    start: int
    ids: np.ndarray
    given: int
    """How many of them are context, and not scored."""


class _Encoded(NamedTuple):
    tokens: int
    bytes: int
    """Both without the first token, which nothing predicts."""


class PerplexityTask:
    unit = "window"

    def __init__(self, settings: Perplexity, subjects: Sequence[Subject] = ()) -> None:
        """All the subjects get windows of one length, so that they can be compared."""
        self._settings, self.precision = settings, settings.precision
        shortest = min((one.context for one in subjects if one.context), default=math.inf)
        self._length = settings.sequence_length or int(min(_LONGEST_BY_DEFAULT, shortest))
        if self._length > shortest:
            raise UserError(f"A window of {self._length:,} tokens exceeds a model's context of {shortest:,}.")
        if (settings.stride or 0) > self._length:
            raise UserError(
                f"A stride of {settings.stride:,} would skip text, as a window has {self._length:,} tokens."
            )
        # A window's first token is not scored, so the one before must hold it.
        self._stride = min(settings.stride or self._length, self._length - 1)
        found = records_in(settings.path, Reading(column=settings.column))
        self._documents: list[tuple[str, str]] = [(file.name, text) for file, _, text in found]
        self._encoded: list[_Encoded] = []
        self._strays = warning_of_strays(find_files(settings.path), "scored")

    def cut(self, subject: Subject, tokenizer: Any, note: Callable[[str], None]) -> list[list[Window]]:
        if self._strays:
            note(f"Warning: {self._strays} To leave them out, name the others with a glob.")
            self._strays = None
        windows: list[Window] = []
        self._encoded, scored = [], set()
        for number, (file, text) in enumerate(self._documents):
            ids = np.array(tokenizer.encode(text, split_special_tokens=True), np.int32)
            first = tokenizer.decode(ids[:1].tolist(), skip_special_tokens=True).replace("\ufffd", "?")
            self._encoded.append(_Encoded(max(0, len(ids) - 1), len(text.encode()) - len(first.encode())))
            start, done = 0, 1
            while done < len(ids):
                windows.append(Window(number, start, ids[start : start + self._length], done - start))
                start, done = start + self._stride, start + self._length
                scored.add(file)
        if unscored := next((file for file, _ in self._documents if file not in scored), None):
            raise UserError(f"No text in {unscored} has a second token, so there is nothing to predict.")
        windows.sort(key=lambda one: -len(one.ids))
        return list(filled(windows, [len(one.ids) for one in windows], _WINDOWS_IN_AN_ITEM * self._length))

    @property
    def solver(self) -> Callable[[Any, Any], Callable[[list[Any]], list[Any]]]:
        return functools.partial(_scorer, self._settings.batch_size)

    def score(self, answers: list[tuple[int, int, np.ndarray]]) -> Measured:
        by_document = [np.zeros(one.tokens, np.float32) for one in self._encoded]
        for document, first, losses in answers:
            by_document[document][first - 1 : first - 1 + len(losses)] = losses
        blocks: dict[str, list[tuple[float, int, float]]] = {}
        for (file, text), losses, encoded in zip(self._documents, by_document, self._encoded, strict=True):
            parts = np.array_split(losses, -(-len(text) // _BLOCK_CHARS))
            blocks.setdefault(file, []).extend(
                (part.sum(dtype=np.float64), len(part), encoded.bytes / len(parts)) for part in parts
            )
        whole = _measured([block for listed in blocks.values() for block in listed])
        files = {file: _measured(listed).scores for file, listed in blocks.items()}
        more = {"sequence_length": self._length, "stride": self._stride, "files": files}
        return whole._replace(scores=whole.scores | more)


def _measured(blocks: list[tuple[float, int, float]]) -> Measured:
    nats, tokens, sizes = np.array(blocks).T
    ratios = {
        "loss": Ratio(nats, tokens),
        "perplexity": Ratio(nats, tokens, np.exp),
        "bits_per_byte": Ratio(nats / math.log(2), sizes),
    }
    counts = {"tokens": int(tokens.sum()), "bytes": round(sizes.sum())}
    return Measured({name: ratio.over() for name, ratio in ratios.items()} | counts, ratios, {})


def _scorer(batch_size: int, model: Any, tokenizer: Any) -> Callable[[list[Any]], list[Any]]:
    from rayapp.evaluation.losses import window_losses

    return functools.partial(window_losses, model, batch_size)

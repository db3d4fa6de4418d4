"""Loss, perplexity and bits per byte, over sliding windows of text."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rayapp.data.prepare.source_warnings import warning_of_strays
from rayapp.data.read.files import find_files
from rayapp.data.read.reader import ReadOptions
from rayapp.errors import UserError
from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.reading import read_records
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
        records = read_records(files, ReadOptions(column=settings.column))
        self._documents: list[tuple[str, str]] = [(file.name, text) for file, _, text in records]
        self._sizes: list[tuple[int, int]] = []
        """Each document's tokens and bytes, without the first token, which nothing predicts."""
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
        self._sizes, scored = [], set()
        for number, (file, text) in enumerate(self._documents):
            ids = np.array(tokenizer.encode(text, split_special_tokens=True), np.int32)
            first = tokenizer.decode(ids[:1].tolist(), skip_special_tokens=True).replace("\ufffd", "?")
            self._sizes.append((max(0, len(ids) - 1), len(text.encode()) - len(first.encode())))
            start, done = 0, 1
            while done < len(ids):
                windows.append(Window(number, start, ids[start : start + self._length], done - start))
                start, done = start + self._stride, start + self._length
                scored.add(file)
        if unscored := next((file for file, _ in self._documents if file not in scored), None):
            raise UserError(f"No text in {unscored} has a second token, so there is nothing to predict.")
        windows.sort(key=lambda one: -len(one.ids))
        return list(pack(windows, lambda one: len(one.ids), _WINDOWS_PER_TASK * self._length))

    @staticmethod
    def predictor(settings: Perplexity, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        from rayapp.evaluation.losses import window_losses

        return functools.partial(window_losses, model, settings.batch_size)

    def score(self, outputs: list[tuple[int, int, np.ndarray]]) -> TaskResult:
        by_document = [np.zeros(tokens, np.float32) for tokens, _ in self._sizes]
        for document, first, losses in outputs:
            by_document[document][first - 1 : first - 1 + len(losses)] = losses
        blocks: dict[str, list[tuple[float, int, float]]] = {}
        for (file, text), losses, (_, size) in zip(self._documents, by_document, self._sizes, strict=True):
            parts = np.array_split(losses, -(-len(text) // _BLOCK_CHARS))
            blocks.setdefault(file, []).extend(
                (part.sum(dtype=np.float64), len(part), size / len(parts)) for part in parts
            )
        whole = _result_of([block for listed in blocks.values() for block in listed])
        files = {file: _result_of(listed).scores for file, listed in blocks.items()}
        more = {"sequence_length": self._length, "stride": self._stride, "files": files}
        return whole._replace(scores=whole.scores | more)


def _result_of(blocks: list[tuple[float, int, float]]) -> TaskResult:
    nats, tokens, sizes = np.array(blocks).T
    ratios = {
        "loss": Ratio(nats, tokens),
        "perplexity": Ratio(nats, tokens, np.exp),
        "bits_per_byte": Ratio(nats / math.log(2), sizes),
    }
    counts = {"tokens": int(tokens.sum()), "bytes": round(sizes.sum())}
    return TaskResult({name: ratio.value() for name, ratio in ratios.items()} | counts, ratios, {})

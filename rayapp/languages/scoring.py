"""Runs on a worker: computes one checkpoint's loss for each test sentence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.cluster import Devices
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.evaluation.perplexity import Window
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import Checkpoint

FORMAT = 2
_BATCH_SIZE = 256


class ScoredSequence(NamedTuple):
    """The first `given` tokens are only context, and the rest are scored."""

    ids: np.ndarray
    given: int


class ScoringTask(NamedTuple):
    recipe: Recipe
    tokenizer: StoredTokenizer
    checkpoint: Checkpoint
    sequences: dict[str, list[ScoredSequence]]
    uri: str

    def losses(self) -> dict[str, np.ndarray]:
        """Reads each sequence's mean loss, in nats, once the task has run."""
        stored = storage.read_checked_json(self.uri, FORMAT, "Delete it to score the checkpoint again.")
        return {name: np.array(losses) for name, losses in stored["losses"].items()}


def with_and_without_marker(
    sentence: np.ndarray, markers: list[int], end_id: int
) -> tuple[ScoredSequence, ScoredSequence]:
    """Scores the sentence's first marker, and the token that follows when that marker is left out."""
    ids, place = np.append(sentence, end_id), first_marker(sentence, markers)
    without = np.append(ids[:place], ids[place + 1])
    return ScoredSequence(ids[: place + 1], place), ScoredSequence(without, place)


def first_marker(sentence: np.ndarray, markers: list[int]) -> int:
    return int(np.isin(sentence, markers).argmax())


def start_scoring(memory_limit: float | None, devices: Devices) -> Callable[[ScoringTask], None]:
    with quick_imports():
        from rayapp.training.hardware import claim
        from rayapp.training.restoring import model_at
    device = claim(devices.names[0], devices.threads, memory_limit, sharded=False)

    def score(one: ScoringTask) -> None:
        model = model_at(one.checkpoint, one.recipe, one.tokenizer).to(device).eval()
        losses = {name: mean_losses(model, sequences) for name, sequences in one.sequences.items()}
        storage.write_checked_json(one.uri, {"format": FORMAT, "losses": losses})

    return score


def mean_losses(model: Any, sequences: list[ScoredSequence]) -> list[float]:
    from rayapp.evaluation.losses import window_losses

    windows = [Window(number, 0, *one) for number, one in enumerate(sequences)]
    windows.sort(key=lambda window: -len(window.ids))
    means = [0.0] * len(sequences)
    for start in range(0, len(windows), _BATCH_SIZE):
        for number, _, losses in window_losses(model, _BATCH_SIZE, windows[start : start + _BATCH_SIZE]):
            means[number] = float(losses.mean(dtype=np.float64))
    return means

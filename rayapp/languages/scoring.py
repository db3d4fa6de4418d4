"""On a worker: one checkpoint's loss for each sentence."""

import math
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


class Probe(NamedTuple):
    """Tokens, and how many of them are only context."""

    ids: np.ndarray
    given: int


class Scoring(NamedTuple):
    recipe: Recipe
    tokenizer: StoredTokenizer
    checkpoint: Checkpoint
    probes: dict[str, list[Probe]]
    uri: str

    def losses(self) -> dict[str, np.ndarray]:
        """Each probe's mean, in nats, once it has been scored."""
        stored = storage.read_checked_json(
            self.uri, FORMAT, "Delete it to have the checkpoint scored again."
        )["losses"]
        return {name: np.array(losses) for name, losses in stored.items()}


def hop_probes(sentence: np.ndarray, markers: list[int], end_id: int) -> tuple[Probe, Probe]:
    """Up to its first marker, and up to what follows if that is left out."""
    ids, place = np.append(sentence, end_id), first_marker(sentence, markers)
    return Probe(ids[: place + 1], place), Probe(np.append(ids[:place], ids[place + 1]), place)


def first_marker(sentence: np.ndarray, markers: list[int]) -> int:
    return int(np.isin(sentence, markers).argmax())


def geometric_mean_perplexity(losses: np.ndarray) -> float:
    return math.exp(losses.mean())


def start_scoring(memory_limit: float | None, devices: Devices) -> Callable[[Scoring], None]:
    with quick_imports():
        from rayapp.training.hardware import claim
        from rayapp.training.restoring import model_at
    device = claim(devices.names[0], devices.threads, memory_limit, sharded=False)

    def score(one: Scoring) -> None:
        model = model_at(one.checkpoint, one.recipe, one.tokenizer).to(device).eval()
        losses = {name: mean_losses(model, probes) for name, probes in one.probes.items()}
        storage.write_checked_json(one.uri, {"format": FORMAT, "losses": losses})

    return score


def mean_losses(model: Any, probes: list[Probe]) -> list[float]:
    from rayapp.evaluation.losses import window_losses

    windows = sorted((Window(n, 0, *probe) for n, probe in enumerate(probes)), key=lambda one: -len(one.ids))
    means = [0.0] * len(probes)
    for start in range(0, len(windows), _BATCH_SIZE):
        for number, _, losses in window_losses(model, _BATCH_SIZE, windows[start : start + _BATCH_SIZE]):
            means[number] = float(losses.mean(dtype=np.float64))
    return means

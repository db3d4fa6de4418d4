"""A run's parameters and tokens, also for the runs of earlier releases, which recorded neither."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rayapp.recipe import Recipe
from rayapp.runs.checkpoints import DamagedCheckpoint, read_marker
from rayapp.runs.folder import RunFolder


class Parameters(NamedTuple):
    """Tied weights count once."""

    total: int | None = None
    trained: int | None = None


def count_parameters(run: RunFolder, recipe: Recipe, starts: list[dict[str, Any]]) -> Parameters:
    if starts and "parameters" in starts[-1]:
        return Parameters(starts[-1]["parameters"], starts[-1]["trained_parameters"])
    if not (marker := _oldest_marker(run)):
        return Parameters()
    tensors = marker["tensors"]
    sizes = {
        name.removeprefix("weights."): math.prod(tensor["shape"])
        for name, tensor in tensors.items()
        if name.startswith("weights.model.") and not name.endswith("e_score_correction_bias")  # A buffer.
    }
    optimized = {name.removeprefix("optimizer.").rpartition(".")[0] for name in tensors}
    trained = sum(size for name, size in sizes.items() if name in optimized)
    # With LoRA, a checkpoint lacks the frozen weights.
    return Parameters(None if recipe.model.lora else sum(sizes.values()), trained)


def tokens_so_far(
    run: RunFolder, recipe: Recipe, branch_step: int, steps_N: np.ndarray, recorded_N: np.ndarray
) -> np.ndarray:
    """Fill in the NaNs of `recorded_N` where all steps are known to be of one size. Examples vary in length."""
    train, missing_N = recipe.train, np.isnan(recorded_N)
    if not missing_N.any() or train.spec.takes_examples or not isinstance(train.batch_size, int):
        return recorded_N
    step_tokens = train.batch_size * recipe.data.sequence_length
    derived_N = steps_N * step_tokens
    if branch_step:  # The parent's steps may have had another size, so count from a checkpoint.
        marker = _oldest_marker(run)
        if not marker or (train.epochs and marker["step"] == steps_N[-1]):
            return recorded_N
        if offset := marker["tokens"] - marker["step"] * step_tokens:
            derived_N = np.where(steps_N < branch_step, np.nan, derived_N + offset)
    if result := run.result():  # The last step of an epoch may lack rows.
        derived_N = np.minimum(derived_N, result.tokens)
    return np.where(missing_N, derived_N, recorded_N)


def _oldest_marker(run: RunFolder) -> dict[str, Any] | None:
    for checkpoint in reversed(run.checkpoints().complete()):
        with suppress(DamagedCheckpoint, FileNotFoundError):  # Training may delete it meanwhile.
            return read_marker(checkpoint.uri)
    return None

"""The rows of tokens on which a quantized model is calibrated. They are the windows that perplexity scores."""

from collections.abc import Sequence

import numpy as np

from rayapp.evaluation.perplexity import PerplexityTask
from rayapp.evaluation.task import ModelInfo
from rayapp.recipe.evaluation import Perplexity, Quantize


def calibration_text(settings: Quantize, models: Sequence[ModelInfo]) -> PerplexityTask:
    """Reads and checks the files."""
    return PerplexityTask(Perplexity(path=settings.calibration), models)


def calibration_rows(settings: Quantize, model: ModelInfo) -> list[np.ndarray]:
    """A fixed random sample of the windows, since the start of a file seldom stands for all of it."""
    batches = calibration_text(settings, [model]).batches(model, model.load_tokenizer(), lambda _: None)
    windows, rows, left = [one.ids for batch in batches for one in batch], [], settings.calibration_tokens
    for number in np.random.default_rng(0).permutation(len(windows)):
        rows.append(windows[number][:left])
        if not (left := left - len(rows[-1])):
            break
    return rows

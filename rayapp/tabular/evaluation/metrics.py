"""The metrics of each type of output. Each is finite, also where its definition divides by zero.

They run on every worker after each epoch, where scikit-learn is too slow to import and to call. Its ROC AUC
also rounds differently, so that equal epochs would no longer tie.
"""

import math
from typing import Any

import numpy as np

from rayapp.tabular.config.features import COMBINED
from rayapp.tabular.evaluation.outputs import MetricInputs

Metrics = dict[str, dict[str, Any]]
"""Metrics by output and name."""

_SMALLEST_TARGET = 1.17e-6
_LARGEST_EXPONENT = 700


def compute_metrics(outputs: list[Any], arrays: dict[str, MetricInputs]) -> Metrics:
    metrics = {feature.name: _output_metrics(feature, arrays[feature.name]) for feature in outputs}
    return with_combined_loss(outputs, metrics)


def with_combined_loss(outputs: list[Any], metrics: Metrics) -> Metrics:
    return metrics | {COMBINED: {"loss": sum(one.loss.weight * metrics[one.name]["loss"] for one in outputs)}}


def llm_loss_metrics(loss: float) -> dict[str, float]:
    return {"loss": loss} | dict.fromkeys(["perplexity", "next_token_perplexity"], _perplexity(loss))


def is_lower_better(metric: str) -> bool:
    return metric.endswith(("loss", "error", "perplexity"))


def ratio(part: Any, whole: Any) -> Any:
    """`part / whole`, or 0 where `whole` is 0."""
    return np.divide(part, whole, out=np.zeros(np.shape(whole)), where=np.asarray(whole) != 0)


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one, with ties halved. 0.5 if either is absent."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not (len(negatives) and len(positives)):
        return 0.5
    below = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return below / (2 * len(negatives) * len(positives))


def _output_metrics(feature: Any, arrays: MetricInputs) -> dict[str, float]:
    loss = float(ratio(arrays["loss"].sum(dtype=np.float64), arrays["terms"].sum()))
    metrics: dict[str, Any] = {"loss": loss}
    if feature.type in ("number", "vector"):
        metrics |= _regression_metrics(arrays["values"], arrays["targets"])
    elif feature.type == "binary":
        metrics |= _binary_metrics(arrays["values"], arrays["predictions"] > 0, arrays["targets"] > 0)
    elif feature.type == "category":
        metrics |= _category_metrics(arrays, feature.top_k)
    elif feature.type == "set":
        metrics["jaccard"] = arrays["jaccard"].mean()
    else:
        is_llm = feature.decoder.type == "text_extractor"
        metrics |= llm_loss_metrics(loss) if is_llm else {"perplexity": _perplexity(loss)}
        if "right" in arrays:
            metrics["token_accuracy"] = arrays["right"].sum() / arrays["length"].sum()
            metrics["sequence_accuracy"] = (arrays["right"] == arrays["length"]).mean()
    return {name: float(value) for name, value in metrics.items()}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _regression_metrics(values: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    errors = np.abs(values - targets)
    squared = np.square(errors).mean(0)
    metrics = {
        "mean_squared_error": squared.mean(),
        "mean_absolute_error": errors.mean(),
        "mean_absolute_percentage_error": (errors / np.maximum(np.abs(targets), _SMALLEST_TARGET)).mean(),
        "r2": np.where(np.ptp(targets, axis=0) > 0, 1 - ratio(squared, targets.var(0)), 0).mean(),
    }
    if targets.ndim == 1:  # Ludwig reports these for numbers, and not for vectors.
        metrics["root_mean_squared_error"] = np.sqrt(squared)
        relative = np.square(ratio(errors, targets)).sum()
        metrics["root_mean_squared_percentage_error"] = np.sqrt(ratio(relative, np.count_nonzero(targets)))
    return metrics


def _binary_metrics(scores: np.ndarray, predictions: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    return {
        "roc_auc": roc_auc(scores, targets),
        "accuracy": (predictions == targets).mean(),
        "precision": ratio((predictions & targets).sum(), predictions.sum()),
        "recall": ratio((predictions & targets).sum(), targets.sum()),
        "specificity": ratio((~predictions & ~targets).sum(), (~targets).sum()),
    }


def _category_metrics(arrays: MetricInputs, top_k: int) -> dict[str, Any]:
    scores, sampled = arrays["values"], arrays["sampled_targets"]
    predictions, targets = arrays["predictions"], arrays["targets"]
    actual = np.bincount(targets, minlength=scores.shape[1])
    correct = np.bincount(targets[predictions == targets], minlength=scores.shape[1])
    return {
        "accuracy": ratio(correct, actual)[np.union1d(targets, predictions)].mean(),
        "accuracy_micro": correct.sum() / len(targets),
        "hits_at_k": (arrays["rank"] < top_k).mean(),
        "roc_auc": np.mean([roc_auc(scores[:, label], sampled == label) for label in np.unique(sampled)]),
    }

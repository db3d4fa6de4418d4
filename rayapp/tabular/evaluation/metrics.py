"""The figures of each type of output. Every one is finite, also where its definition divides by zero."""

import math
from typing import Any

import numpy as np

from rayapp.tabular.config.features import COMBINED
from rayapp.tabular.evaluation.answers import Evidence

Figures = dict[str, dict[str, Any]]
"""By output and metric."""

_SMALLEST_TARGET = 1.17e-6
_LARGEST_EXPONENT = 700


def figures_of(outputs: list[Any], evidence: dict[str, Evidence]) -> Figures:
    figures = {feature.name: _figures(feature, evidence[feature.name]) for feature in outputs}
    return with_combined(outputs, figures)


def with_combined(outputs: list[Any], figures: Figures) -> Figures:
    return figures | {COMBINED: {"loss": sum(one.loss.weight * figures[one.name]["loss"] for one in outputs)}}


def of_llm_loss(loss: float) -> dict[str, float]:
    return {"loss": loss} | dict.fromkeys(["perplexity", "next_token_perplexity"], _perplexity(loss))


def is_lower_better(metric: str) -> bool:
    return metric.endswith(("loss", "error", "perplexity"))


def ratio(part: Any, whole: Any) -> Any:
    """0 where there is no whole."""
    return np.divide(part, whole, out=np.zeros(np.shape(whole)), where=np.asarray(whole) != 0)


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive row scores above a negative one, with ties halved. 0.5 without both."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not (len(negatives) and len(positives)):
        return 0.5
    below = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return below / (2 * len(negatives) * len(positives))


def _figures(feature: Any, evidence: Evidence) -> dict[str, float]:
    loss = float(ratio(evidence["loss"].sum(dtype=np.float64), evidence["terms"].sum()))
    figures: dict[str, Any] = {"loss": loss}
    if feature.type in ("number", "vector"):
        figures |= _of_values(evidence["values"], evidence["truth"], rooted=feature.type == "number")
    elif feature.type == "binary":
        figures |= _of_truths(evidence["values"], evidence["chosen"] > 0, evidence["truth"] > 0)
    elif feature.type == "category":
        figures |= _of_classes(evidence, feature.top_k)
    elif feature.type == "set":
        figures["jaccard"] = evidence["jaccard"].mean()
    else:
        figures |= (
            of_llm_loss(loss)
            if feature.decoder.type == "text_extractor"
            else {"perplexity": _perplexity(loss)}
        )
        if "right" in evidence:
            figures["token_accuracy"] = evidence["right"].sum() / evidence["length"].sum()
            figures["sequence_accuracy"] = (evidence["right"] == evidence["length"]).mean()
    return {name: float(figure) for name, figure in figures.items()}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _of_values(values: np.ndarray, truth: np.ndarray, rooted: bool) -> dict[str, Any]:
    errors = values - truth
    squared, spread = np.square(errors).mean(0), truth.var(0)
    figures = {
        "mean_squared_error": squared.mean(),
        "mean_absolute_error": np.abs(errors).mean(),
        "mean_absolute_percentage_error": (
            np.abs(errors) / np.maximum(np.abs(truth), _SMALLEST_TARGET)
        ).mean(),
        "r2": np.where(np.ptp(truth, axis=0) > 0, 1 - ratio(squared, spread), 0).mean(),
    }
    if rooted:
        figures["root_mean_squared_error"] = np.sqrt(squared)
        shares = np.square(ratio(errors, truth))
        figures["root_mean_squared_percentage_error"] = np.sqrt(ratio(shares.sum(), np.count_nonzero(truth)))
    return figures


def _of_truths(scores: np.ndarray, chosen: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    return {
        "roc_auc": roc_auc(scores, truth),
        "accuracy": (chosen == truth).mean(),
        "precision": ratio((chosen & truth).sum(), chosen.sum()),
        "recall": ratio((chosen & truth).sum(), truth.sum()),
        "specificity": ratio((~chosen & ~truth).sum(), (~truth).sum()),
    }


def _of_classes(evidence: Evidence, top_k: int) -> dict[str, Any]:
    scores, classes, chosen, truth = (evidence[key] for key in ("values", "classes", "chosen", "truth"))
    given, said, right = (
        np.bincount(one, minlength=scores.shape[1]) for one in (truth, chosen, truth[chosen == truth])
    )
    return {
        "accuracy": ratio(right, given)[given + said > 0].mean(),
        "accuracy_micro": right.sum() / len(truth),
        "hits_at_k": (evidence["ahead"] < top_k).mean(),
        "roc_auc": np.mean([roc_auc(scores[:, label], classes == label) for label in np.unique(classes)]),
    }

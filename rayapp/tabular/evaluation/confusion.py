"""The confusion matrix of a category or binary output, and what follows from it."""

from typing import Any

import numpy as np

from rayapp.tabular.evaluation.answers import Evidence
from rayapp.tabular.evaluation.metrics import ratio, roc_auc


def class_statistics(feature: Any, facts: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    if feature.type not in ("binary", "category"):
        return {}
    labels = ["False", "True"] if feature.type == "binary" else facts["idx2str"]
    cells = np.bincount(evidence["truth"] * len(labels) + evidence["chosen"], minlength=len(labels) ** 2)
    matrix = cells.reshape(len(labels), -1)
    each = _of_each_class(matrix)
    statistics = {
        "confusion_matrix": matrix.tolist(),
        "overall_stats": _overall(matrix, each),
        "per_class_stats": {
            label: {name: values[number].item() for name, values in each.items()}
            for number, label in enumerate(labels)
        },
    }
    return (
        statistics | _curves(evidence["values"], evidence["truth"] > 0)
        if feature.type == "binary"
        else statistics
    )


def _of_each_class(matrix: np.ndarray) -> dict[str, np.ndarray]:
    hits, given, said, rows = matrix.diagonal(), matrix.sum(1), matrix.sum(0), matrix.sum()
    false_alarms, misses, rejections = said - hits, given - hits, rows - given - said + hits
    precision, recall = ratio(hits, said), ratio(hits, given)
    specificity, negative_precision = ratio(rejections, rows - given), ratio(rejections, rows - said)
    balance = np.sqrt(given.astype(float) * said * (rows - given) * (rows - said))
    return {
        "true_positives": hits,
        "false_positives": false_alarms,
        "true_negatives": rejections,
        "false_negatives": misses,
        "accuracy": (hits + rejections) / rows,
        "f1_score": ratio(2 * hits, given + said),
        **dict.fromkeys(["precision", "positive_predictive_value"], precision),
        **dict.fromkeys(["recall", "sensitivity", "hit_rate", "true_positive_rate"], recall),
        **dict.fromkeys(["specificity", "true_negative_rate"], specificity),
        **dict.fromkeys(["fall_out", "false_positive_rate"], 1 - specificity),
        **dict.fromkeys(["miss_rate", "false_negative_rate"], 1 - recall),
        "negative_predictive_value": negative_precision,
        "false_discovery_rate": 1 - precision,
        "false_omission_rate": 1 - negative_precision,
        "informedness": recall + specificity - 1,
        "markedness": precision + negative_precision - 1,
        "matthews_correlation_coefficient": ratio(hits * rejections - false_alarms * misses, balance),
    }


def _overall(matrix: np.ndarray, each: dict[str, np.ndarray]) -> dict[str, float]:
    given, said = matrix.sum(1) / matrix.sum(), matrix.sum(0) / matrix.sum()
    accuracy, by_chance = matrix.trace() / matrix.sum(), given @ said
    figures = {"token_accuracy": accuracy, "kappa_score": ratio(accuracy - by_chance, 1 - by_chance)}
    for name in ("precision", "recall", "f1_score"):
        figures[f"avg_{name}_macro"] = each[name][given + said > 0].mean()
        figures[f"avg_{name}_micro"] = accuracy
        figures[f"avg_{name}_weighted"] = each[name] @ given
    return {name: float(figure) for name, figure in figures.items()}


def _curves(scores: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    order = np.argsort(-scores, kind="stable")
    said = np.flatnonzero(np.diff(scores[order], append=-1)) + 1
    hits = np.cumsum(truth[order])[said - 1]
    precisions, recalls = hits / said, ratio(hits, np.full(len(hits), truth.sum()))
    average = float(precisions @ np.diff(recalls, prepend=0))
    return {
        "precision_recall_curve": {
            "precisions": [*precisions[::-1].tolist(), 1.0],
            "recalls": [*recalls[::-1].tolist(), 0.0],
        },
        "roc_curve": {
            "false_positive_rate": [0.0, *ratio(said - hits, np.full(len(hits), (~truth).sum())).tolist()],
            "true_positive_rate": [0.0, *recalls.tolist()],
        },
        **dict.fromkeys(["roc_auc_macro", "roc_auc_micro"], roc_auc(scores, truth)),
        **{f"average_precision_{kind}": average for kind in ("macro", "micro", "samples")},
    }

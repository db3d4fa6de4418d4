"""The confusion matrix of a category or binary output, the statistics derived from it, and binary curves."""

import warnings
from typing import Any

import numpy as np
from sklearn import metrics

from rayapp.tabular.evaluation.metrics import ratio, roc_auc
from rayapp.tabular.evaluation.outputs import MetricInputs

_AVERAGED = {
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "f1_score": metrics.f1_score,
}


def class_statistics(feature: Any, metadata: dict[str, Any], arrays: MetricInputs) -> dict[str, Any]:
    labels = ["False", "True"] if feature.type == "binary" else metadata["idx2str"]
    targets, predictions = arrays["targets"], arrays["predictions"]
    with warnings.catch_warnings(action="ignore"):  # About statistics that are undefined, which become 0.
        matrix = metrics.confusion_matrix(targets, predictions, labels=np.arange(len(labels)))
        per_class = _per_class(matrix)
        return {
            "confusion_matrix": matrix.tolist(),
            "overall_stats": _overall(targets, predictions),
            "per_class_stats": {
                label: {name: values[number].item() for name, values in per_class.items()}
                for number, label in enumerate(labels)
            },
        } | (_curves(targets > 0, np.nan_to_num(arrays["values"])) if feature.type == "binary" else {})


def _per_class(matrix: np.ndarray) -> dict[str, np.ndarray]:
    tp, actual, predicted, rows = matrix.diagonal(), matrix.sum(1), matrix.sum(0), matrix.sum()
    fp, fn, tn = predicted - tp, actual - tp, rows - actual - predicted + tp
    precision, recall = ratio(tp, predicted), ratio(tp, actual)
    specificity, negative_precision = ratio(tn, tn + fp), ratio(tn, tn + fn)
    margins = np.sqrt(actual.astype(float) * predicted * (tn + fp) * (tn + fn))
    return {
        "true_positives": tp,
        "false_positives": fp,
        "true_negatives": tn,
        "false_negatives": fn,
        "accuracy": (tp + tn) / rows,
        "f1_score": ratio(2 * tp, actual + predicted),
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
        "matthews_correlation_coefficient": ratio(tp * tn - fp * fn, margins),
    }


def _overall(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    overall = {
        "token_accuracy": metrics.accuracy_score(targets, predictions),
        "kappa_score": np.nan_to_num(metrics.cohen_kappa_score(targets, predictions)),
    }
    for name, score in _AVERAGED.items():
        for average in ("macro", "micro", "weighted"):
            overall[f"avg_{name}_{average}"] = score(targets, predictions, average=average)
    return {name: float(value) for name, value in overall.items()}


def _curves(targets: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    precisions, recalls, _ = metrics.precision_recall_curve(targets, scores)
    recalls = recalls * targets.any()  # Without positives, scikit-learn's recall is 1 and ours is 0.
    fpr, tpr, _ = np.nan_to_num(metrics.roc_curve(targets, scores, drop_intermediate=False)).tolist()
    average = float(metrics.average_precision_score(targets, scores))
    return {
        "precision_recall_curve": {"precisions": precisions.tolist(), "recalls": recalls.tolist()},
        "roc_curve": {"false_positive_rate": fpr, "true_positive_rate": tpr},
        **dict.fromkeys(["roc_auc_macro", "roc_auc_micro"], roc_auc(scores, targets)),
        **{f"average_precision_{kind}": average for kind in ("macro", "micro", "samples")},
    }

import json

import numpy as np
import pytest
from sklearn import metrics

from rayapp.tabular.config.schema import read_config
from rayapp.tabular.evaluation.confusion import class_statistics
from rayapp.tabular.evaluation.metrics import compute_metrics
from tests.tables import config_of

(BINARY,) = read_config(config_of(["x:number"], ["y:binary"])).output_features


def binary_inputs(targets, scores):
    targets, scores = np.array(targets, np.int64), np.array(scores, np.float32)
    ones = np.ones(len(targets))
    predictions = (scores >= 0.5).astype(np.int64)
    return {"values": scores, "predictions": predictions, "targets": targets, "loss": ones, "terms": ones}


def test_binary_metrics_equal_scikit_learns_also_with_tied_scores():
    rng = np.random.default_rng(0)
    inputs = binary_inputs(rng.random(200) < 0.3, rng.random(200).round(1))
    labels = inputs["targets"], inputs["predictions"]
    expected = {
        "loss": 1,
        "roc_auc": metrics.roc_auc_score(inputs["targets"], inputs["values"]),
        "accuracy": metrics.accuracy_score(*labels),
        "precision": metrics.precision_score(*labels),
        "recall": metrics.recall_score(*labels),
        "specificity": metrics.recall_score(*labels, pos_label=0),
    }
    assert compute_metrics([BINARY], {"y": inputs})["y"] == pytest.approx(expected)
    positive = class_statistics(BINARY, {}, inputs)["per_class_stats"]["True"]
    assert positive["matthews_correlation_coefficient"] == pytest.approx(metrics.matthews_corrcoef(*labels))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", [0, 1])
def test_statistics_of_a_split_with_one_class_are_finite(label):
    found = class_statistics(BINARY, {}, binary_inputs([label] * 2, [0.1 + 0.7 * label, 0.2 + 0.7 * label]))
    json.dumps(found, allow_nan=False)
    assert (found["roc_auc_macro"], found["overall_stats"]["kappa_score"]) == (0.5, 0)
    assert found["precision_recall_curve"]["recalls"] == [label, label / 2, 0]

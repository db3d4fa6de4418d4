"""Turns a network's output into prediction columns, and into the arrays that metrics are computed from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayapp.data.permutation import scrambled
from rayapp.tabular.data.encoding import original_units
from rayapp.tabular.data.rows import Ragged, Rows, to_arrow
from rayapp.tabular.data.tokens import END, PAD

MetricInputs = dict[str, np.ndarray]
"""What one output's metrics are computed from: arrays with an entry for each row, in any order."""

_MOST_PROBABILITIES = 1 << 25
_SEPARATORS = {"characters": "", "comma": ",", "underscore": "_"}


def collect_metric_inputs(network: Any, rows: Rows, decoded: Any) -> dict[str, MetricInputs]:
    """The metric inputs of each output that has targets, for the rows that can be scored."""
    found = {}
    for feature in (one for one in network.outputs if one.name in rows.columns):
        output, targets = decoded[feature.name], rows.columns[feature.name]
        arrays = _compare(feature, network.metadata[feature.name], output, targets)
        arrays |= {"loss": _array(output.losses), "terms": network.decoders[feature.name].terms(targets)}
        found[feature.name] = {key: values[rows.scored] for key, values in arrays.items()}
    return found


def sample_probabilities(arrays: dict[str, MetricInputs], numbers: np.ndarray, rows: int) -> None:
    """Keep a sample of the class probabilities, which only roc_auc reads, if `rows` rows have too many."""
    for own in (one for one in arrays.values() if "sampled_targets" in one):
        if (step := -(-rows * own["values"].shape[1] // _MOST_PROBABILITIES)) > 1:
            kept = scrambled(numbers, 0) % np.uint64(step) == 0
            own |= {key: own[key][kept] for key in ("values", "sampled_targets")}


def concat_metric_inputs(parts: Sequence[dict[str, MetricInputs]]) -> dict[str, MetricInputs]:
    return {
        name: {key: np.concatenate([part[name][key] for part in parts]) for key in arrays}
        for name, arrays in parts[0].items()
    }


def prediction_table(network: Any, decoded: Any) -> pa.Table:
    columns: dict[str, pa.Array] = {}
    for feature in network.outputs:
        own = _prediction_columns(feature, network.metadata[feature.name], decoded[feature.name])
        columns |= {f"{feature.name}_{suffix}": column for suffix, column in own.items()}
    return pa.table(columns)


def _prediction_columns(feature: Any, metadata: dict[str, Any], output: Any) -> dict[str, pa.Array]:
    """One output's prediction columns, by the suffix of their names."""
    values = _array(output.values)
    if feature.type in ("number", "vector"):
        return {"predictions": to_arrow(original_units(values, feature, metadata))}
    if feature.type == "binary":
        labels, chosen = metadata.get("bool2str", [False, True]), values >= feature.threshold
        return _class_columns(labels, chosen.astype(np.int64), np.stack([1 - values, values], 1))
    if feature.type == "category":
        return _class_columns(metadata["idx2str"], values.argmax(1), values)
    if feature.type == "set":
        chosen = values >= feature.threshold
        return _list_columns(metadata["idx2str"], np.nonzero(chosen)[1], chosen, values)
    tokens = _array(output.tokens)
    chosen = (tokens != PAD) & (tokens != END)
    columns = _list_columns(metadata["idx2str"], tokens[chosen], chosen, values)
    columns["probability"] = pa.array(np.log(values).sum(1))
    if feature.type == "text":
        separator = _SEPARATORS.get(feature.preprocessing.tokenizer, " ")
        columns["response"] = pa.array(map(separator.join, columns["predictions"].to_pylist()), pa.string())
    return columns


def _class_columns(labels: list[Any], chosen: np.ndarray, probabilities: np.ndarray) -> dict[str, pa.Array]:
    return {
        "predictions": pa.array([labels[number] for number in chosen.tolist()]),
        "probabilities": to_arrow(probabilities),
        "probability": pa.array(probabilities.max(1)),
    } | {f"probabilities_{label}": pa.array(one) for label, one in zip(labels, probabilities.T, strict=True)}


def _list_columns(labels: list[str], ids: Any, chosen: np.ndarray, values: np.ndarray) -> dict[str, pa.Array]:
    """For each row, the labels and `values` where `chosen` is set. `ids` are those labels, end to end."""
    offsets = Ragged.of(ids, chosen.sum(1)).offsets
    texts = pa.array([labels[number] for number in ids.tolist()], pa.string())
    return {
        "predictions": pa.ListArray.from_arrays(offsets, texts),
        "probabilities": pa.ListArray.from_arrays(offsets, values[chosen]),
    }


def _compare(feature: Any, metadata: dict[str, Any], output: Any, targets: Any) -> MetricInputs:
    values = _array(output.values)
    if feature.type in ("number", "vector"):
        values, targets = (original_units(one, feature, metadata) for one in (values, targets))
        return {"values": values, "targets": targets}
    if feature.type == "binary":
        chosen = values >= feature.threshold
        return {"values": values, "predictions": chosen.astype(np.int64), "targets": targets.astype(np.int64)}
    if feature.type == "category":
        own, targets = values[np.arange(len(targets)), targets, None], targets.astype(np.int64)
        # Among equals the earlier class comes first, as it does for the prediction.
        ahead = (values > own) | ((values == own) & (np.arange(values.shape[1]) < targets[:, None]))
        labels = {"predictions": values.argmax(1), "targets": targets, "rank": ahead.sum(1)}
        return labels | {"values": values, "sampled_targets": targets}
    if feature.type == "set":
        chosen, given = values >= feature.threshold, targets.multi_hot(values.shape[1])
        union = (chosen | given).sum(1)
        return {"jaccard": np.where(union, (chosen & given).sum(1) / np.maximum(union, 1), 1)}
    tokens = _array(output.tokens)
    wanted = targets.padded(PAD, tokens.shape[1] + 1)[:, 1:]
    return {"right": ((tokens == wanted) & (wanted != PAD)).sum(1), "length": targets.lengths - 1}


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()

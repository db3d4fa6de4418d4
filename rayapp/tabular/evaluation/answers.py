"""What a network says of some rows: as columns for the user, and as the evidence that metrics are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayapp.data.order.permutation import scrambled
from rayapp.tabular.data.encoding import original_units
from rayapp.tabular.data.rows import Ragged, Rows, to_arrow
from rayapp.tabular.data.tokens import END, PAD

Evidence = dict[str, np.ndarray]
"""Of one output: arrays with an entry for each row, which can be joined in any order."""

_MOST_PROBABILITIES = 1 << 25


def evidence_of(
    network: Any, outputs: list[Any], metadata: Any, rows: Rows, decoded: Any
) -> dict[str, Evidence]:
    """Of the rows that are scored."""
    found = {}
    for feature in outputs:
        answer, truth = decoded[feature.name], rows.columns[feature.name]
        evidence = _compared(feature, metadata[feature.name], answer, truth) | {
            "loss": _array(answer.losses),
            "terms": network.decoders[feature.name].terms(truth),
        }
        found[feature.name] = {key: values[rows.scored] for key, values in evidence.items()}
    return found


def thinned(evidence: dict[str, Evidence], numbers: np.ndarray, rows: int) -> dict[str, Evidence]:
    """Of a split with that many rows. Only roc_auc needs every class's probability, and it gets a sample."""
    for own in evidence.values():
        if "classes" in own and (step := -(-rows * own["values"].shape[1] // _MOST_PROBABILITIES)) > 1:
            kept = scrambled(numbers, 0) % np.uint64(step) == 0
            own |= {key: own[key][kept] for key in ("values", "classes")}
    return evidence


def joined(parts: Sequence[dict[str, Evidence]]) -> dict[str, Evidence]:
    return {
        name: {key: np.concatenate([part[name][key] for part in parts]) for key in evidence}
        for name, evidence in parts[0].items()
    }


def columns_of(feature: Any, facts: dict[str, Any], answer: Any) -> dict[str, pa.Array]:
    """By the end of their names."""
    values = _array(answer.values)
    if feature.type in ("number", "vector"):
        return {"predictions": to_arrow(original_units(values, feature, facts))}
    if feature.type == "binary":
        labels, chosen = facts.get("bool2str", [False, True]), values >= feature.threshold
        return _of_classes(labels, chosen.astype(np.int64), np.stack([1 - values, values], 1))
    if feature.type == "category":
        return _of_classes(facts["idx2str"], values.argmax(1), values)
    if feature.type == "set":
        chosen = values >= feature.threshold
        return _of_lists(facts["idx2str"], Ragged.of(np.nonzero(chosen)[1], chosen.sum(1)), values[chosen])
    tokens = _array(answer.tokens)
    chosen = (tokens != PAD) & (tokens != END)
    columns = _of_lists(facts["idx2str"], Ragged.of(tokens[chosen], chosen.sum(1)), values[chosen])
    columns["probability"] = pa.array(np.log(values).sum(1))
    if feature.type == "text":
        glue = {"characters": "", "comma": ",", "underscore": "_"}.get(feature.preprocessing.tokenizer, " ")
        columns["response"] = pa.array(map(glue.join, columns["predictions"].to_pylist()), pa.string())
    return columns


def _of_classes(labels: list[Any], chosen: np.ndarray, probabilities: np.ndarray) -> dict[str, pa.Array]:
    return {
        "predictions": pa.array([labels[number] for number in chosen.tolist()]),
        "probabilities": to_arrow(probabilities),
        "probability": pa.array(probabilities.max(1)),
        **{
            f"probabilities_{label}": pa.array(probabilities[:, number])
            for number, label in enumerate(labels)
        },
    }


def _of_lists(labels: list[str], chosen: Ragged, probabilities: np.ndarray) -> dict[str, pa.Array]:
    texts, offsets = (
        pa.array([labels[number] for number in chosen.values.tolist()], pa.string()),
        chosen.offsets,
    )
    return {
        "predictions": pa.ListArray.from_arrays(offsets, texts),
        "probabilities": pa.ListArray.from_arrays(offsets, probabilities),
    }


def _compared(feature: Any, facts: dict[str, Any], answer: Any, truth: Any) -> Evidence:
    values = _array(answer.values)
    if feature.type in ("number", "vector"):
        return {
            "values": original_units(values, feature, facts),
            "truth": original_units(truth, feature, facts),
        }
    if feature.type == "binary":
        chosen = values >= feature.threshold
        return {"values": values, "chosen": chosen.astype(np.int64), "truth": truth.astype(np.int64)}
    if feature.type == "category":
        own, truth = values[np.arange(len(truth)), truth, None], truth.astype(np.int64)
        # Among equals the earlier class comes first, as it does for the prediction.
        ahead = (values > own) | ((values == own) & (np.arange(values.shape[1]) < truth[:, None]))
        return {
            "values": values,
            "classes": truth,
            "chosen": values.argmax(1),
            "truth": truth,
            "ahead": ahead.sum(1),
        }
    if feature.type == "set":
        chosen, given = values >= feature.threshold, truth.flags(values.shape[1])
        either = (chosen | given).sum(1)
        return {"jaccard": np.where(either, (chosen & given).sum(1) / np.maximum(either, 1), 1)}
    tokens = _array(answer.tokens)
    wanted = truth.padded(PAD, tokens.shape[1] + 1)[:, 1:]
    return {"right": ((tokens == wanted) & (wanted != PAD)).sum(1), "length": truth.lengths - 1}


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()

"""What is learnt of each feature from the data: vocabularies, lengths and the figures that normalise it."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError
from rayapp.tabular.config.features import UNKNOWN
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data import dates
from rayapp.tabular.data.cells import BINARY_WORDS, FALSE_WORDS, TRUE_WORDS
from rayapp.tabular.data.columns import Metadata, label_for
from rayapp.tabular.data.tokens import MARKERS, pretrained_ids, pretrained_tokenizer, tokens_of

_UNLABELLED = {"true", "false", "1", "1.0", "0", "0.0", "-1", "-1.0"}
_FIGURES = {"zscore": ("mean", "std"), "minmax": ("min", "max"), "iq": ("q1", "q2", "q3")}


class Census(NamedTuple):
    counts: Counter[Any]
    longest: int


def count_tokens(config: Config, table: pa.Table) -> dict[str, Census]:
    """Of some rows."""
    found = {}
    for feature in config.features:
        if feature.type not in ("number", "vector", "date"):
            cells, tokenizer = table[feature.name].to_pylist(), config.tokenizer_of(feature)
            rows: list[Any] = (
                pretrained_ids(cells, feature, tokenizer, None) if tokenizer else tokens_of(cells, feature)
            )
            found[feature.name] = Census(Counter(itertools.chain.from_iterable(rows)), max(map(len, rows)))
    return found


def describe(config: Config, table: pa.Table, parts: Iterable[dict[str, Census]]) -> Metadata:
    """`parts` are the counts of all the table's rows, in any order."""
    totals: dict[str, Census] = {}
    for name, part in itertools.chain.from_iterable(map(dict.items, parts)):
        counts, longest = totals.get(name, (Counter(), 0))
        counts.update(part.counts)
        totals[name] = Census(counts, max(longest, part.longest))
    return {
        one.name: _describe(one, table[one.name], totals.get(one.name), config) for one in config.features
    }


def require_fitting(config: Config, metadata: Any, origin: str) -> None:
    """Of metadata that was made for another run."""
    for feature in config.features:
        needed = {
            "number": _FIGURES.get(getattr(feature.preprocessing, "normalization", ""), ()),
            "binary": (),
            "vector": ("vector_size",),
            "date": ("mean", "std", "vector_size"),
            "sequence": ("idx2str", "max_sequence_length"),
            "text": ("idx2str", "max_sequence_length"),
        }.get(feature.type, ("idx2str",))
        facts = metadata.get(feature.name) if isinstance(metadata, dict) else None
        if not isinstance(facts, dict):
            raise UserError(f"{origin} does not describe the feature {feature.name!r}.")
        if lacking := [key for key in needed if facts.get(key) is None]:
            raise UserError(
                f"{origin} has no {lacking[0]!r} for the {feature.type} feature {feature.name!r}."
            )


def _describe(feature: Any, column: pa.ChunkedArray, census: Any, config: Config) -> dict[str, Any]:
    if feature.type == "number":
        return _figures(column.to_numpy(), feature.preprocessing.normalization)
    if feature.type == "vector":
        return {"vector_size": len(column[0])}
    if feature.type == "date":
        seconds = column.drop_null().to_numpy()
        return _figures(seconds if len(seconds) else np.zeros(1), "zscore") | {"vector_size": dates.WIDTH}
    if feature.type == "binary":
        return _truth_labels(feature, census.counts)
    limit = getattr(feature.preprocessing, "max_sequence_length", None) or census.longest + 2
    if name := config.tokenizer_of(feature):
        tokenizer = pretrained_tokenizer(name)
        spelling = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [spelling.get(number, f"<unused {number}>") for number in range(max(spelling) + 1)]
        counts = {tokens[number]: count for number, count in census.counts.items()}
        length = min(limit, census.longest, tokenizer.model_max_length)
        return _vocabulary(tokens, counts) | {"max_sequence_length": length}

    seen = sorted(census.counts, key=lambda token: (-census.counts[token], token))
    most = feature.preprocessing.most_common
    if feature.type == "category" and len(seen) <= most:
        if len(seen) < 2 and hasattr(feature, "decoder"):
            raise UserError(
                f"The category output {feature.name!r} needs two labels or more, and has only {seen[0]!r:.60}."
            )
        return _vocabulary(seen, census.counts)
    wrapped = feature.type in ("sequence", "text")
    first = MARKERS if wrapped else [UNKNOWN]
    facts = _vocabulary([*first, *[token for token in seen if token not in first][:most]], census.counts)
    return facts | {"max_sequence_length": min(limit, census.longest + 2)} if wrapped else facts


def _vocabulary(tokens: list[str], counts: dict[str, int]) -> dict[str, Any]:
    return {
        "idx2str": tokens,
        "str2idx": {token: number for number, token in enumerate(tokens)},
        "str2freq": {token: counts.get(token, 0) for token in tokens},
        "vocab_size": len(tokens),
    }


def _figures(numbers: np.ndarray, normalization: str | None) -> dict[str, float]:
    match normalization:
        case "zscore":
            figures = [numbers.mean(), numbers.std(ddof=1) if numbers.min() < numbers.max() else 0]
        case "minmax":
            figures = [numbers.min(), numbers.max()]
        case "iq":
            figures = list(np.percentile(numbers, [25, 50, 75]))
        case _:
            return {}
    return dict(zip(_FIGURES[normalization], map(float, figures), strict=True))


def _truth_labels(feature: Any, counts: Counter[str]) -> dict[str, Any]:
    """Nothing, if the cells spell true and false or are numbers."""
    labels = sorted(counts, key=lambda label: (-counts[label], label))
    if all(label.lower() in _UNLABELLED for label in labels):
        return {}
    facts: dict[str, Any] = {}
    if all(label.lower() in BINARY_WORDS for label in labels):
        truths = {label: label.lower() in TRUE_WORDS for label in labels}
    else:
        true = _true_label(feature, labels)
        truths = {
            label: label == true or (len(labels) > 2 and label.lower() in TRUE_WORDS) for label in labels
        }
        facts = {"fallback_true_label": true}
    names = [next((label for label in labels if truths[label] == side), str(side)) for side in (False, True)]
    return facts | {"str2bool": truths, "bool2str": names}


def _true_label(feature: Any, labels: list[str]) -> str:
    shown = ", ".join(repr(label[:40]) for label in labels[:5])
    if given := label_for(feature.preprocessing.fallback_true_label, labels):
        if given not in labels and len(labels) > 1:
            raise UserError(
                f"{feature.name}: fallback_true_label is {given!r}, but it has the labels {shown}."
            )
        return given
    if len(labels) > 2:
        raise UserError(
            f"The binary feature {feature.name!r} has {len(labels)} values, among them {shown}. "
            "Make it a category, or name the true one in preprocessing.fallback_true_label."
        )
    return min(
        labels, key=lambda label: (label.lower() not in TRUE_WORDS, label.lower() in FALSE_WORDS, label)
    )

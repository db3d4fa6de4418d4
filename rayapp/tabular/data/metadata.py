"""Computes each feature's metadata from the data: vocabularies, lengths and normalization statistics."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayapp.errors import UserError
from rayapp.tabular.config.features import NUMERIC_TYPES, UNKNOWN
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.cells import BINARY_WORDS, FALSE_WORDS, TRUE_WORDS, label_for
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.dates import ENCODED_WIDTH
from rayapp.tabular.data.tokens import SPECIAL_TOKENS, pretrained_ids, pretrained_tokenizer, tokenize

_PLAIN_BOOLEANS = {"true", "false", "1", "1.0", "0", "0.0", "-1", "-1.0"}
_STATISTICS: dict[str | None, dict[str, Callable[[np.ndarray], Any]]] = {
    "zscore": {"mean": np.mean, "std": lambda numbers: numbers.std(ddof=1) if np.ptp(numbers) else 0},
    "minmax": {"min": np.min, "max": np.max},
    "iq": {f"q{number}": functools.partial(np.percentile, q=25 * number) for number in (1, 2, 3)},
}
_REQUIRED_KEYS = {
    "vector": ("vector_size",),
    "date": ("mean", "std", "vector_size"),
    **dict.fromkeys(["category", "set", "bag"], ("idx2str",)),
    **dict.fromkeys(["sequence", "text"], ("idx2str", "max_sequence_length")),
}


class TokenCounts(NamedTuple):
    counts: Counter[Any]
    longest: int


def count_tokens(config: Config, table: pa.Table) -> dict[str, TokenCounts]:
    """Count the tokens of each text feature in one chunk of the table."""
    found = {}
    for feature in config.features:
        if feature.type not in NUMERIC_TYPES:
            cells, name = table[feature.name].to_pylist(), config.tokenizer_of(feature)
            rows: Any = pretrained_ids(cells, feature, name, None) if name else tokenize(cells, feature)
            counts = Counter(itertools.chain.from_iterable(rows))
            found[feature.name] = TokenCounts(counts, max(map(len, rows)))
    return found


def build_metadata(config: Config, table: pa.Table, parts: Iterable[dict[str, TokenCounts]]) -> Metadata:
    """`parts` are the results of `count_tokens` for all chunks of the table, in any order."""
    totals: dict[str, TokenCounts] = {}
    for name, part in itertools.chain.from_iterable(map(dict.items, parts)):
        counts, longest = totals.get(name, (Counter(), 0))
        counts.update(part.counts)
        totals[name] = TokenCounts(counts, max(longest, part.longest))
    return {one.name: _metadata_of(one, table, totals.get(one.name), config) for one in config.features}


def require_compatible_metadata(config: Config, metadata: Any, origin: str) -> None:
    """Check that metadata from another run has all that this config's features need."""
    for feature in config.features:
        normalization = feature.preprocessing.normalization if feature.type == "number" else None
        needed = _STATISTICS.get(normalization) or _REQUIRED_KEYS.get(feature.type, ())
        stored = metadata.get(feature.name) if isinstance(metadata, dict) else None
        if not isinstance(stored, dict):
            raise UserError(f"{origin} does not describe the feature {feature.name!r}.")
        if key := next((key for key in needed if stored.get(key) is None), None):
            raise UserError(f"{origin} has no {key!r} for the {feature.type} feature {feature.name!r}.")


def _metadata_of(feature: Any, table: pa.Table, tokens: Any, config: Config) -> dict[str, Any]:
    column = table[feature.name]
    if feature.type == "number":
        return _statistics(column.to_numpy(), feature.preprocessing.normalization)
    if feature.type == "vector":
        return {"vector_size": len(column[0])}
    if feature.type == "date":
        seconds = column.drop_null().to_numpy() if column.null_count < len(column) else np.zeros(1)
        return _statistics(seconds, "zscore") | {"vector_size": ENCODED_WIDTH}
    if feature.type == "binary":
        return _binary_metadata(feature, tokens.counts)
    limit = getattr(feature.preprocessing, "max_sequence_length", None) or tokens.longest + 2
    if name := config.tokenizer_of(feature):
        tokenizer = pretrained_tokenizer(name)
        spelling = {number: token for token, number in tokenizer.get_vocab().items()}
        names = [spelling.get(number, f"<unused {number}>") for number in range(max(spelling) + 1)]
        counts = {names[number]: count for number, count in tokens.counts.items()}
        length = min(limit, tokens.longest, tokenizer.model_max_length)
        return _vocabulary(names, counts) | {"max_sequence_length": length}

    seen = sorted(tokens.counts, key=lambda token: (-tokens.counts[token], token))
    most = feature.preprocessing.most_common
    if feature.type == "category" and len(seen) <= most:
        if len(seen) < 2 and hasattr(feature, "decoder"):
            cause = f"needs two labels or more, and has only {seen[0]!r:.60}"
            raise UserError(f"The category output {feature.name!r} {cause}.")
        return _vocabulary(seen, tokens.counts)
    is_sequence = feature.type in ("sequence", "text")
    first = SPECIAL_TOKENS if is_sequence else [UNKNOWN]
    vocabulary = _vocabulary([*first, *[token for token in seen if token not in first][:most]], tokens.counts)
    return vocabulary | {"max_sequence_length": min(limit, tokens.longest + 2)} if is_sequence else vocabulary


def _vocabulary(tokens: list[str], counts: dict[str, int]) -> dict[str, Any]:
    return {
        "idx2str": tokens,
        "str2idx": {token: number for number, token in enumerate(tokens)},
        "str2freq": {token: counts.get(token, 0) for token in tokens},
        "vocab_size": len(tokens),
    }


def _statistics(numbers: np.ndarray, normalization: str | None) -> dict[str, float]:
    return {name: float(compute(numbers)) for name, compute in _STATISTICS.get(normalization, {}).items()}


def _binary_metadata(feature: Any, counts: Counter[str]) -> dict[str, Any]:
    """Decide which labels are true. Cells that spell true and false, or are numbers, need no metadata."""
    labels = sorted(counts, key=lambda label: (-counts[label], label))
    if all(label.lower() in _PLAIN_BOOLEANS for label in labels):
        return {}
    truths = {label: label.lower() in TRUE_WORDS for label in labels}
    fallback = {}
    if not all(label.lower() in BINARY_WORDS for label in labels):
        true = fallback["fallback_true_label"] = _true_label(feature, labels)
        truths = {label: label == true or (len(labels) > 2 and truths[label]) for label in labels}
    names = [next((label for label in labels if truths[label] == side), str(side)) for side in (False, True)]
    return fallback | {"str2bool": truths, "bool2str": names}


def _true_label(feature: Any, labels: list[str]) -> str:
    shown = ", ".join(repr(label[:40]) for label in labels[:5])
    given = label_for(feature.preprocessing.fallback_true_label, labels)
    if given and given not in labels and len(labels) > 1:
        raise UserError(f"{feature.name}: fallback_true_label is {given!r}, but it has the labels {shown}.")
    if given:
        return given
    if len(labels) > 2:
        raise UserError(
            f"The binary feature {feature.name!r} has {len(labels)} values, among them {shown}. "
            "Make it a category, or name the true one in preprocessing.fallback_true_label."
        )
    return min(labels, key=lambda one: (one.lower() not in TRUE_WORDS, one.lower() in FALSE_WORDS, one))

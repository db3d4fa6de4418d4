"""The distribution of each signal that a source's rules look at, for the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.curate.rules import DECONTAMINATE, EMPTY, Rule
from rayapp.data.curate.signals import Signals, piece_key
from rayapp.data.read.pieces import Piece
from rayapp.data.shards.curation import Histogram

_BINS, _LABELS = 40, 12
_DOCUMENTS_OF_A_PIECE = 50_000
_ORDERS_OF_MAGNITUDE = 100
"""A count whose threshold is this far beyond its values gets bins of growing width."""


@dataclass(frozen=True)
class HistogramTask:
    pieces: Sequence[Piece]
    """An even sample of the source's."""
    rules: Sequence[Rule]
    folder: str

    @property
    def name(self) -> str:
        return storage.digest(
            "histograms", list(map(piece_key, self.pieces)), [one.identity for one in self.rules]
        )

    def run(self) -> list[dict[str, Any]]:
        by_signal: dict[str, list[Rule]] = {}
        for rule in (one for one in self.rules if one.name not in (DECONTAMINATE, EMPTY)):
            by_signal.setdefault(rule.signal, []).append(rule)
        values: dict[str, list[np.ndarray]] = {signal: [] for signal in by_signal}
        for signals in (Signals(piece, self.folder) for piece in self.pieces):
            for signal, rules in by_signal.items():
                values[signal].append(
                    rules[0].values(signals)[:: len(signals) // _DOCUMENTS_OF_A_PIECE + 1].copy()
                )
        return [
            asdict(_histogram(rules, np.concatenate(values[signal]))) for signal, rules in by_signal.items()
        ]


def _histogram(rules: list[Rule], values: np.ndarray) -> Histogram:
    signal = rules[0].signal
    if rules[0].on_text or values.dtype == bool:
        labels, counts = zip(*Counter(values.tolist()).most_common(_LABELS), strict=True)
        kept = rules[0].accepts(np.array(labels, values.dtype)).tolist()
        return Histogram(signal, [], list(counts), [], [f"{one!s:.40}" or "(none)" for one in labels], kept)
    bounds = (end for rule in rules for end in rule.bounds)
    thresholds, whole = sorted({float(one) for one in bounds if one is not None}), values.dtype.kind == "u"
    values = values[np.isfinite(values)].astype(float)
    ends = [*thresholds, *(np.quantile(values, [0.002, 0.998]) if len(values) else [0])]
    low, high = min(ends), max(ends)
    if whole and low >= 0 and high > _ORDERS_OF_MAGNITUDE * max(1, low):
        edges = np.unique(np.geomspace(max(1, low / 2), 2 * high, _BINS + 1).round())
    elif whole:
        step = (high - low) // _BINS + 1
        edges = np.arange(np.floor(low) - 0.5, high + step + 1, step)
    else:
        margin = (high - low or 1) / _BINS
        edges = np.linspace(low - margin * (low != 0), high + margin, _BINS + 1)
    counted, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
    return Histogram(signal, edges.tolist(), counted.tolist(), thresholds)

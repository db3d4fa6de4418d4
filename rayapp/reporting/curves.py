"""Reduce a metric to a few hundred points, so that a page's size does not grow with the run."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_POINTS = 400
_NEIGHBOURS = 10


class Curve(NamedTuple):
    steps: list[float]
    y: list[float]


def smoothed(points_N2: np.ndarray, limit: int = MAX_POINTS, keep_spikes: bool = False) -> Curve:
    """Average (step, value) pairs in at most `limit` groups of neighbours.

    With `keep_spikes`, the highest value and every spike are also points of their own.
    """
    size = -(-len(points_N2) // limit)  # One size, or the noise would seem to change where the size does.
    groups = np.array_split(points_N2, len(points_N2) // size)
    kept = np.array([group.mean(axis=0) for group in groups])
    if keep_spikes:
        peaks = np.array([group[group[:, 1].argmax()] for group in groups])
        rises = peaks[:, 1] - kept[:, 1]
        # Noise changes over a run, so a peak is compared with those of the groups around it.
        around = sliding_window_view(np.pad(rises, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
        factor = 2 + 6 / size  # For normal noise, about five standard deviations in a group of any size.
        is_spike = rises > factor * np.median(around, axis=1)
        is_spike[peaks[:, 1].argmax()] = rises[peaks[:, 1].argmax()] > 0
        kept = np.concatenate([kept, peaks[is_spike]])
    return Curve(*kept[kept[:, 0].argsort(kind="stable")].T.tolist())


def points_for(runs: int) -> int:
    """The more runs share a chart, the smoother each must be to be told from the others."""
    return min(MAX_POINTS, max(60, 4 * MAX_POINTS // runs))

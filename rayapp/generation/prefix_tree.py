"""Sequences of tokens as a tree, in which a beginning that several share is there once. N: nodes."""

import itertools
from collections.abc import Sequence

import numpy as np


def shared_lengths(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """How many tokens each sequence begins with as the one before it does."""
    lengths = np.zeros(len(sequences), np.int64)
    for number, (before, own) in enumerate(itertools.pairwise(sequences), 1):
        most = min(len(before), len(own))
        lengths[number] = np.append(before[:most] == own[:most], False).argmin()
    return lengths


class PrefixTree:
    """Its nodes are in depth-first order, so a node's descendants are those from it up to its end."""

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        order = sorted(range(len(sequences)), key=lambda number: sequences[number].astype(">u4").tobytes())
        ordered = [sequences[number] for number in order]
        shared = shared_lengths(ordered).tolist()
        self.ids_N = np.concatenate([one[start:] for one, start in zip(ordered, shared, strict=True)])
        self.positions_N = np.concatenate(
            [np.arange(start, len(one)) for one, start in zip(ordered, shared, strict=True)]
        )
        self.ends_N = np.empty(len(self.ids_N), np.int64)
        self.paths: list[np.ndarray] = [np.empty(0, np.int64)] * len(sequences)
        """The nodes of each sequence."""
        path, count = np.empty(0, np.int64), 0
        for number, one, start in zip(order, ordered, shared, strict=True):
            self.ends_N[path[start:]] = count
            self.paths[number] = path = np.concatenate(
                [path[:start], np.arange(count, count + len(one) - start)]
            )
            count += len(one) - start
        self.ends_N[path] = count

    def __len__(self) -> int:
        return len(self.ids_N)

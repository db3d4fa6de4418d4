"""Computes the tokens that several packed sequences begin with only once, forwards and backwards.

Every layer but attention works on each token alone, so it needs only the distinct ones. Attention gets them
copied back into whole sequences. N: the tokens of all rows, K: the distinct ones, S: sequences.
"""

import numpy as np

from rayapp.generation.prefix_tree import shared_lengths
from rayapp.objectives.packing import Inputs, SharedTokens


def with_shared_prefixes(inputs: Inputs, starts_S: np.ndarray, lengths_S: np.ndarray) -> Inputs:
    """One row of the distinct tokens, without padding. `inputs` must be attended to by segments."""
    ids_N, source_N = inputs.ids_BT.ravel(), np.full(inputs.ids_BT.size, -1)
    sequences = [ids_N[start : start + length] for start, length in zip(starts_S, lengths_S, strict=True)]
    # In sorted order, no earlier sequence shares more with one than its neighbour does.
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tolist())
    shared_S, previous = shared_lengths([sequences[number] for number in order]), 0
    for start, length, shared in zip(starts_S[order], lengths_S[order], shared_S, strict=True):
        source_N[start : start + length] = np.arange(start, start + length)
        source_N[start : start + shared] = source_N[previous : previous + shared]
        previous = start
    source_N[source_N < 0] = source_N[starts_S[0]]  # Padding is a segment whose output nothing reads.
    kept_K, place_N = np.unique(source_N, return_inverse=True)

    def distinct(values_BT: np.ndarray) -> np.ndarray:
        return values_BT.ravel()[kept_K][None]

    return Inputs(
        distinct(inputs.ids_BT),
        distinct(inputs.real_BT),
        distinct(inputs.lengths_BT),
        {"position_ids": distinct(inputs.options["position_ids"])},
        inputs.segments,
        SharedTokens(kept_K, place_N),
    )

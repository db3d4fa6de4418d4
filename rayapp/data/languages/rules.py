"""The rule of each language, by name."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.random import Generator

from rayapp.data.languages import hops
from rayapp.errors import UserError
from rayapp.recipe import Data
from rayapp.recipe.functions import load_function

RULES = 1
"""Part of a shard's name. It must change whenever the same sentence would give other tokens."""
REVERSE_MARKER = "🅁"
_LONGEST_SHUFFLED = 350

Rule = Callable[[list[int], Generator, list[int]], list[int] | None]
"""Takes a sentence's ids, a generator and the markers' ids. Returns new ids, or None to drop the sentence."""


class Language(NamedTuple):
    rule: Rule | None = None
    """None for a hop language, which works on words."""
    markers: tuple[str, ...] = ()
    running_seed: int | None = None
    """The seed of a generator whose state carries over from sentence to sentence."""
    longest: float = float("inf")
    tokens_hopped: int | None = None
    """None if it hops words."""


def language(name: str) -> Language:
    if ":" not in name:
        return _BUILT_IN[name]
    function = load_function(name, "perturbation")
    markers = getattr(function, "markers", ())
    if not isinstance(markers, list | tuple) or not all(isinstance(m, str) and m.strip() for m in markers):
        raise UserError(f"The markers of {name} should be a list of texts, not {markers!r:.60}.")
    return Language(function, tuple(markers))


def identity(name: str) -> list[object]:
    """Part of a shard's name. It covers a user's file, so that a change there makes new shards."""
    module = inspect.getmodule(language(name).rule) if ":" in name else None
    file = getattr(module, "__file__", None)
    return [name, RULES, file and xxhash.xxh3_128_hexdigest(Path(file).read_bytes())]


def markers_of(data: Data) -> list[str]:
    names = (source.perturbation for source in data.sources.values())
    wanted = [*data.markers, *(marker for name in names if name for marker in language(name).markers)]
    return list(dict.fromkeys([*(one for one in (REVERSE_MARKER, *hops.MARKERS) if one in wanted), *wanted]))


@functools.lru_cache(maxsize=4096)
def _fixed_order(seed: int, length: int) -> list[int]:
    return np.random.default_rng(seed).permutation(length).tolist()


def _in_windows(seed: int, width: int | None = None) -> Rule:
    def rule(ids: list[int], *_: object) -> list[int]:
        windows = [ids[start : start + width] for start in range(0, len(ids), width)] if width else [ids]
        return [window[place] for window in windows for place in _fixed_order(seed, len(window))]

    return rule


def _shuffled(ids: list[int], generator: Generator, _: list[int]) -> list[int]:
    generator.shuffle(ids)
    return ids


def _reverse(arrange: Callable[[list[int], list[int], list[int]], list[int]]) -> Language:
    def rule(ids: list[int], generator: Generator, marker: list[int]) -> list[int]:
        place = int(generator.integers(len(ids) + 1))  # The draw of `choice`, in a third of its time.
        return arrange(ids[:place], marker, ids[place:])

    return Language(rule, (REVERSE_MARKER,), running_seed=21)


def _shuffle(rule: Rule, running_seed: int | None = None) -> Language:
    return Language(rule, (), running_seed, _LONGEST_SHUFFLED)


_BUILT_IN = {
    "shuffle_control": _shuffle(lambda ids, *_: ids),
    "shuffle_nondeterministic": _shuffle(_shuffled, running_seed=0),
    **{f"shuffle_deterministic{seed}": _shuffle(_in_windows(seed)) for seed in (21, 57, 84)},
    **{f"shuffle_local{width}": _shuffle(_in_windows(0, width)) for width in (3, 5, 10)},
    "shuffle_even_odd": _shuffle(lambda ids, *_: ids[::2] + ids[1::2]),
    "reverse_control": _reverse(lambda before, marker, after: before + marker + after),
    "reverse_partial": _reverse(lambda before, marker, after: before + marker + after[::-1]),
    "reverse_full": _reverse(lambda before, marker, after: (before + marker + after)[::-1]),
    "hop_control": Language(markers=hops.MARKERS, tokens_hopped=0),
    "hop_tokens4": Language(markers=hops.MARKERS, tokens_hopped=4),
    "hop_words4": Language(markers=hops.MARKERS),
}

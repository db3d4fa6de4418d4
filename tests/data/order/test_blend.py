import itertools
import math
import random
from collections import Counter

import pytest

from rayapp.data.order.blend import Blend


def random_phases(rng):
    names = [f"s{n}" for n in range(rng.randint(1, 12))]
    starts = [0, *sorted(rng.sample(range(1, 300), rng.randint(0, 3)))]
    choices = [0, 1, 2, 7, 0.1, 0.003, 1000]
    return {start: {name: rng.choice(choices) for name in names} | {rng.choice(names): 1} for start in starts}


@pytest.mark.parametrize("seed", range(30))
def test_sources_are_read_in_sequence_and_stay_near_their_share(seed):
    phases = random_phases(random.Random(seed))
    blend, taken = Blend(phases, seed), Counter()
    for start, end in itertools.pairwise([*phases, 400]):
        weights, at_start = phases[start], taken.copy()
        for row in range(start, end):
            assert blend.counts(row) == taken
            name, index = blend.locate(row)
            assert index == taken[name]
            assert weights[name] > 0
            taken[name] += 1
        for name, weight in weights.items():
            due = (end - start) * weight / sum(weights.values())
            assert abs(taken[name] - at_start[name] - due) <= math.ceil(math.log2(len(weights))) + 1e-9


def test_only_the_proportions_matter():
    plain = Blend({0: {"a": 3, "b": 1}}, 0)
    reworded = Blend({0: {"b": 0.25, "unused": 0, "a": 0.75}, 7: {"a": 6, "b": 2}}, 0)
    assert [plain.locate(row) for row in range(50)] == [reworded.locate(row) for row in range(50)]


def test_a_later_phase_leaves_earlier_rows_alone():
    first = {0: {"a": 1, "b": 2}}
    short, long = Blend(first, 0), Blend(first | {40: {"a": 9, "c": 1}}, 0)
    assert [short.locate(row) for row in range(40)] == [long.locate(row) for row in range(40)]


def test_short_phases_do_not_starve_a_small_source():
    phases = {start: {"a": 1, "b": 99 + start % 20} for start in range(0, 10_000, 10)}
    assert 65 < Blend(phases, 0).counts(10_000)["a"] < 130


def test_counts_are_exact_far_beyond_floating_point():
    assert Blend({0: {"a": 1, "b": 2}}, 0).counts(3 * 10**30) == {"a": 10**30, "b": 2 * 10**30}

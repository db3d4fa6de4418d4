import random
from collections import Counter

from rayapp.data.permutation import key_of, permute


def test_every_size_and_key_gives_a_bijection():
    rng = random.Random(0)
    for size in [*range(1, 70), 255, 256, 257, 1025, *(rng.randrange(5000) + 1 for _ in range(10))]:
        key = rng.getrandbits(64)
        assert sorted(permute(position, size, key) for position in range(size)) == list(range(size))


def test_sizes_past_64_bits_stay_in_range_without_collisions():
    size = 10**21
    images = {permute(position, size, 1) for position in range(2000)}
    assert len(images) == 2000
    assert size / 2 < max(images) < size


def test_each_item_lands_everywhere_about_equally_often():
    landed = Counter(permute(0, 5, key_of(seed)) for seed in range(2000))
    assert all(330 < landed[place] < 470 for place in range(5))


def test_neighbours_are_scattered():
    order = [permute(position, 10_000, key_of(0)) for position in range(1001)]
    mean_gap = sum(abs(order[n + 1] - order[n]) for n in range(1000)) / 1000
    assert 3000 < mean_gap < 3700  # A third of the size, for a uniform shuffle.


def test_neighbouring_seeds_share_no_epoch():
    shuffles = {
        tuple(permute(n, 50, key_of(seed, "a", epoch)) for n in range(50))
        for seed in range(5)
        for epoch in range(5)
    }
    assert len(shuffles) == 25

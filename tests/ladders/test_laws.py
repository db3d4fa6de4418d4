import itertools
import math

import numpy as np
import pytest

from benchmarks.scaling import PUBLISHED, published_loss
from rayapp.ladders import cautions
from rayapp.ladders.laws import LossLaw, RateLaw, supports_loss_law
from rayapp.ladders.rungs import Rung, best_rate

N, D = np.array(list(itertools.product(np.geomspace(7e7, 2e9, 5), np.geomspace(5e9, 4e10, 4)))).T


def test_the_published_law_is_recovered_from_its_points():
    law = LossLaw.fit(N, D, published_loss(N, D), resamples=0)
    assert {name: one.value for name, one in law.coefficients.items()} == pytest.approx(PUBLISHED, rel=0.01)


def test_noise_and_an_outlier_leave_the_prediction_close_and_within_its_interval():
    losses = published_loss(N, D) * np.random.default_rng(0).lognormal(0, 0.003, len(N))
    losses[6] *= 1.2
    law = LossLaw.fit(N, D, losses, resamples=30)
    predicted, true = law.predict(4e9, 8e10), published_loss(4e9, 8e10)
    assert predicted.value == pytest.approx(true, rel=0.01) and predicted.low < true < predicted.high
    assert "misses a rung by" in next(cautions.fit_warnings(law, None, 0.0))


def test_the_backtest_finds_a_largest_rung_that_leaves_the_law():
    losses = published_loss(N, D)
    losses[-1] *= 1.1
    rungs = [Rung(0, 0, n, d, 6 * n * d, loss, 0.01, None) for n, d, loss in zip(N, D, losses, strict=True)]
    assert cautions.backtest(rungs) == pytest.approx(1 / 1.1 - 1, abs=1e-3)
    assert cautions.backtest(rungs[:9]) is None


def test_a_loss_law_needs_three_sizes_and_three_lengths():
    assert supports_loss_law(list(N[:12]), list(D[:12]))
    assert not supports_loss_law(list(N[:8]), list(D[:8]))


def test_the_law_of_rates_is_recovered_unless_its_points_have_one_size():
    rates = 2 * N**-0.3 * D**-0.1
    noises = np.random.default_rng(0).lognormal(0, 0.05, (200, len(N)))
    laws = [RateLaw.fit(N, D, rates * noise) for noise in noises]
    for name, true in {"c": 2, "a": -0.3, "b": -0.1}.items():
        intervals = [law.coefficients[name] for law in laws]
        assert 0.9 < np.mean([one.low < true < one.high for one in intervals]) < 0.99
    assert RateLaw.fit(N, D, rates).predict(4e9, 8e10).value == pytest.approx(2 * 4e9**-0.3 * 8e10**-0.1)
    assert RateLaw.fit(np.full(len(D), 1e8), D, rates) is None


def test_the_best_rate_is_interpolated_only_between_finite_losses():
    rates = [1e-3, 2e-3, 4e-3]
    assert best_rate(rates, [math.log(one / 2.5e-3) ** 2 for one in rates]) == (pytest.approx(2.5e-3), None)
    assert best_rate(rates, [3, 2, math.inf]) == (2e-3, None)
    assert best_rate(rates, [3, 2, 1]) == (4e-3, "highest")
    assert best_rate(rates, [1, 1, 1]) == (1e-3, "lowest")

import numpy as np
import pytest

from rayapp.reporting.curves import smoothed


@pytest.mark.parametrize("steps", [150, 1_000, 200_000])
def test_spikes_keep_their_step_and_height_and_noise_is_averaged(steps):
    x = np.arange(1, steps + 1)
    y = 3 + 2 * np.exp(-5 * x / steps) + np.random.default_rng(0).normal(0, 0.05, steps)
    spikes = {steps // 2: 3.8, steps * 3 // 4: 400.0, steps: 3.7}  # The lower ones are below the first steps.
    for step, value in spikes.items():
        y[step - 1] = value
    curve = smoothed(np.column_stack([x, y]), 80, keep_spikes=True)
    assert spikes.items() <= set(zip(*curve, strict=True))
    assert curve.steps == sorted(curve.steps) and len(curve.steps) < 90


def test_a_short_curve_stays_as_it_is():
    assert smoothed(np.array([[1.0, 5.0]]), keep_spikes=True) == ([1], [5])
    assert smoothed(np.array([[1.0, 5.0], [2.0, 9.0]]), keep_spikes=True) == ([1, 2], [5, 9])

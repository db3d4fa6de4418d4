import pytest

from rayapp.recipe import Train
from rayapp.recipe.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {1: 0.05, 20: 1, 40: 0.86820, 60: 0.55, 100: 0.1}),
        ("linear", {1: 0.05, 20: 1, 40: 0.775, 60: 0.55, 100: 0.1}),
        ("constant_then_decay", {1: 0.05, 20: 1, 80: 1, 90: 0.55, 100: 0.1}),
    ],
)
def test_shapes(schedule, expected):
    train = Train(schedule=schedule, learning_rate=1, warmup_steps=20)
    assert {step: learning_rate(train, step, 100) for step in expected} == pytest.approx(expected, abs=1e-5)


def test_the_default_warm_up_is_a_tenth_up_to_100_steps():
    train = Train(learning_rate=1)
    assert (learning_rate(train, 1, 50), learning_rate(train, 1, 10**6)) == (0.2, 0.01)

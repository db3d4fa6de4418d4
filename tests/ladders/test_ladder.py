import itertools
import math

import numpy as np
import pytest

from benchmarks.scaling import PUBLISHED, published_loss
from rayapp import UserError
from rayapp.ladders import cautions
from rayapp.ladders.budget import allocate, budget_flops
from rayapp.ladders.ladder import RATE, STEPS, Ladder
from rayapp.ladders.laws import LossLaw
from rayapp.ladders.rungs import Rung, rungs_of
from rayapp.ladders.sampler import LadderSampler
from rayapp.models.config import load_config
from rayapp.models.resizing import Resizer
from rayapp.recipe import Draft
from rayapp.recipe.scaling import Scaling
from rayapp.sweeps.folder import Trial
from tests.helpers import GPT2, LLAMA, MIXTRAL

LARGE = LLAMA | {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4}


def ladder_of(architecture=LARGE, **sections):
    data = {"sources": {"a": "a.txt"}, "sequence_length": 64}
    draft = Draft.read({"model": {"architecture": architecture}, "data": data} | sections)
    return Ladder(draft, Resizer(draft.check().model, scale_depth=True), 1000, None)


def test_a_plain_recipe_is_the_largest_rung():
    ladder = ladder_of()
    assert (ladder.widths, ladder.lengths) == ([256, 384, 512, 768, 1024], [125, 250, 500, 1000])
    assert ladder.rates == [1.5e-3, 3e-3, 6e-3]
    assert ladder.recipe({ladder.width_key: 1024}).model.architecture == LARGE
    half = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8}
    half |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    assert ladder.recipe({ladder.width_key: 512}).model.architecture == LARGE | half
    assert ladder_of(train={"warmup_steps": 150}).lengths[0] == 300


@pytest.mark.parametrize("architecture", [LLAMA, GPT2, MIXTRAL], ids=lambda one: one["model_type"])
def test_each_family_is_resized_under_its_own_names(architecture):
    ladder = ladder_of(architecture)
    configs = [load_config(ladder.recipe({ladder.width_key: width})) for width in ladder.widths]
    assert [(one.hidden_size, one.num_hidden_layers) for one in configs] == [
        (8, 1),
        (16, 1),
        (24, 2),
        (32, 2),
    ]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"scaling": {"widths": [256, 512]}}, "needs 3 different 'widths'"),
        ({"scaling": {"tokens": [1, 2, 3]}}, "needs 3 different scaling.tokens"),
        ({"scaling": {"gpu_hours": 1}}, "need a card"),
        ({"scaling": {"tokens": ["20K", "40K", "80K"]}, "train": {"warmup_steps": 50}}, "the shortest rung"),
    ],
)
def test_a_ladder_that_cannot_be_fitted_is_refused(sections, message):
    with pytest.raises(UserError, match=message):
        ladder_of(**sections)


def test_lengths_run_in_turn_and_rates_are_added_until_the_best_is_between_two():
    ladder, trials = ladder_of(scaling={"widths": [256, 512, 1024]}), []
    best = {256: 1.0, 512: 3e-3, 1024: 1.4e-3}
    sampler = LadderSampler(ladder, trials)
    assert (len(sampler.ready), sampler.left) == (9, 36)
    while sampler.ready:
        trials.append(trial := Trial(len(trials), values := sampler.sample(trials)))
        width = values[ladder.width_key]
        sampler.update(trials)
        assert not any(one | {STEPS: 0} == values | {STEPS: 0} for one in sampler.ready)
        trial.status, trial.score = "completed", math.log(values[RATE] / best[width]) ** 2
        trial.parameters, trial.tokens, trial.flops_per_token = width, values[STEPS], 1.0
        sampler.update(trials)
    assert (sampler.left, len(trials)) == (0, 4 * (5 + 3 + 4))
    rungs = rungs_of(ladder, trials)
    found = {(one.width, round(one.learning_rate, 6), one.edge) for one in rungs}
    assert found == {(256, 0.024, "highest"), (512, 3e-3, None), (1024, 1.4e-3, None)}
    assert "On 4 of 12 rungs the best learning rate is the highest" in next(
        cautions.trial_warnings(ladder, trials, rungs)
    )


def allocated(flops):
    def size_of(width):
        return width**3 // 5, 6 * (width**3 // 5)

    points = [(size_of(width)[0], d) for width, d in itertools.product([256, 512, 1024], [1e9, 2e9, 4e9])]
    rungs = [Rung(0, 0, n, d, 6 * n * d, published_loss(n, d), 0.01, None) for n, d in points]
    law = LossLaw.fit(*np.transpose(points), [one.loss for one in rungs], resamples=0)
    return allocate(ladder_of(scaling={"flops": flops}), rungs, law, None, size_of), rungs


def test_a_budget_is_spent_as_the_closed_form_says():
    (run, rungs), (_, a, b, alpha, beta) = allocated(1e21), PUBLISHED.values()
    optimal = (alpha * a / (beta * b)) ** (1 / (alpha + beta)) * (1e21 / 6) ** (beta / (alpha + beta))
    assert run.parameters.value == pytest.approx(optimal, rel=0.15)
    assert 0.9999e21 < run.flops <= 1e21
    assert "194 times the FLOPs" in next(cautions.allocation_warnings(run, rungs))


@pytest.mark.parametrize(("flops", "message"), [(1e23, "times the largest rung"), (1e9, "the smallest rung")])
def test_a_budget_far_from_the_ladder_is_refused(flops, message):
    with pytest.raises(UserError, match=message):
        allocated(flops)


def test_gpu_hours_become_flops_by_the_data_sheet():
    assert budget_flops(Scaling(gpu_hours=2, gpu="h100", share_of_peak=0.5)) == pytest.approx(3600 * 989e12)
    with pytest.raises(UserError, match="speed of 'T4' is unknown"):
        budget_flops(Scaling(gpu_hours=2, gpu="T4"))

"""`cluster.parallelism: auto`: ranks the layouts by a rough time for a step, and traces the best until one stays the best."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.experts import experts_per_token
from rayapp.recipe import Recipe
from rayapp.recipe.model import OWN_ATTENTIONS
from rayapp.training.cards import GIB
from rayapp.training.planning.estimate import Choice, Estimate
from rayapp.training.planning.estimator import MemoryEstimator, dtype_on
from rayapp.training.planning.target import Target
from rayapp.training.planning.traffic import activation_traffic, weight_traffic
from rayapp.training.planning.upper_bound import micro_batch_sizes

# None of these is measured. They only rank the layouts.
_FLOPS = {"cpu": 5e10, "cuda": 4e14}
_BYTES_A_SECOND = {"cpu": (2e9, 1e9), "cuda": (2e11, 2.5e10)}
"""Within a node, and between nodes."""
_WORK: dict[bool | str, float] = {False: 1.0, "selective": 1.1, True: 4 / 3}
_WORK_FOR_EACH_DIVISION = 1.1
_UNHIDDEN_SHARE = 0.25
"""Of the traffic of weights and gradients, which mostly runs beside the computation."""
_MAX_TRACES = 8
_SURELY_KEPT = 0.8
"""Of the products' inputs and outputs, some of which are the same tensor."""


def choose(
    estimator: MemoryEstimator, recipe: Recipe, target: Target, max_micro_batch: int | None
) -> Estimate:
    """Returns the estimate of the fastest layout that fits, or else of the one that comes nearest.

    A layout's time assumes the largest micro-batch that could fit, until its trace tells the real one.
    """
    recipes = {one: one.applied_to(recipe) for one in _candidates(estimator, recipe, target)}
    least = {one: _least_bytes(estimator, recipes[one], target) for one in recipes}
    room, seconds = target.available_bytes(recipe, 0), {}
    for choice, (state, row) in least.items():
        if (rows := int(min((room - state) // row, max_micro_batch or math.inf))) >= 1:
            seconds[choice] = _seconds(estimator, recipes[choice], target, rows)
    traced: dict[Choice, Estimate] = {}
    while seconds and (best := min(seconds, key=seconds.__getitem__)) not in traced:
        if len(traced) < _MAX_TRACES:
            traced[best] = estimator.estimate(recipes[best], target, max_micro_batch)
        # A step that fails when it is divided would fail on the workers too.
        failed = best not in traced or (
            traced[best].trace_error and target.layout(recipes[best]).divides_model
        )
        if not failed and traced[best].fits:
            seconds[best] = _seconds(estimator, recipes[best], target, traced[best].micro_batch_size)
        else:
            del seconds[best]
    if not seconds:
        best = min(least, key=lambda one: sum(least[one]))
    found = traced.get(best) or estimator.estimate(recipes[best], target, max_micro_batch)
    needs = f"{found.peak_bytes / GIB:,.1f} of {found.available_bytes / GIB:,.1f} GiB"
    reason = (
        f"it should be the fastest that fits {target}, in {needs}"
        if found.fits
        else f"no layout fits {target}, and this one, the leanest, needs {needs}"
    )
    return replace(found, choice=replace(best, reason=reason))


def _candidates(estimator: MemoryEstimator, recipe: Recipe, target: Target) -> Iterator[Choice]:
    """Degrees that the recipe states are kept, and so is at least its activation checkpointing."""
    plan, given, workers = estimator.plan(recipe), recipe.cluster.degrees, target.workers
    most = {
        "tensor_parallel": 1 if recipe.train.spec.samples else target.hybrid_shards,
        "context_parallel": workers
        if recipe.model.attention in OWN_ATTENTIONS and not recipe.train.spec.samples
        else 1,
        "expert_parallel": workers,
    }
    most = dict.fromkeys(most, 1) if recipe.train.teacher else most
    options = [
        [given[key]]
        if given[key] > 1 and workers > 1
        else [n for n in range(1, most[key] + 1) if most[key] % n == 0]
        for key in given
    ]
    modes = list(_WORK)[list(_WORK).index(recipe.train.activation_checkpointing) :]
    modes = modes if estimator.meta_model(recipe).supports_gradient_checkpointing else modes[:1]
    kinds = ["ddp", *["hybrid"] * (1 < target.hybrid_shards < workers), *["fsdp"] * (workers > 1)]
    problems = []
    for tensor, context, expert in itertools.product(*options):
        degrees = tuple(zip(given, (tensor, context, expert), strict=True))
        if workers % (tensor * context):
            continue
        layout = target.layout(Choice((("parallelism", "ddp"), *degrees), False).applied_to(recipe))
        problems.append(plan.problem(layout))
        for kind, mode in () if problems[-1] else itertools.product(kinds, modes):
            yield Choice((("parallelism", kind), *degrees), mode)
    if all(problems):
        raise UserError(problems[0])


def _seconds(estimator: MemoryEstimator, recipe: Recipe, target: Target, micro_batch: int) -> float:
    model, layout, rows = estimator.meta_model(recipe), target.layout(recipe), target.rows(recipe)
    itemsize, tokens = dtype_on(target, recipe).itemsize, rows * recipe.tokens_per_row / layout.context
    micro_batches = -(-rows // min(micro_batch, micro_batch_sizes(recipe, target, None, None)[-1]))
    sent = weight_traffic(estimator.weights(recipe, target), layout, itemsize, micro_batches)
    sent.update(activation_traffic(model, estimator.plan(recipe), layout, recipe, itemsize))
    spans = {
        "shards": max(map(layout.holders, layout.parts)),
        "replicas": layout.workers,
        "tensor": layout.tensor,
        "context": layout.row_workers,
        "expert": layout.expert,
    }
    within, between = _BYTES_A_SECOND[target.device_type]
    seconds = {
        name: sent[name] / (between if target.hybrid_shards % span else within)
        for name, span in spans.items()
    }
    work = _WORK[recipe.train.activation_checkpointing] * _WORK_FOR_EACH_DIVISION ** sum(
        degree > 1 for degree in recipe.cluster.degrees.values()
    )
    flops = tokens / layout.tensor * estimator.flops_per_token(recipe)
    computing, hidden = (
        work * flops / _FLOPS[target.device_type],
        seconds.pop("shards") + seconds.pop("replicas"),
    )
    return max(computing, hidden) + _UNHIDDEN_SHARE * min(computing, hidden) + sum(seconds.values())


def _least_bytes(estimator: MemoryEstimator, recipe: Recipe, target: Target) -> tuple[int, float]:
    """The weights with their state, and about the least that the blocks keep of one row."""
    model, layout = estimator.meta_model(recipe), target.layout(recipe)
    mode, chosen = recipe.train.activation_checkpointing, experts_per_token(model.config)
    values = float(len(build.blocks(model)) * model.get_input_embeddings().weight.shape[1])
    for one in estimator.weights(recipe, target) if mode is not True else ():
        if one.matrix and len(one.shape) > 2:
            values += _SURELY_KEPT * chosen * min(one.shape[1:]) / layout.tensor
        elif one.matrix:  # `selective` keeps a product's output, and a frozen weight needs no input.
            kept = one.shape[0] + one.shape[1] * (one.trained and not mode)
            values += _SURELY_KEPT * kept / layout.parts[one.kind]
    row = values * dtype_on(target, recipe).itemsize * recipe.tokens_per_row / layout.context
    return sum(estimator.model_state(recipe, target).values()), row

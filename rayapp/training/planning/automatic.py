"""`cluster.parallelism: auto`: ranks the layouts by a rough time for a step, and traces them until one fits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rayapp.errors import UserError
from rayapp.models import build
from rayapp.models.counting import flops_per_token
from rayapp.recipe import Recipe
from rayapp.recipe.model import OWN_ATTENTIONS
from rayapp.training.cards import GIB
from rayapp.training.planning.estimate import Choice, Estimate
from rayapp.training.planning.estimator import MemoryEstimator, dtype_on
from rayapp.training.planning.target import Target
from rayapp.training.planning.traffic import activation_traffic, weight_traffic

# None of these is measured. They only rank the layouts.
_FLOPS = {"cpu": 5e10, "cuda": 4e14}
_BYTES_A_SECOND = {"cpu": (2e9, 1e9), "cuda": (2e11, 2.5e10)}
"""Within a node, and between nodes."""
_WORK = {False: 1.0, "selective": 1.1, True: 4 / 3}
_WORK_FOR_EACH_DIVISION = 1.1
_UNHIDDEN_SHARE = 0.25
"""Of the traffic of weights and gradients, which mostly runs beside the computation."""
_MICRO_BATCH_TOKENS = 16384
_MAX_TRACES = 8


def choose(
    estimator: MemoryEstimator, recipe: Recipe, target: Target, max_micro_batch: int | None
) -> Estimate:
    """Returns the estimate of the first layout that fits, or else of the one that comes nearest."""
    candidates = {one: one.applied_to(recipe) for one in _candidates(estimator, recipe, target)}
    ranked = sorted(candidates, key=lambda one: _seconds(estimator, candidates[one], target))
    least = {one: _least_bytes(estimator, candidates[one], target) for one in ranked}
    leanest, tried = min(ranked, key=least.__getitem__), dict[Choice, Estimate]()
    room = target.available_bytes(recipe, 0)
    for choice in ranked:
        # The bounds of one mode of checkpointing fall short of the trace by similar amounts.
        failed = (
            least[one] for one in tried if one.activation_checkpointing == choice.activation_checkpointing
        )
        if least[choice] >= min([room, *failed]):
            continue
        if len(tried) == _MAX_TRACES:
            break
        found = tried[choice] = estimator.estimate(candidates[choice], target, max_micro_batch)
        if found.fits:
            return _explained(found, choice, ranked.index(choice), target)
    found = tried.get(leanest) or estimator.estimate(candidates[leanest], target, max_micro_batch)
    return _explained(found, leanest, ranked.index(leanest), target)


def _explained(found: Estimate, choice: Choice, faster: int, target: Target) -> Estimate:
    needs = f"needs {found.peak_bytes / GIB:,.1f} of {found.available_bytes / GIB:,.1f} GiB"
    if not found.fits:
        reason = f"no layout fits {target}, and this one, the leanest, {needs}"
    elif faster:
        reason = f"on {target} it {needs}, and the {faster} that should be faster seem too large"
    else:
        reason = f"on {target} it should be the fastest, and {needs}"
    return replace(found, choice=replace(choice, reason=reason))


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


def _seconds(estimator: MemoryEstimator, recipe: Recipe, target: Target) -> float:
    model, layout, rows = estimator.meta_model(recipe), target.layout(recipe), target.rows(recipe)
    itemsize, tokens = dtype_on(target, recipe).itemsize, rows * recipe.tokens_per_row / layout.context
    micro_batches = min(rows, -int(-tokens // _MICRO_BATCH_TOKENS))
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
    flops = tokens / layout.tensor * flops_per_token(model, recipe.data.sequence_length)
    computing, hidden = (
        work * flops / _FLOPS[target.device_type],
        seconds.pop("shards") + seconds.pop("replicas"),
    )
    return max(computing, hidden) + _UNHIDDEN_SHARE * min(computing, hidden) + sum(seconds.values())


def _least_bytes(estimator: MemoryEstimator, recipe: Recipe, target: Target) -> float:
    """The weights and their state, and what the blocks must keep of one row."""
    model, layout, mode = (
        estimator.meta_model(recipe),
        target.layout(recipe),
        recipe.train.activation_checkpointing,
    )
    width = model.get_input_embeddings().weight.shape[1]
    values = {True: 1, "selective": 2 + 4 / layout.tensor, False: 4 + 6 / layout.tensor}[mode] * width
    kept = len(build.blocks(model)) * values * dtype_on(target, recipe).itemsize * recipe.tokens_per_row
    return sum(estimator.model_state(recipe, target).values()) + kept / layout.context

"""A formula for the bytes that a worker sends in a step. `benchmarks/layouts` sets it beside a count."""

import math
from collections import Counter
from typing import Any

from rayapp.models import build
from rayapp.models.counting import attention_widths
from rayapp.models.experts import experts_per_token
from rayapp.models.linear import features
from rayapp.recipe import Recipe
from rayapp.training.layout import ParallelLayout
from rayapp.training.parallel_plan import ParallelPlan
from rayapp.training.planning.weights import Weight


def weight_traffic(
    weights: list[Weight], layout: ParallelLayout, itemsize: int, micro_batches: int
) -> Counter[str]:
    """FSDP gathers a weight twice and scatters its gradient for each micro-batch. Replicas average once."""
    sent: Counter[str] = Counter(shards=0, replicas=0)
    for one in weights:
        holders, parts = layout.holders(one.kind), layout.parts[one.kind]
        each = 2 * min(itemsize, one.bytes_each) + 4 * one.trained
        sent["shards"] += int(micro_batches * one.size / parts * each * _to_others(holders // parts))
        sent["replicas"] += int(
            2 * 4 * one.trained * one.size / holders * _to_others(layout.workers // holders)
        )
    return sent


def activation_traffic(
    model: Any, plan: ParallelPlan, layout: ParallelLayout, recipe: Recipe, itemsize: int
) -> Counter[str]:
    """For full rows. Each exchange is made forwards and backwards, and once more with activation checkpointing."""
    config, blocks = model.config.get_text_config(), build.blocks(model)
    tensor, context = layout.tensor, layout.context
    queries, keys = attention_widths(model.config)
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = max(1, (getattr(config, "num_key_value_heads", None) or heads) // tensor)
    repeats = math.lcm(key_heads, context) // key_heads
    for_each_token = dict.fromkeys(["tensor", "context", "expert"], 0.0)
    for block in blocks:
        for name, style in plan.linear_layers(block).items():
            layer = block.get_submodule(name)
            # An all-reduce sends everything twice, and an all-gather once.
            times = 2 if style.dim else style.whole_activations
            for_each_token["tensor"] += (
                times * features(getattr(layer, "base_layer", layer))[1] * _to_others(tensor)
            )
        for_each_token["context"] += 2 * (queries + repeats * keys) / tensor * _to_others(context)
        for _ in plan.experts(block):
            there_and_back = 2 * experts_per_token(model.config) * config.hidden_size
            for_each_token["expert"] += there_and_back / tensor * _to_others(layout.expert)
            for_each_token["tensor"] += config.hidden_size * _to_others(tensor)
    tokens = -(-recipe.train.max_batch_size // layout.data) * recipe.tokens_per_row / context
    passes = 2 + bool(recipe.train.activation_checkpointing)
    return Counter(
        {name: int(values * tokens * passes * itemsize) for name, values in for_each_token.items()}
    )


def _to_others(workers: int) -> float:
    """The share of a tensor that leaves a worker when it is spread over `workers`."""
    return (workers - 1) / workers

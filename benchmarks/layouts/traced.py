"""Traces the large recipes of configs/ on H100s, and counts the bytes that a worker sends beside the formula."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from rayapp.models.config import load_config
from rayapp.recipe import Recipe, load_recipe
from rayapp.training.cards import GIB
from rayapp.training.parallel import Replicated
from rayapp.training.planning.estimator import MemoryEstimator, dtype_on
from rayapp.training.planning.target import Target, parse_gpus
from rayapp.training.planning.traffic import activation_traffic, weight_traffic

CONFIGS = Path(__file__).parents[2] / "configs"
_WHOLE_ARGUMENT = {"_allgather_base_": 0, "_reduce_scatter_base_": 1, "alltoall_base_": 1}
_FLOPS = 0.4 * 989e12
_NO_CONTEXT = {"cluster.context_parallel": 1, "data.sequence_length": 8192}
_LLAMA_405B = {
    **{
        f"model.architecture.{key}": size
        for key, size in dict(
            hidden_size=16384, intermediate_size=53248, num_hidden_layers=126, num_attention_heads=128
        ).items()
    },
    **{"name": "llama-405b", "cluster.tensor_parallel": 8, "train.batch_size": 2048},
}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("llama-70b-32k", {}),
    ("llama-70b-32k", {"cluster.tensor_parallel": 8, "cluster.context_parallel": 2}),
    ("llama-8b-128k", {}),
    ("llama-8b-128k", _NO_CONTEXT),
    ("llama-8b-128k", _NO_CONTEXT | {"cluster.tensor_parallel": 2, "cluster.parallelism": "ddp"}),
    ("qwen3-30b-a3b", {}),
    ("qwen3-30b-a3b", {"cluster.parallelism": "hybrid"}),
    ("qwen3-30b-a3b", {"cluster.expert_parallel": 1}),
    ("llama-70b-qlora", {}),
    (
        "llama-70b-32k",
        _NO_CONTEXT | {"cluster.tensor_parallel": 8, "cluster.workers": 1024, "train.batch_size": 2048},
    ),
    ("llama-70b-32k", _LLAMA_405B | _NO_CONTEXT | {"cluster.workers": 1024}),
    ("llama-70b-32k", _LLAMA_405B | _NO_CONTEXT | {"cluster.workers": 16384}),
]


class SentBytes(TorchDispatchMode):
    """Counts each collective as a ring would send it."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            name = func.overloadpacket.__name__
            if name == "allreduce_":  # A reduce-scatter and then an all-gather.
                size, group = 2 * sum(tensor.nbytes for tensor in args[0]), args[1]
            else:
                size, group = args[_WHOLE_ARGUMENT[name]].nbytes, args[2]
            self.bytes += size * (1 - 1 / dist.ProcessGroup.unbox(group).size())
        return func(*args, **kwargs or {})


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as base:
        # Only the shape is needed, and the published model is gated.
        shape = load_config(load_recipe(CONFIGS / "llama-70b-32k.yaml")).to_dict()
        Path(base, "config.json").write_text(json.dumps(shape))
        for name, overrides in CASES:
            recipe = load_recipe(
                CONFIGS / f"{name}.yaml", overrides | ({"model.pretrained": base} if "qlora" in name else {})
            )
            target = Target.of_gpus(recipe.cluster.fewest_workers, parse_gpus("H100")[1])
            estimator = MemoryEstimator(load_config(recipe))
            found = estimator.estimate(recipe, target)
            rows, layout = found.micro_batch_size, ", ".join(target.layout(recipe).describe())
            print(
                f"{recipe.name}, rows of {recipe.data.sequence_length:,}, {target}, {layout}: {found.peak_bytes / GIB:.1f} of "
                f"{found.available_bytes / GIB:.1f} GiB with a micro-batch of {rows}{found.trace_error or ''}; "
                f"{target.rows(recipe) * recipe.tokens_per_row / target.layout(recipe).row_workers * found.flops_per_token / _FLOPS:.1f} s a step at 40% of peak"
            )
            if target.workers > 1:
                parts = formula(estimator, recipe, target, rows)
                terms = ", ".join(f"{part} {size / 1e9:,.0f}" for part, size in parts.items() if size)
                print(
                    f"  sends {counted(recipe, target, rows) / 1e9:,.0f} GB a step; formula {parts.total() / 1e9:,.0f} ({terms})",
                    flush=True,
                )


def formula(estimator: MemoryEstimator, recipe: Recipe, target: Target, rows: int) -> Counter[str]:
    layout, itemsize = target.layout(recipe), dtype_on(target, recipe).itemsize
    sent = weight_traffic(
        estimator.weights(recipe, target), layout, itemsize, -(-target.rows(recipe) // rows)
    )
    return sent + activation_traffic(
        estimator.meta_model(recipe), estimator.plan(recipe), layout, recipe, itemsize
    )


def counted(recipe: Recipe, target: Target, rows: int) -> float:
    """From traces of two and three blocks, since a trace of more would replace some with stubs."""
    two, three = (_counted_with(blocks, recipe, target, rows) for blocks in (2, 3))
    return two + (three - two) * (load_config(recipe).num_hidden_layers - 2)


def _counted_with(blocks: int, recipe: Recipe, target: Target, rows: int) -> float:
    config, backward, sent = load_config(recipe), Replicated.backward, []
    config.num_hidden_layers = blocks

    def counting(parallel: Replicated, batch: Any, last: bool) -> None:
        with SentBytes() as counter:
            backward(parallel, batch, last=len(sent) == 1)
        sent.append(counter.bytes)

    whole, rest = divmod(target.rows(recipe) - 1, rows)
    with (
        MemoryEstimator(config).traced(recipe, target) as step,
        patch.object(Replicated, "backward", counting),
    ):
        for size in (rows, rest + 1):
            step.forward_backward(step.largest_batch(size, recipe.data.sequence_length))
    return whole * sent[0] + sent[1]

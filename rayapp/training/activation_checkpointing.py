"""Activation checkpointing: a block's intermediate values are recomputed in the backward pass."""

import functools
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

# What `selective` saves: matmuls with weights, and fused attention. Unfused attention's scores are too large.
_MATMULS = {
    *("aten::mm", "aten::addmm", "aten::_grouped_mm"),
    *(f"aten::_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    *("torch_attn::_varlen_attn", "rayapp::segment_attention"),
}

Contexts = Callable[[], Any]


def run_checkpointed(
    forward: Callable[..., Any], contexts: Contexts | None, *arguments: Any, **options: Any
) -> Any:
    # torch finds the device whose random state it must restore from the tensor that it is given.
    first = arguments[0] if arguments else options["hidden_states"]
    given: dict[str, Any] = {"context_fn": contexts} if contexts else {}
    return checkpoint(lambda _: forward(*arguments, **options), first, use_reentrant=False, **given)


def selective_contexts(compiled: bool) -> Contexts:
    if not compiled:
        return _eager_contexts
    # It would tell every user to look for in-place operations in the model.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    return functools.partial(create_selective_checkpoint_contexts, _policy)


def _policy(_: Any, operator: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_matmul(operator) else CheckpointPolicy.PREFER_RECOMPUTE


def _is_matmul(operator: Any) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator.name() in _MATMULS


def _eager_contexts() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """torch's own contexts refuse a matmul whose output is then changed in place, as in gpt-oss and Llama 4."""
    kept: dict[Any, deque[list[Any]]] = defaultdict(deque)
    return _Keep(kept), _Reuse(kept)


class _Mode(TorchDispatchMode):
    def __init__(self, kept: dict[Any, deque[list[Any]]]) -> None:
        super().__init__()
        self._kept = kept


class _Keep(_Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if _is_matmul(func):
            self._kept[func].append([tree_map_only(Tensor, Tensor.detach, output)])
        elif isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            changed = _storages(output)
            for entry in (entry for entries in self._kept.values() for entry in entries):
                if changed & _storages(entry):
                    entry.clear()
        return output


class _Reuse(_Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entry = self._kept[func].popleft() if _is_matmul(func) else None
        return entry[0] if entry else func(*args, **kwargs or {})


def _storages(tensors: Any) -> set[Any]:
    return {one.untyped_storage() for one in tree_leaves(tensors) if isinstance(one, Tensor)}

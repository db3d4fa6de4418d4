"""transformers reads only a worker's rows of a sharded weight. Some cases need more than that."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from rayapp.models.state import is_sharded
from rayapp.models.stored_names import destinations


@contextmanager
def converting_before_sharding(model: Any, keys: Iterable[str]) -> Iterator[None]:
    """It would cut a stored tensor first, and then split, join or transpose the piece as if it were whole."""
    sharded = {name: one for name, one in model.named_parameters() if is_sharded(one)}
    places = destinations(model, keys).values() if sharded else ()
    names = {name for one in places if one.converted and not one.one_expert for name in one.names}
    waiting = {}
    for name in names & sharded.keys():
        owner, _, own_name = name.rpartition(".")
        waiting[model.get_submodule(owner), own_name] = weight = sharded[name]
        whole = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        model.get_submodule(owner).register_parameter(own_name, torch.nn.Parameter(whole))

    def shard(module: Any, name: str, whole: Any) -> Any:
        if (outline := waiting.pop((module, name), None)) is None:
            return None
        from torch.distributed.tensor import distribute_tensor

        own = distribute_tensor(whole.data, outline.device_mesh, outline.placements, src_data_rank=None)
        return _loaded(own)

    one_at_a_time = {"HF_DEACTIVATE_ASYNC_LOAD": "1"} if waiting else {}
    with register_module_parameter_registration_hook(shard), patch.dict(os.environ, one_at_a_time):
        yield


def excuse_empty_shards(model: Any, report: Any) -> None:
    """With more workers than experts, some hold none, which transformers takes for a failure to stack them."""
    for name, weight in list(model.named_parameters()):
        if weight.is_meta and is_sharded(weight) and not weight.to_local().numel():
            owner, _, own_name = name.rpartition(".")
            empty = torch.empty_like(weight, device=weight.device_mesh.device_type)
            model.get_submodule(owner).register_parameter(own_name, _loaded(empty))
            report.conversion_errors.pop(name, None)
            report.missing_keys.discard(name)


def skip_initializing(model: Any) -> None:
    """Some families compute first values even for loaded weights, in ways that fail on sharded ones."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        loaded = own and all(is_sharded(weight) and not weight.is_meta for weight in own)
        if loaded and not any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            module._is_hf_initialized = True


def _loaded(tensor: torch.Tensor) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(tensor)
    weight._is_hf_initialized = True  # type: ignore[attr-defined]
    return weight

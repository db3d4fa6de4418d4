"""Saving from one layout of workers and loading into another, with torch.distributed.checkpoint's planners."""

import warnings
from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.futures import Future

from rayapp.runs.checkpoints import MARKER, DamagedCheckpoint, read_file
from rayapp.threads import map_in_groups
from rayapp.training.chunks import FILES_AT_ONCE, Chunk, chunk_key
from rayapp.training.group import WorkerGroup


def plan_chunks(state: dict[str, Tensor], group: WorkerGroup) -> list[list[Chunk]]:
    """Returns on rank 0 the chunks that each worker is to write. A replicated tensor is written once."""
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=group.rank == 0)
    plans: list[Any] = [None] * group.size
    dist.gather_object(planner.create_local_plan(), plans if group.rank == 0 else None)
    by_rank: list[Any] = planner.create_global_plan(plans)[0] if group.rank == 0 else []
    return [
        [
            Chunk(item.index.fqn, list(item.index.offset), list(item.tensor_data.chunk.sizes))
            for item in plan.items
        ]
        for plan in by_rank
    ]


def read_into(state: dict[str, Tensor], uri: str, marker: dict[str, Any]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, storage_reader=_Reader(uri, marker), no_dist=True)  # Each reads its own rows.
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        if marker["format"] == 1 and isinstance(error, LookupError | AttributeError | TypeError):
            raise DamagedCheckpoint(uri, MARKER) from None  # Nothing has checked its index.
        raise error from None


class _Reader(dcp.StorageReader):
    def __init__(self, uri: str, marker: dict[str, Any]) -> None:
        self._uri, self._tensors, self._marker = uri, marker["tensors"], marker

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(
            {
                name: TensorStorageMetadata(
                    TensorProperties(getattr(torch, tensor["dtype"])),
                    torch.Size(tensor["shape"]),
                    [
                        ChunkStorageMetadata(torch.Size(one["offsets"]), torch.Size(one["sizes"]))
                        for one in tensor["chunks"]
                    ],
                )
                for name, tensor in self._tensors.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_file = defaultdict(list)
        for item in plan.items:
            chunks = self._tensors[item.storage_index.fqn]["chunks"]
            by_file[chunks[item.storage_index.index]["file"]].append(item)
        for name, tensors in map_in_groups(self._read_file, list(by_file), FILES_AT_ONCE):
            for item in by_file[name]:
                _copy(tensors, item, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_file(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load(read_file(self._uri, name, self._marker))

    # The rest of torch's interface, which these files have no use for.

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


def _copy(tensors: dict[str, Tensor], item: Any, planner: dcp.LoadPlanner) -> None:
    chunk = tensors[chunk_key(item.storage_index.fqn, item.storage_index.offset)]
    spans = zip(item.storage_offsets, item.lengths, strict=True)
    target = planner.resolve_tensor(item).detach()
    target.copy_(chunk[tuple(slice(start, start + length) for start, length in spans)])
    planner.commit_tensor(item, target)

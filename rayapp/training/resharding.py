"""What torch.distributed.checkpoint does for a checkpoint: share out its chunks, and read them into any others."""

import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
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
from rayapp.training.chunks import FILES_AT_ONCE, Chunk, chunk_key
from rayapp.training.group import WorkerGroup


def share_out(state: dict[str, Tensor], group: WorkerGroup) -> list[list[Chunk]]:
    """On the first worker, what each is to write. What several hold is shared out among them."""
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=group.rank == 0)
    plans: list[Any] = [None] * group.size
    dist.gather_object(planner.create_local_plan(), plans if group.rank == 0 else None)
    shares: list[Any] = planner.create_global_plan(plans)[0] if group.rank == 0 else []
    return [
        [
            Chunk(item.index.fqn, list(item.index.offset), list(item.tensor_data.chunk.sizes))
            for item in plan.items
        ]
        for plan in shares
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
        names = list(by_file)
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            for start in range(0, len(names), FILES_AT_ONCE):
                some = names[start : start + FILES_AT_ONCE]
                for name, tensors in zip(some, pool.map(self._read_file, some), strict=True):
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

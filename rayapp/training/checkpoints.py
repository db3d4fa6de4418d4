"""Checkpoints through torch.distributed.checkpoint, stored as safetensors and JSON.

torch's own storage keeps its index as a pickle, which would run code when a run folder is opened.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.folder import CHECKPOINT_MARKER
from rayapp.training.group import Group
from rayapp.training.loop import Position

FORMAT = 1
_FILE_BYTES = 32 << 20


def save(uri: str, state: dict[str, torch.Tensor], position: Position, group: Group) -> None:
    """Each worker writes a share of the tensors; the marker follows when all have."""
    _run(dcp.save, state, group, storage_writer=_Writer(uri, position))


def load(uri: str, state: dict[str, torch.Tensor], group: Group, partial: bool = False) -> Position:
    """Into the given tensors. With `partial`, those that the checkpoint lacks are left as they are."""
    marker = storage.read_json(storage.join(uri, CHECKPOINT_MARKER), newest_format=FORMAT)
    saved = marker["tensors"]
    if partial:
        state = {name: tensor for name, tensor in state.items() if name in saved}
    for name, tensor in state.items():
        if name not in saved or saved[name]["shape"] != list(tensor.shape):
            raise UserError(
                f"The checkpoint {uri} is of another model: it has no {name} of {list(tensor.shape)}."
            )
    _run(dcp.load, state, group, storage_reader=_Reader(uri, marker))
    return Position(marker["step"], marker["tokens"])


def _run(operation: Callable[..., Any], state: dict[str, torch.Tensor], group: Group, **options: Any) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            operation(state, no_dist=group.size == 1, **options)
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise error from None


def _completed(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def _chunk_key(name: str, offsets: Any) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


class _Stateless:
    """The parts of torch's storage interfaces that these files have no use for."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None: ...

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return [replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_Stateless, dcp.StorageWriter):
    def __init__(self, uri: str, position: Position) -> None:
        self._uri, self._position = uri, position

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        results = []
        for number, items in enumerate(_files(plan.items)):
            tensors = {
                _chunk_key(item.index.fqn, item.index.offset): planner.resolve_data(item).cpu().contiguous()
                for item in items
            }
            content = safetensors.torch.save(tensors)
            name = f"rank{plan.storage_data}-{number}.safetensors"
            storage.write_bytes(storage.join(self._uri, name), content)
            checksum = xxhash.xxh3_64_hexdigest(content)
            results += [
                WriteResult(item.index, item.tensor_storage_size(), (name, checksum)) for item in items
            ]
        return _completed(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        written = [result for of_rank in results for result in of_rank]
        files = {_chunk_key(one.index.fqn, one.index.offset): one.storage_data[0] for one in written}
        tensors = {
            name: {
                "shape": list(tensor.size),
                "dtype": str(tensor.properties.dtype).removeprefix("torch."),
                "chunks": [
                    {
                        "offsets": list(one.offsets),
                        "sizes": list(one.sizes),
                        "file": files[_chunk_key(name, one.offsets)],
                    }
                    for one in tensor.chunks
                ],
            }
            for name, tensor in metadata.state_dict_metadata.items()
        }
        checksums = dict(one.storage_data for one in written)
        marker = {"format": FORMAT, **asdict(self._position), "checksums": checksums, "tensors": tensors}
        storage.write_json(storage.join(self._uri, CHECKPOINT_MARKER), marker)


def _files(items: list[Any]) -> Iterator[list[Any]]:
    """Each file is built in memory, so it is kept small."""
    file: list[Any] = []
    size = 0
    for item in items:
        if file and size + item.tensor_storage_size() > _FILE_BYTES:
            yield file
            file, size = [], 0
        file.append(item)
        size += item.tensor_storage_size()
    if file:
        yield file


class _Reader(_Stateless, dcp.StorageReader):
    def __init__(self, uri: str, marker: dict[str, Any]) -> None:
        self._uri, self._tensors, self._checksums = uri, marker["tensors"], marker["checksums"]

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
        for name, items in by_file.items():
            tensors = self._read_file(name)
            for item in items:
                chunk = tensors[_chunk_key(item.storage_index.fqn, item.storage_index.offset)]
                spans = zip(item.storage_offsets, item.lengths, strict=True)
                target = planner.resolve_tensor(item).detach()
                target.copy_(chunk[tuple(slice(start, start + length) for start, length in spans)])
                planner.commit_tensor(item, target)
        return _completed(None)

    def _read_file(self, name: str) -> dict[str, torch.Tensor]:
        uri = storage.join(self._uri, name)
        content = storage.read_bytes(uri) if storage.exists(uri) else b""
        if xxhash.xxh3_64_hexdigest(content) != self._checksums[name]:
            raise UserError(f"{uri} is damaged. Delete its folder to resume from the checkpoint before it.")
        return safetensors.torch.load(content)

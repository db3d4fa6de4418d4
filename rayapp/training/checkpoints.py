"""The checkpoint format: torch.distributed.checkpoint's plans, stored as safetensors and JSON.

torch's own storage keeps its index as a pickle, which would run code when a run folder is opened.
"""

import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.futures import Future

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.checkpoints import MARKER, DamagedCheckpoint
from rayapp.training.group import Group

FORMAT = 1
FILES_AT_ONCE = 4
_FILE_BYTES = 32 << 20


@dataclass(frozen=True)
class Position:
    """All that a run must remember besides its tensors."""

    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Layout:
    """Which worker writes what. It is the same for every checkpoint of an attempt."""

    files: dict[str, dict[str, str]]
    """This worker's: for each file, the key of each chunk in it, and the name of the tensor that it is of."""
    index: dict[str, Any]
    """On the first worker: each tensor's shape, type and chunks."""

    @classmethod
    def of(cls, state: dict[str, Tensor], group: Group) -> "Layout":
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(state, is_coordinator=group.rank == 0)
        plans: list[Any] = [planner.create_local_plan()]
        if group.size > 1:
            own, plans = plans[0], [None] * group.size
            dist.gather_object(own, plans if group.rank == 0 else None)
        files: list[Any] = [None]
        index = {}
        if group.rank == 0:  # What several workers hold is shared out among them.
            plans, metadata = planner.create_global_plan(plans)
            files = [dict(_files(plan.items, rank)) for rank, plan in enumerate(plans)]
            index = _index(metadata, files)
        if group.size > 1:
            everyone, files = files, [None]
            dist.scatter_object_list(files, everyone if group.rank == 0 else None)
        return cls(files[0], index)


def write_file(uri: str, chunks: dict[str, Tensor]) -> str:
    """Returns its checksum."""
    content = safetensors.torch.save({key: chunk.cpu().contiguous() for key, chunk in chunks.items()})
    storage.write_bytes(uri, content)
    return xxhash.xxh3_64_hexdigest(content)


def write_marker(uri: str, position: Position, layout: Layout, checksums: dict[str, str]) -> None:
    marker = {"format": FORMAT, **asdict(position), "checksums": checksums, "tensors": layout.index}
    storage.write_json(storage.join(uri, MARKER), marker)


def load(uri: str, state: dict[str, Tensor], optional: Container[str] = ()) -> Position:
    """Into the given tensors. An optional one that the checkpoint lacks is left as it is."""
    try:
        marker = storage.read_json(storage.join(uri, MARKER))
    except UserError:
        raise DamagedCheckpoint(uri, MARKER) from None
    storage.require_format(marker["format"], FORMAT, uri)
    saved = marker["tensors"]
    state = {name: tensor for name, tensor in state.items() if name in saved or name not in optional}
    for name, tensor in state.items():
        if name not in saved or saved[name]["shape"] != list(tensor.shape):
            raise UserError(
                f"The checkpoint {uri} is of another model: it has no {name} of {list(tensor.shape)}."
            )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, storage_reader=_Reader(uri, marker), no_dist=True)  # Each reads its own rows.
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise error from None
    return Position(marker["step"], marker["tokens"])


def _chunk_key(name: str, offsets: Any) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def _files(items: list[Any], rank: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Each file is built in memory, so it is kept small."""
    files: list[dict[str, str]] = []
    size = 0
    for item in items:
        more = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if not more:  # A tensor with fewer rows than there are workers.
            continue
        if not files or size + more > _FILE_BYTES:
            files.append({})
            size = 0
        files[-1][_chunk_key(item.index.fqn, item.index.offset)] = item.index.fqn
        size += more
    return ((f"rank{rank}-{number}.safetensors", keys) for number, keys in enumerate(files))


def _index(metadata: Any, files: list[dict[str, dict[str, str]]]) -> dict[str, Any]:
    file_of = {key: name for of_rank in files for name, keys in of_rank.items() for key in keys}
    return {
        name: {
            "shape": list(tensor.size),
            "dtype": str(tensor.properties.dtype).removeprefix("torch."),
            "chunks": [
                {"offsets": list(one.offsets), "sizes": list(one.sizes), "file": file_of[key]}
                for one in tensor.chunks
                if (key := _chunk_key(name, one.offsets)) in file_of
            ],
        }
        for name, tensor in metadata.state_dict_metadata.items()
    }


class _Reader(dcp.StorageReader):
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
        try:
            content = storage.read_bytes(storage.join(self._uri, name))
        except FileNotFoundError:
            content = b""
        if xxhash.xxh3_64_hexdigest(content) != self._checksums[name]:
            raise DamagedCheckpoint(self._uri, name)
        return safetensors.torch.load(content)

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
    chunk = tensors[_chunk_key(item.storage_index.fqn, item.storage_index.offset)]
    spans = zip(item.storage_offsets, item.lengths, strict=True)
    target = planner.resolve_tensor(item).detach()
    target.copy_(chunk[tuple(slice(start, start + length) for start, length in spans)])
    planner.commit_tensor(item, target)

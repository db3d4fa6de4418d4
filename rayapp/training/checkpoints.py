"""The checkpoint format: torch.distributed.checkpoint's plans, stored as safetensors and JSON.

torch's own storage keeps its index as a pickle, which would run code when a run folder is opened.
"""

from collections.abc import Container
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.checkpoints import FORMAT, MARKER, read_marker
from rayapp.training.chunks import Chunk, chunk_key, in_files, index_of
from rayapp.training.group import WorkerGroup


@dataclass(frozen=True)
class Position:
    """All that a run must remember besides its tensors."""

    step: int = 0
    tokens: int = 0
    initial_validation: dict[str, dict[str, float]] | None = None
    """The `losses` and `metrics` before the run's first step."""


@dataclass(frozen=True)
class Layout:
    """Which worker writes what. It is the same for every checkpoint of an attempt."""

    files: dict[str, dict[str, str]]
    """This worker's files. Each maps its chunks' keys to their tensors' names."""
    index: dict[str, Any]
    """On rank 0: each tensor's shape, type and chunks."""

    @classmethod
    def of(cls, state: dict[str, Tensor], group: WorkerGroup) -> "Layout":
        if group.size == 1:  # torch's planner takes longer to import than a small model to train.
            by_rank = [[Chunk(name, [0] * tensor.ndim, list(tensor.shape)) for name, tensor in state.items()]]
        else:
            from rayapp.training.resharding import plan_chunks

            by_rank = plan_chunks(state, group)
        files: list[Any] = [dict(in_files(chunks, state, rank)) for rank, chunks in enumerate(by_rank)]
        index = index_of(state, files) if group.rank == 0 else {}
        if group.size > 1:
            everyone, files = files, [None]
            dist.scatter_object_list(files, everyone if group.rank == 0 else None)
        own = {
            file: {chunk_key(one.name, one.offsets): one.name for one in chunks}
            for file, chunks in files[0].items()
        }
        return cls(own, index)


def write_file(uri: str, chunks: dict[str, Tensor]) -> str:
    """Returns its checksum."""
    content = safetensors.torch.save({key: chunk.cpu().contiguous() for key, chunk in chunks.items()})
    storage.write_bytes(uri, content)
    return xxhash.xxh3_64_hexdigest(content)


def write_marker(uri: str, position: Position, layout: Layout, checksums: dict[str, str]) -> None:
    marker = {"format": FORMAT, **asdict(position), "checksums": checksums, "tensors": layout.index}
    storage.write_checked_json(storage.join(uri, MARKER), marker)


def load(uri: str, state: dict[str, Tensor], optional: Container[str] = ()) -> Position:
    """Load into the given tensors. An optional tensor that the checkpoint lacks is left as it is."""
    marker = read_marker(uri)
    saved = marker["tensors"]
    state = {name: tensor for name, tensor in state.items() if name in saved or name not in optional}
    for name, tensor in state.items():
        if name not in saved or saved[name]["shape"] != list(tensor.shape):
            raise UserError(
                f"The checkpoint {uri} is of another model: it has no {name} of {list(tensor.shape)}."
            )
    from rayapp.training.resharding import read_into

    read_into(state, uri, marker)
    return Position(marker["step"], marker["tokens"], marker.get("initial_validation"))

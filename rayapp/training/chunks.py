"""The parts of tensors that a checkpoint is made of, and the files that they go in."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

FILES_AT_ONCE = 4
_FILE_BYTES = 32 << 20


class Chunk(NamedTuple):
    name: str
    offsets: list[int]
    sizes: list[int]


def chunk_key(name: str, offsets: Any) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def in_files(chunks: list[Chunk], state: dict[str, Tensor], rank: int) -> Iterator[tuple[str, list[Chunk]]]:
    """Group a worker's chunks into files. Each is built in memory, so it is kept small."""
    files: list[list[Chunk]] = []
    size = 0
    for chunk in chunks:
        more = math.prod(chunk.sizes) * state[chunk.name].dtype.itemsize
        if not more:  # A tensor with fewer rows than there are workers.
            continue
        if not files or size + more > _FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(chunk)
        size += more
    return ((f"rank{rank}-{number}.safetensors", listed) for number, listed in enumerate(files))


def index_of(state: dict[str, Tensor], files: list[dict[str, list[Chunk]]]) -> dict[str, Any]:
    index: dict[str, Any] = {
        name: {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch."), "chunks": []}
        for name, tensor in state.items()
    }
    for file, chunks in (one for of_rank in files for one in of_rank.items()):
        for name, offsets, sizes in chunks:
            index[name]["chunks"].append({"offsets": offsets, "sizes": sizes, "file": file})
    return index

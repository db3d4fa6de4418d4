"""A run's checkpoint folders: which are complete, and which to keep."""

import math
import re
import uuid
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import xxhash

from rayapp import storage
from rayapp.errors import Damaged, UserError

FORMAT = 3
MARKER = "checkpoint.json"
_SET_ASIDE_MARKER = "damaged.json"
_FOLDER_NAME = re.compile(r"step-(\d+)-\w+")
_DTYPES = re.compile(r"bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)|float8_\w+|complex(64|128)")


class Checkpoint(NamedTuple):
    step: int
    uri: str


class DamagedCheckpoint(UserError):
    def __init__(self, uri: str, file: str) -> None:
        super().__init__(uri, file)
        self.uri, self.file = uri, file

    def __str__(self) -> str:
        return (
            f"{storage.join(self.uri, self.file)} is damaged, and there is no earlier checkpoint to go on from. "
            "Restore it, or choose another name to start afresh."
        )


@dataclass(frozen=True)
class Checkpoints:
    folder: str
    keep: int | Literal["all"]
    pinned: Callable[[list[int]], Container[int]] = lambda steps: ()
    """Given the steps of all checkpoints, newest first, it names those to keep besides the newest."""

    def new(self, step: int) -> str:
        """A new checkpoint's folder. It is unique, so that what a killed attempt left behind is never mixed in."""
        return storage.join(self.folder, f"step-{step:08d}-{uuid.uuid4().hex[:8]}")

    def newest(self) -> Checkpoint | None:
        return next(filter(_is_complete, self._newest_first()), None)

    def at(self, step: int) -> Checkpoint | None:
        return next((one for one in self._newest_first() if one.step == step and _is_complete(one)), None)

    def complete(self) -> list[Checkpoint]:
        """Newest first."""
        return list(filter(_is_complete, self._newest_first()))

    def steps(self) -> list[int]:
        return sorted({one.step for one in self.complete()})

    def prune(self, saved: int) -> None:
        """Delete old checkpoints, once that of step `saved` is complete."""
        if self.keep == "all":
            return
        earlier = [one for one in self._newest_first() if one.step <= saved]
        complete = list(filter(_is_complete, earlier))
        pinned = self.pinned([one.step for one in complete])
        for checkpoint in earlier:
            kept = checkpoint in complete[: self.keep] or (
                checkpoint.step in pinned and checkpoint in complete
            )
            if checkpoint.step < saved and not kept:
                _remove(checkpoint)

    def remove_all(self, but: Callable[[int], bool] = lambda step: False) -> None:
        for checkpoint in self._newest_first():
            if not but(checkpoint.step):
                _remove(checkpoint)

    def remove_unfinished(self) -> None:
        """Call only when nothing is being saved. Unfinished checkpoints may be what filled the disk."""
        for checkpoint in self.unfinished():
            _remove(checkpoint)

    def unfinished(self) -> list[Checkpoint]:
        return [
            one for one in self._newest_first() if not (_is_complete(one) or _has(one, _SET_ASIDE_MARKER))
        ]

    def set_aside(self, uri: str) -> Checkpoint | None:
        """Makes the checkpoint before a damaged one the newest, if there is one. Its files stay for now."""
        complete = self.complete()
        if len(complete) < 2 or complete[0].uri != uri:
            return None
        storage.write_bytes(
            storage.join(uri, _SET_ASIDE_MARKER), storage.read_bytes(storage.join(uri, MARKER))
        )
        storage.remove(storage.join(uri, MARKER))
        return complete[1]

    def _newest_first(self) -> list[Checkpoint]:
        matches = filter(None, (_FOLDER_NAME.fullmatch(name) for name in storage.list_names(self.folder)))
        found = (Checkpoint(int(match[1]), storage.join(self.folder, match[0])) for match in matches)
        return sorted(found, reverse=True)


def read_marker(uri: str) -> dict[str, Any]:
    """Read and check a checkpoint's marker. Raises DamagedCheckpoint."""
    try:
        marker = storage.read_checked_json(storage.join(uri, MARKER), FORMAT)
        with storage.parsing(uri):
            if _is_consistent(marker, uri):
                return marker
    except Damaged:
        pass
    raise DamagedCheckpoint(uri, MARKER)


def _is_consistent(marker: dict[str, Any], uri: str) -> bool:
    """All that can be checked in format 1, which has no checksum of its own."""
    named = _FOLDER_NAME.fullmatch(uri.rpartition("/")[2])
    return (
        (not named or marker["step"] == int(named[1]))
        and isinstance(marker["tokens"], int)
        and all(
            _DTYPES.fullmatch(tensor["dtype"])
            and _is_covered(tensor["shape"], tensor["chunks"])
            and all(chunk["file"] in marker["checksums"] for chunk in tensor["chunks"])
            for tensor in marker["tensors"].values()
        )
    )


def _is_covered(shape: list[int], chunks: list[dict[str, Any]]) -> bool:
    """The chunks hold as many elements as the tensor, and along each axis one begins where another ends."""
    filled = [chunk for chunk in chunks if math.prod(chunk["sizes"])]
    for axis, length in enumerate(shape):
        starts = {chunk["offsets"][axis] for chunk in filled}
        ends = {chunk["offsets"][axis] + chunk["sizes"][axis] for chunk in filled}
        if filled and starts | {length} != ends | {0}:
            return False
    return math.prod(shape) == sum(math.prod(chunk["sizes"]) for chunk in filled) and all(
        len(chunk["offsets"]) == len(shape) for chunk in chunks
    )


def read_file(uri: str, name: str, marker: dict[str, Any]) -> bytes:
    """Read and check one file of a checkpoint. Raises DamagedCheckpoint."""
    try:
        content = storage.read_bytes(storage.join(uri, name))
    except FileNotFoundError:
        content = b""
    if xxhash.xxh3_64_hexdigest(content) != marker["checksums"][name]:
        raise DamagedCheckpoint(uri, name)
    return content


def _has(checkpoint: Checkpoint, file: str) -> bool:
    return storage.exists(storage.join(checkpoint.uri, file))


def _is_complete(checkpoint: Checkpoint) -> bool:
    return _has(checkpoint, MARKER)


def _remove(checkpoint: Checkpoint) -> None:
    storage.remove(storage.join(checkpoint.uri, MARKER))  # First, so that a part never passes for the whole.
    storage.remove_folder(checkpoint.uri)

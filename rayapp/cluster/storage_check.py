"""Whether a node sees the storage and the input that the driver sees."""

import functools
import socket
import uuid
from dataclasses import dataclass

from rayapp import storage
from rayapp.errors import UnfitNode, brief


@dataclass(frozen=True)
class StorageCheck:
    probe_file: str | None
    """A file that the driver has just written to the storage, so that no copy can have it. None skips the storage."""
    inputs: tuple[str, ...]

    def check(self) -> None:
        node, folder = f"The node {socket.gethostname()}", (self.probe_file or "").rpartition("/")[0]
        try:
            shared = not self.probe_file or storage.exists(self.probe_file)
            if shared and self.probe_file:
                own = f"{self.probe_file}-{uuid.uuid4().hex[:8]}"
                storage.write_bytes(own, b"")
                storage.remove(own)
            missing = next((uri for uri in self.inputs if not storage.exists(uri)), None)
        except OSError as error:
            raise UnfitNode(f"{node} cannot use the storage or the input: {brief(error)}.") from None
        if not shared:
            raise UnfitNode(
                f"{node} does not see what was just written to {folder}: the storage is not shared. Set "
                "`storage` to a bucket, or to a folder that every node mounts under the same path."
            )
        if missing:
            raise UnfitNode(
                f"{node} does not see {missing}: it is not shared. Put it in a bucket, in the job's working "
                "folder, or in a folder that every node mounts under the same path."
            )


@functools.cache
def check_once(storage_check: StorageCheck) -> None:
    storage_check.check()

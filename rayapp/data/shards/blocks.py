"""Reading ranges of shards, rows files and order files, and naming their damage."""

from collections.abc import Sequence

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.storage.checked_blocks import BLOCK_BYTES as BLOCK_BYTES
from rayapp.storage.checked_blocks import CONTENT_BYTES as CONTENT_BYTES
from rayapp.storage.checked_blocks import BlockWriter as BlockWriter
from rayapp.storage.checked_blocks import DamagedBlock, read_blocks
from rayapp.storage.checked_blocks import Range as Range
from rayapp.storage.checked_blocks import stored_bytes as stored_bytes


class DamagedTokens(Damaged):
    """A shard, a rows file or an order file is damaged or missing. These can be made again."""


def damaged(uri: str, cause: str) -> DamagedTokens:
    return DamagedTokens(uri, cause, "Restore it, or delete it and run again to have it rebuilt.")


def read_checked(folder: str, ranges: Sequence[Range]) -> list[bytes]:
    """The ranges count bytes of content."""
    try:
        return read_blocks(ranges, lambda places: read_unchecked(folder, places))
    except DamagedBlock as error:
        raise damaged(storage.join(folder, error.uri), error.cause) from None


def read_unchecked(folder: str, ranges: Sequence[Range]) -> list[bytes]:
    """Reads ranges as they are stored, without checksums. A range past the end of its file is damage."""
    try:
        contents = storage.read_through_cache(folder, ranges)
    except FileNotFoundError:
        for uri in {storage.join(folder, name) for name, _, _ in ranges}:
            if not storage.exists(uri):
                raise missing(uri) from None
        raise
    for (name, start, end), content in zip(ranges, contents, strict=True):
        if len(content) != end - start:
            raise damaged(storage.join(folder, name), "it is cut short")
    return contents


def missing(uri: str) -> DamagedTokens:
    return DamagedTokens(uri, "", "Run the command again to have it rebuilt.")

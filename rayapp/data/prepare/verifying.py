"""Read the whole of a stored file of tokens. Each check raises DamagedTokens, or says if it had checksums."""

import xxhash

from rayapp import storage
from rayapp.data.megatron.row_file import RowFile
from rayapp.data.shards import blocks, shard_file
from rayapp.data.shards.corpus import Rows, Shard
from rayapp.data.shards.example_rows import file_name
from rayapp.data.shards.selection import Selection


def check_shard(shard: Shard, tokens_folder: str) -> bool:
    uri = storage.join(tokens_folder, name := shard_file.shard_name(shard.id))
    footer = shard_file.read_footer(uri)
    if storage.file_size(uri) != shard_file.file_bytes(footer, name):
        raise blocks.damaged(uri, "it has the wrong size")
    if (footer.tokens, footer.documents, footer.checksum) != (shard.tokens, shard.documents, shard.checksum):
        raise blocks.damaged(uri, "it is not the shard that the run began with")
    if shard.checksum and _checksum(tokens_folder, name, footer.body_bytes) != shard.checksum:
        raise blocks.damaged(uri, "it fails its checksum")
    return bool(shard.checksum)


def check_rows(rows: Rows, tokens_folder: str) -> bool:
    uri = storage.join(tokens_folder, name := file_name(rows.id))
    if not storage.exists(uri):
        raise blocks.missing(uri)
    if storage.file_size(uri) != rows.size:
        raise blocks.damaged(uri, "it has the wrong size")
    return shard_file.has_checksums(name) and bool(_checksum(tokens_folder, name))


def check_selection(selection: Selection, tokens_folder: str) -> bool:
    return bool(_checksum(tokens_folder, selection.file, selection.size))


def check_order(name: str, rows: int, tokens_folder: str) -> bool:
    return RowFile.open(tokens_folder, name, rows).checked and bool(_checksum(tokens_folder, name))


def _checksum(folder: str, name: str, size: int | None = None) -> str:
    """Hash the first `size` bytes of content, or all of it. Reading checks every block on the way."""
    if size is None:
        size = storage.file_size(storage.join(folder, name)) // blocks.BLOCK_BYTES * blocks.CONTENT_BYTES
    digest, step = xxhash.xxh3_64(), blocks.CONTENT_BYTES << 14
    for start in range(0, size, step):
        digest.update(*blocks.read_checked(folder, [(name, start, min(start + step, size))]))
    return digest.hexdigest()

"""Reading the whole of a stored file of tokens, to see that it is intact. Each function raises DamagedTokens."""

import xxhash

from rayapp import storage
from rayapp.data.examples import rows as example_rows
from rayapp.data.megatron.row_file import RowFile
from rayapp.data.shards import blocks, shard_file
from rayapp.data.shards.corpus import Rows, Shard


def check_shard(shard: Shard, tokens_folder: str) -> bool:
    """Like the others, returns whether it has checksums."""
    name = shard_file.shard_name(shard.id)
    uri = storage.join(tokens_folder, name)
    footer = shard_file.read_footer(uri)
    if storage.file_size(uri) != shard_file.file_bytes(footer, name):
        raise blocks.damaged(uri, "it has the wrong size")
    if (footer.tokens, footer.documents, footer.checksum) != (shard.tokens, shard.documents, shard.checksum):
        raise blocks.damaged(uri, "it is not the shard that the run began with")
    if shard.checksum and _checksum(tokens_folder, name, footer.body_bytes) != shard.checksum:
        raise blocks.damaged(uri, "it fails its checksum")
    return bool(shard.checksum)


def check_rows(rows: Rows, tokens_folder: str) -> bool:
    name = example_rows.file_name(rows.id)
    uri = storage.join(tokens_folder, name)
    if not storage.exists(uri):
        raise blocks.missing(uri)
    if storage.file_size(uri) != rows.size:
        raise blocks.damaged(uri, "it has the wrong size")
    if checked := shard_file.has_checksums(name):
        _check_blocks(tokens_folder, name)
    return checked


def check_order(name: str, rows: int, tokens_folder: str) -> bool:
    if checked := RowFile.open(tokens_folder, name, rows).checked:
        _check_blocks(tokens_folder, name)
    return checked


def _check_blocks(folder: str, name: str) -> None:
    _checksum(
        folder,
        name,
        storage.file_size(storage.join(folder, name)) // blocks.BLOCK_BYTES * blocks.CONTENT_BYTES,
    )


def _checksum(folder: str, name: str, content_bytes: int) -> str:
    digest = xxhash.xxh3_64()
    for part in blocks.in_parts(name, content_bytes):
        digest.update(*blocks.read_checked(folder, [part]))
    return digest.hexdigest()

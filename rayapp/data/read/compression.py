"""Compressed files as streams of their content. Damage anywhere in one is an error."""

import io
import lzma
import re
from typing import IO, Any

EXTENSIONS = {
    **{".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"},
    **{".bz2": "bz2", ".bzip2": "bz2", ".xz": "xz"},
}
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd begins with a skippable frame.
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
_SIGNATURE_BYTES = 10
_READ_BYTES = 1 << 16


def compression_of(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def decompressed(raw: IO[bytes]) -> IO[bytes]:
    """Decompress a file whose name says that it is compressed. Its first bytes say how."""
    head = raw.read(_SIGNATURE_BYTES)
    raw.seek(0)
    if head.startswith(b"PAR1"):  # pandas suggests x.parquet.gzip for Parquet that is compressed inside.
        return raw
    if not (compression := compression_of(head)):
        raise ValueError(
            "it is named as compressed, but does not begin like gzip, zstd, xz or bzip2. If it is unpacked, "
            "rename it. If it is a later part of an archive that was cut by size, join the parts with `cat`"
        )
    if compression == "xz":
        return io.BufferedReader(_Xz(raw))
    import pyarrow

    return pyarrow.CompressedInputStream(raw, compression)


class _Xz(io.RawIOBase):
    """Reads xz. `lzma.open` stops silently at padding between streams, and at a later stream's damaged start."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._stream = raw, lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (packed := self._next_input()) is not None:
            try:
                content = self._stream.decompress(packed, len(buffer))
            except lzma.LZMAError as error:
                raise OSError(f"xz decompress failed: {error}") from None
            if content:
                buffer[: len(content)] = content
                return len(content)
        return 0

    def _next_input(self) -> bytes | None:
        """More compressed bytes, or None after the last stream."""
        if self._stream.eof:
            packed = self._stream.unused_data
            while not (packed := packed.lstrip(b"\0")):
                if not (packed := self._raw.read(_READ_BYTES)):
                    return None
            self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            return packed
        if not self._stream.needs_input:
            return b""
        if not (packed := self._raw.read(_READ_BYTES)):
            raise OSError("Truncated compressed stream")
        return packed

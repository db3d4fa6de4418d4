"""A file's format and compression: by its name or, where that says nothing, by its first bytes."""

import codecs
import json
import os
import re
from typing import IO, NamedTuple

from rayapp import storage
from rayapp.data.read import compression
from rayapp.data.read.formats import MAX_RECORD_CHARS, OR_EXCLUDE

COLUMNAR = ("parquet", "arrow")
DELIMITED = ("csv", "tsv")
HEAD_BYTES = 1 << 16

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv", ".conllu": "conllu", ".wet": "wet"},
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
}
_MEGATRON = (".bin", ".idx")
# A corpus may have millions of these, so they are not opened to be listed.
_TEXT_EXTENSIONS = re.compile(r"\.(txt|text|md|rst|tex|html?|xml|py|js|ts|c|h|cc|cpp|java|go|rs|rb|php|sh)")
# As in a.jsonl.00001, a.json-00001-of-00064, a.csv.part3, a.jsonl07, and a.tsv.aa from `split`.
_NUMBER = r"(?:[._-]?(?:part|shard|chunk|split)[._-]?|[._-]|(?=\d\d))\d{1,20}(?:[_-]of[_-]\d{1,20})?"
_PART = re.compile(rf"(?:{_NUMBER}|[._-](?:part[._-]?)?(?!br|bz)[ab][a-z])$")
_OWN_SIGNATURES = {
    "parquet": re.compile(rb"PAR1[\x00-\x1f]"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff...\0\x10\0\0\0", re.DOTALL),
    "wet": re.compile(rb"WARC/\d\.\d+\r?\n"),
}
_LFS_POINTER = b"version https://git-lfs"
_UNPACK = "Unpack it, and name the files inside"
_AS_TEXT = "Extract its text"
_AS_RECORDS = "Export its records as JSON Lines, CSV or Parquet"
_FOREIGN = [
    (rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|mimetype)", "an office document or e-book", "Save it as CSV or as plain text"),
    (rb"\xd0\xcf\x11\xe0", "an Excel or Word file", "Save it as CSV or as plain text"),
    (rb"PK\x03\x04.{26}[^\0/]{1,200}/data\.pkl", "a PyTorch file", _AS_RECORDS),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "an LZ4 file", "Unpack it"),
    (rb"\x5d\0\0.\0", "an LZMA file", "Unpack it"),
    (rb"%PDF-", "a PDF document", _AS_TEXT),
    (rb"\x89PNG", "a PNG image", _AS_TEXT),
    (rb"\xff\xd8\xff", "a JPEG image", _AS_TEXT),
    (rb"GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", "an image", _AS_TEXT),
    (rb"RIFF|OggS|fLaC|ID3[\x02-\x04]|....ftyp", "a sound or video file", _AS_TEXT),
    (rb"SQLite format 3\0", "an SQLite database", _AS_RECORDS),
    (rb"\x89HDF", "an HDF5 file", _AS_RECORDS),
    (rb"\x93NUMPY", "a NumPy array", _AS_RECORDS),
    (rb"\x80[\x02-\x05]", "a Python pickle", _AS_RECORDS),
    (rb"Obj\x01", "an Avro file", _AS_RECORDS),
    (rb"ORC[\x00-\x1f]", "an ORC file", _AS_RECORDS),
    (rb"FEA1\0", "a Feather file of version 1", _AS_RECORDS),
    (_LFS_POINTER, "a Git LFS pointer", "Fetch its content with `git lfs pull`"),
    (rb'GGUF|....\0\0\0\0\{"', "a model's weights", "Move it away"),
]  # fmt: skip
_ABOVE_RECORDS = re.compile(rb"^(#|//|```)|\}$")
_JSON_ARRAY = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"[^"\n]*"\s*:')
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])
_MOST_CONTROLS = 0.03


class FileType(NamedTuple):
    format: str
    compression: str | None
    binary: bool = False
    """Whether its first bytes showed that it is neither text nor in a format of ours."""


def type_by_name(path: str) -> FileType:
    _, extension, packed = _split_name(path)
    return FileType("megatron" if extension in _MEGATRON else _FORMATS.get(extension, "text"), packed)


def is_numbered_part(path: str) -> bool:
    stem, extension = os.path.splitext(name := path.lower())
    return bool(_PART.search(stem if extension in compression.EXTENSIONS else name))


def name_leaves_type_open(path: str) -> bool:
    stem, extension, _ = _split_name(path)
    if _TEXT_EXTENSIONS.fullmatch(extension):
        return os.path.splitext(stem)[1] in _FORMATS  # As a browser or Notepad saves a.jsonl.txt.
    return type_by_name(path).format == "text"


def open_for_head(uri: str) -> IO[bytes]:
    """Open with small blocks, since a store's client would otherwise fetch up to 50 MB at the first read."""
    fs, path = storage.filesystem(uri)
    return fs.open(path, "rb", block_size=HEAD_BYTES)


@storage.retrying
def type_by_content(uri: str, path: str) -> FileType:
    with open_for_head(uri) as raw:
        head, named = raw.read(HEAD_BYTES), type_by_name(path)
        stream, packed = raw, named.compression or compression.compression_of(head)
        try:
            if packed:
                raw.seek(0)
                head = (stream := compression.decompressed(raw)).read(HEAD_BYTES)
            if format := _own_format(head):
                return FileType(format, packed)
            if _is_binary(head):
                return FileType("text", packed, binary=True)
            lettered = re.search("[a-z]", _split_name(path)[1])
            if not lettered and _JSON_ARRAY.match(head):
                return FileType("json", packed)
            return FileType("jsonl" if _is_json_lines(head, stream, 2 if lettered else 1) else "text", packed)
        except (OSError, ValueError) as error:
            if storage.is_transient(error):
                raise
            return FileType("text", packed)  # The damage is reported when it is read.


def binary_cause(head: bytes) -> str | None:
    """Say what kind of binary file begins with `head`, and the remedy. None for text, in any encoding."""
    if head.startswith(_LFS_POINTER):
        return foreign_cause(head)
    if packed := compression.compression_of(head):
        extension = next(key for key, name in compression.EXTENSIONS.items() if name == packed)
        return f"this is compressed with {packed}, and its name does not say so. Unpack it, or add {extension} to the name"
    if (format := _own_format(head)) in COLUMNAR:
        return f"this is {format.title()}, and not text. End its name in .{format}"
    if format or not _is_binary(head):
        return None
    return foreign_cause(head) or f"this is a binary file, and not text. Move it away, {OR_EXCLUDE}"


def foreign_cause(head: bytes) -> str | None:
    """Name the format and the remedy, if `head` has the signature of a format that is not read."""
    for signature, description, remedy in _FOREIGN:
        if re.match(signature, head, re.DOTALL):
            return f"this is {description}, which rayapp does not read. {remedy}, {OR_EXCLUDE}"
    return None


def _split_name(path: str) -> tuple[str, str, str | None]:
    """Split into stem, extension and compression. A part's number may stand before or after the last."""
    stem, extension = _split_extension(os.path.basename(path).lower())
    packed = compression.EXTENSIONS.get(extension)
    return (*(_split_extension(stem) if packed else (stem, extension)), packed)


def _split_extension(name: str) -> tuple[str, str]:
    """Like `splitext`, but drops a part's number that follows an extension of ours."""
    bare = name
    while not bare.endswith((*_FORMATS, *compression.EXTENSIONS)):
        bare, numbers = _PART.subn("", bare)
        if not numbers:
            return os.path.splitext(name)
    return os.path.splitext(bare)


def _own_format(head: bytes) -> str | None:
    return next((name for name, signature in _OWN_SIGNATURES.items() if signature.match(head)), None)


def _is_binary(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return False
    if foreign_cause(head) and not _is_utf8(head):
        return True
    halves = (head[::2], head[1::2]), (head[1::2], head[::2])
    if any(high.count(0) > 0.7 * len(high) and not _has_controls(low) for high, low in halves):
        return False  # UTF-16 without its byte-order mark.
    return _has_controls(head) and not _is_utf8(head)


def _is_utf8(head: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False


def _has_controls(content: bytes) -> bool:
    return len(content) - len(content.translate(None, _CONTROLS)) > max(1, _MOST_CONTROLS * len(content))


def _is_json_lines(head: bytes, rest: IO[bytes], fewest: int) -> bool:
    """`fewest` is 2 where one object alone is more likely a document, such as a notebook or a source map."""
    head = head.removeprefix(codecs.BOM_UTF8).lstrip()
    while head.startswith(b"{") and b"\n" not in head.rstrip() and len(head) < MAX_RECORD_CHARS:
        if not (more := rest.read(len(head))):
            break
        head += more
    lines = [line.strip() for line in head.splitlines() if line.strip()][:3]
    if lines and _is_object(lines[0]):
        return len(lines) >= fewest and all(line.startswith(b"{") for line in lines[1:2])
    # It may begin with a comment, or within a record if it was cut by size.
    return len(lines) == 3 and bool(_ABOVE_RECORDS.search(lines[0])) and all(map(_is_object, lines[1:]))


def _is_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and bool(json.loads(line.decode(errors="replace")))
    except (ValueError, RecursionError):
        return False

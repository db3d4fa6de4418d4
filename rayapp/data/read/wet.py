"""Common Crawl's WET files: WARC records of the type `conversion`, each with the text of one page."""

import io
from typing import IO

from rayapp.data.read import formats
from rayapp.data.read.formats import BadFile, BadRecord, Records

_MAX_HEADER_BYTES = 1 << 20
# After this many records without any text, the file is taken for a WARC or WAT file.
_MOST_OTHER_RECORDS = 100


def pages(raw: IO[bytes], column: str | None) -> Records:
    """Yield a record for each page, with its `text`, `url` and WARC headers. Its line is that of `WARC/1.0`."""
    stream, line = io.BufferedReader(raw), 0  # type: ignore[type-var]
    has_text, others = False, 0
    while version := stream.readline(_MAX_HEADER_BYTES):
        line += 1
        if version.isspace():
            continue
        if not version.startswith(b"WARC/"):
            cause = "a record should begin here, with 'WARC/1.0'"
            raise BadFile(line, cause + ", by the Content-Length of the one before" * (line > 1))
        headers, header_lines = _headers(stream, line)
        folded = {name.lower(): value for name, value in headers.items()}
        body = _body(stream, folded.get("content-length", ""), line)
        if folded.get("warc-type") == "conversion":
            has_text = True
            yield _page(line, body, headers | {"url": folded.get("warc-target-uri", "")}, column)
        elif folded.get("warc-type") != "warcinfo":
            others += 1
        if others > _MOST_OTHER_RECORDS and not has_text:
            break
        line += header_lines + body.count(b"\n")
    if others and not has_text:
        cause = "this WARC file holds a crawl's responses or metadata, and no extracted text"
        raise BadFile(1, f"{cause}. Use the crawl's WET files")


def _page(line: int, body: bytes, fields: dict[str, str], column: str | None) -> formats.Record:
    page = formats.plain_document(line, body.decode(errors="surrogateescape").replace("\r\n", "\n"))
    if isinstance(page, BadRecord):
        return BadRecord(line, "this page is not UTF-8 text, or holds a NUL")
    if len(page.text) > formats.MAX_RECORD_CHARS:
        return BadRecord(line, formats.TOO_LONG)
    return formats.field(line, {"text": page.text, **fields}, column)


def _headers(stream: IO[bytes], line: int) -> tuple[dict[str, str], int]:
    """A record's headers, and the number of their lines, including the blank one that ends them."""
    headers, lines, room = {}, 1, _MAX_HEADER_BYTES
    while (header := stream.readline(room)).strip():
        name, _, value = header.decode(errors="replace").partition(":")
        headers[name.strip()] = value.strip()
        lines, room = lines + 1, room - len(header)
    if not header:
        raise BadFile(line, "this record's headers do not end. If the file is cut off, copy it again")
    return headers, lines


def _body(stream: IO[bytes], length: str, line: int) -> bytes:
    if not (length.isdecimal() and len(length) < 20):
        raise BadFile(line, "this record has no Content-Length")
    if int(length) > 4 * formats.MAX_RECORD_CHARS:
        raise BadFile(line, formats.TOO_LONG)
    if len(body := stream.read(int(length))) < int(length):
        raise BadFile(line, "the file ends within this record. Copy or download it again")
    return body

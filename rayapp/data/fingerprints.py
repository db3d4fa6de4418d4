"""What a file holds, as a short string. Never its path or age: jobs copy files."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import xxhash

from rayapp import storage
from rayapp.data.files import InputFile
from rayapp.errors import UserError, brief

# A second write within one tick of the file system's clock leaves the same stamp.
_SETTLED_SECONDS = 2
_THREAD_WORTHY_BYTES = 1 << 20


def fingerprint_files(files: list[InputFile], cache_uri: str) -> list[str]:
    """One fingerprint a file. Local files are read only when they changed since the cache saw them."""
    try:
        cached = storage.read_json(cache_uri)
    except (FileNotFoundError, UserError):
        cached = {}
    started = time.time()
    unknown = [file for file in files if not file.content_tag and _cache_key(file) not in cached]
    with ThreadPoolExecutor(8) as pool:
        slow = [file for file in unknown if file.size >= _THREAD_WORTHY_BYTES or not file.stamp]
        hashed = dict(zip(slow, pool.map(_hash, slow), strict=True))
    hashed |= {file: _hash(file) for file in unknown if file not in hashed}

    fingerprints = [file.content_tag or hashed.get(file) or cached[_cache_key(file)] for file in files]
    if any(file.stamp for file in hashed):
        settled = {
            _cache_key(file): fingerprint
            for file, fingerprint in zip(files, fingerprints, strict=True)
            if file.stamp and (file not in hashed or os.stat(file.uri).st_ctime < started - _SETTLED_SECONDS)
        }
        storage.write_json(cache_uri, settled)
    return fingerprints


def fingerprint_file(file: InputFile) -> str:
    return file.content_tag or _hash(file)


def _cache_key(file: InputFile) -> str:
    return f"{file.uri}@{file.stamp}"


def _hash(file: InputFile) -> str:
    try:
        with storage.open_file(file.uri) as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {brief(error)}.") from None

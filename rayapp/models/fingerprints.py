"""Tells models apart by their files, wherever those lie, without reading all their weights."""

import xxhash

from rayapp import storage
from rayapp.data.adapter_folders import bases_of, is_hub_name

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def model_fingerprint(location: str) -> str:
    """A hub model goes by its name, and a folder by evenly spread samples of its weights."""
    digest = xxhash.xxh3_128()
    for one in (location, *bases_of(location)):
        if is_hub_name(one):
            digest.update(one.encode())
            continue
        sizes = {
            name: size for name, size in storage.file_sizes(one).items() if name.endswith(".safetensors")
        }
        ranges = [
            (name, start, min(size, start + _SAMPLE_BYTES))
            for name, size in sorted(sizes.items())
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        ]
        digest.update(b"".join(storage.read_ranges(one, ranges)))
    return digest.hexdigest()

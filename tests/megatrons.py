"""Megatron's token files, written and read without rayapp."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}
EOD = 99


def corpus_bytes(documents, dtype="uint16"):
    """Of the .bin and the .idx. A document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    count, offsets, boundaries = len(sequences), [0], [0]
    for sequence in sequences:
        offsets.append(offsets[-1] + len(sequence) * np.dtype(dtype).itemsize)
    for document in documents:
        boundaries.append(boundaries[-1] + len(document))
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], count, len(boundaries))
    index += struct.pack(
        f"<{count}i{count}q{len(boundaries)}q", *map(len, sequences), *offsets[:-1], *boundaries
    )
    return np.array([token for sequence in sequences for token in sequence], dtype).tobytes(), index


def write_corpus(prefix, documents, dtype="uint16"):
    for end, content in zip(("bin", "idx"), corpus_bytes(documents, dtype), strict=True):
        Path(f"{prefix}.{end}").write_bytes(content)
    return str(prefix)


def read_corpus(prefix):
    return tuple(Path(f"{prefix}.{end}").read_bytes() for end in ("bin", "idx"))


def random_documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [[[*rng.integers(EOD, size=rng.integers(1, 30)).tolist(), EOD]] for _ in range(count)]

import random

import pytest

from rayapp import storage
from rayapp.data.shards import blocks

CONTENT = random.Random(0).randbytes(40 * blocks.CONTENT_BYTES + 17)


def write(folder, name, content=CONTENT):
    with storage.atomic_writer(f"{folder}/{name}") as file:
        writer = blocks.BlockWriter(file, name)
        for start in range(0, len(content), 7001):
            writer.write(content[start : start + 7001])
        writer.pad()


def test_any_ranges_come_back_as_they_were_written(tmp_path):
    rng, files = random.Random(1), {"a": CONTENT, "b": CONTENT[::-1]}
    for name, content in files.items():
        write(tmp_path, name, content)
    edges = [
        0,
        1,
        blocks.CONTENT_BYTES,
        2 * blocks.CONTENT_BYTES,
        len(CONTENT),
        *rng.sample(range(len(CONTENT)), 9),
    ]
    ranges = [(rng.choice("ab"), start, end) for start in edges for end in edges if start <= end]
    assert blocks.read_checked(str(tmp_path), ranges) == [
        files[name][start:end] for name, start, end in ranges
    ]


def test_a_block_passes_only_in_its_own_place(tmp_path):
    write(tmp_path, "a")
    stored, size = (tmp_path / "a").read_bytes(), blocks.BLOCK_BYTES
    (tmp_path / "b").write_bytes(stored)
    (tmp_path / "a").write_bytes(stored[size : 2 * size] + stored[:size] + stored[2 * size :])
    for name in "ab":
        with pytest.raises(blocks.DamagedTokens, match="at byte 0 fails its checksum"):
            blocks.read_checked(str(tmp_path), [(name, 5, 6)])


def test_checking_takes_no_more_requests_to_a_store(s3, monkeypatch):
    bucket, content = s3.new_bucket(), CONTENT * 80
    write(bucket, "a", content)
    storage.write_bytes(f"{bucket}/plain", content)
    starts = [0, 900, 1000, 1 << 20, 2 << 20, (2 << 20) + 5000]
    kind, requests = type(storage.filesystem(bucket)[0]), []
    real = kind._call_s3
    monkeypatch.setattr(
        kind, "_call_s3", lambda *args, **more: requests.append(more["Key"]) or real(*args, **more)
    )
    for read, name in ((blocks.read_checked, "a"), (blocks.read_unchecked, "plain")):
        assert read(bucket, [(name, start, start + 4096) for start in starts]) == [
            content[start : start + 4096] for start in starts
        ]
    assert requests == ["a"] * 3 + ["plain"] * 3

"""The cache by itself, on a real S3 server that counts its requests."""

import errno
import multiprocessing
import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.storage import ChunkCache, cache_space, chunk_cache

CHUNK, CHUNKS = 20_000, 10
CONTENT = random.Random(0).randbytes(CHUNK * CHUNKS - 77)
EVERY_CHUNK = [("a", start + 5, start + 50) for start in range(0, len(CONTENT), CHUNK)]
ROOMY, FOUR_CHUNKS = 10**7, int(4.5 * CHUNK)


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(chunk_cache, "CHUNK_BYTES", CHUNK)
    bucket = s3.new_folder()
    storage.write_bytes(f"{bucket}/a", CONTENT)
    return bucket


@pytest.fixture
def read(s3, bucket):
    """Checks what is read, and returns the traffic that it took."""

    def read(cache, ranges=EVERY_CHUNK, content=CONTENT):
        before = s3.traffic(bucket)
        assert cache.serve(lambda: storage.read_through_cache(bucket, ranges)) == [
            content[start:end] for _, start, end in ranges
        ]
        return s3.traffic(bucket) - before

    return read


def files(cache):
    return sorted((cache.space.folder / "files").iterdir())


def used(cache):
    return sum(file.stat().st_size for file in files(cache))


def test_each_chunk_is_downloaded_once_and_serves_any_range(read):
    cache, rng = ChunkCache.open(None), random.Random(1)
    traffic = read(cache)
    assert (traffic["GET"], traffic["bytes"]) == (
        2 * CHUNKS,
        len(CONTENT),
    )  # SeaweedFS counts a HEAD as a GET.
    starts = [rng.randrange(len(CONTENT)) for _ in range(300)]
    ranges = [("a", start, min(len(CONTENT), start + rng.randrange(3 * CHUNK))) for start in starts]
    assert not read(cache, [*ranges, ("a", 9, 9), ("a", len(CONTENT) - 3, len(CONTENT) + 3)])
    read(cache, [("a", len(CONTENT) - 3, len(CONTENT) + 2 * CHUNK)])


def test_a_restart_asks_for_versions_once_and_downloads_nothing(read):
    read(ChunkCache.open(ROOMY))
    again = replace(ChunkCache.open(ROOMY), fills=False)
    traffic = read(again)
    assert (traffic["requests"], traffic["bytes"]) == (CHUNKS, 0)
    assert not read(again)


@pytest.mark.parametrize("fills", [True, False])
def test_a_replaced_or_deleted_file_is_not_masked(read, bucket, fills):
    read(ChunkCache.open(ROOMY))
    storage.write_bytes(f"{bucket}/a", CONTENT[::-1])
    read(replace(ChunkCache.open(ROOMY), fills=fills), content=CONTENT[::-1])
    storage.remove(f"{bucket}/a")
    with pytest.raises(FileNotFoundError):
        read(replace(ChunkCache.open(ROOMY), fills=fills))


def test_a_copy_from_the_future_is_not_trusted(read, bucket):
    read(cache := ChunkCache.open(ROOMY))
    for file in files(cache):
        os.utime(file, (2**32, 2**32))
    storage.write_bytes(f"{bucket}/a", CONTENT[::-1])
    read(ChunkCache.open(ROOMY), content=CONTENT[::-1])


@pytest.mark.parametrize("way", ["header", "byte", "truncated", "emptied", "another chunk"])
def test_a_damaged_copy_is_fetched_again(read, way):
    read(cache := ChunkCache.open(ROOMY))
    file, other = files(cache)[:2]
    good = file.read_bytes()
    damaged = {
        "header": b"\7" + good[1:],
        "byte": good[:5000] + bytes([good[5000] ^ 1]) + good[5001:],
        "truncated": good[:2048],
        "emptied": b"",
        "another chunk": other.read_bytes(),
    }
    file.write_bytes(damaged[way])
    assert read(cache, [("a", 0, len(CONTENT))])["requests"] == 2
    assert file.read_bytes() == good


def test_what_the_reader_finds_damaged_is_dropped_and_read_from_the_store(bucket):
    def checked():
        if (found := storage.read_through_cache(bucket, [("a", 0, 4)])) != [b"good"]:
            raise Damaged(f"{bucket}/a", "it is bad")
        return found

    cache = ChunkCache.open(ROOMY)
    with pytest.raises(Damaged):
        cache.serve(checked)
    assert not files(cache)
    cache.serve(lambda: storage.read_through_cache(bucket, [("a", 0, 4)]))
    storage.write_bytes(f"{bucket}/a", b"good")
    assert cache.serve(checked) == [b"good"]


def test_a_run_that_does_not_fit_keeps_its_first_chunks(read):
    read(cache := ChunkCache.open(FOUR_CHUNKS))
    kept = files(cache)
    assert len(kept) == 4 and used(cache) <= FOUR_CHUNKS
    for one in EVERY_CHUNK * 2:
        chunk_cache._paused_until.clear()  # As in a new process.
        assert read(cache, [one])["bytes"] <= 45
    assert files(cache) == kept


def test_a_later_run_evicts_and_an_earlier_one_does_not_evict_back(read):
    read(earlier := ChunkCache.open(FOUR_CHUNKS), EVERY_CHUNK[:4])
    read(later := ChunkCache.open(FOUR_CHUNKS), EVERY_CHUNK[4:8])
    read(earlier, EVERY_CHUNK[:4])
    assert not read(later, EVERY_CHUNK[4:8])
    assert used(later) <= FOUR_CHUNKS


def test_a_lower_bound_evicts_the_oldest_and_what_a_killed_process_left(read):
    cache = ChunkCache.open(ROOMY)
    (left := cache.space.path("0.partial")).write_bytes(bytes(CHUNK))
    for one in EVERY_CHUNK:
        read(cache, [one])
    cache = ChunkCache.open(FOUR_CHUNKS)
    assert used(cache) <= FOUR_CHUNKS and not left.exists()
    assert not read(cache, EVERY_CHUNK[-3:])["bytes"]


def test_one_read_downloads_a_bounded_amount_and_the_most_wanted_first(read, monkeypatch):
    monkeypatch.setattr(chunk_cache, "_DOWNLOAD_BYTES_PER_READ", 2 * CHUNK)
    monkeypatch.setattr(chunk_cache, "_THREADS", 1)
    wanted = [("a", 7 * CHUNK, 7 * CHUNK + 9)]
    read(cache := ChunkCache.open(ROOMY), EVERY_CHUNK + wanted)
    assert len(files(cache)) == 2 and not read(cache, wanted)


def read_in_process(cache, bucket, barrier):
    chunk_cache.CHUNK_BYTES = CHUNK
    storage.exists(f"{bucket}/a")
    barrier.wait()
    return cache.serve(lambda: storage.read_through_cache(bucket, [("a", 0, len(CONTENT))]))


def test_processes_share_downloads_and_the_bound(s3, bucket):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(3, context) as pool:

        def read_together(cache):
            arguments = cache, bucket, manager.Barrier(3)
            reads = [pool.submit(read_in_process, *arguments) for _ in range(3)]
            assert [one.result() for one in reads] == [[CONTENT]] * 3

        before = s3.traffic(bucket)
        read_together(cache := ChunkCache.open(ROOMY))
        assert len(CONTENT) <= (s3.traffic(bucket) - before)["bytes"] < len(CONTENT) + CHUNK
        shutil.rmtree(cache.space.folder)
        read_together(cache := ChunkCache.open(FOUR_CHUNKS))
        assert len(files(cache)) == 4


def test_a_frozen_download_holds_up_no_one(read, bucket, monkeypatch):
    monkeypatch.setattr(chunk_cache, "LOCK_SECONDS", 0.1)
    cache = ChunkCache.open(ROOMY)
    with cache.space.lock_file(chunk_cache._Chunk(f"{bucket}/a", 0).name, 1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(read, cache, EVERY_CHUNK[:1]).result()["bytes"] == 45
        monkeypatch.setattr(chunk_cache, "LOCK_SECONDS", 60)  # It is not waited for a second time.
        assert pool.submit(read, cache, EVERY_CHUNK[:1]).result(30)["bytes"] == 45
    read(cache)
    assert not read(cache)


def test_the_folder_may_be_deleted_during_a_run(read):
    read(cache := ChunkCache.open(ROOMY))
    shutil.rmtree(cache.space.folder)
    read(cache)
    assert not read(cache)


def test_a_full_disk_is_told_once_and_not_tried_again_at_once(read, monkeypatch, caplog):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(chunk_cache.BlockWriter, "write", write)
    read(cache := ChunkCache.open(ROOMY), EVERY_CHUNK[:1])
    assert read(cache, EVERY_CHUNK[:1])["bytes"] == 45 and not files(cache)
    assert caplog.text.count("No space left") == 1


def test_the_default_is_half_the_free_disk_and_no_bound_fills_it(read, monkeypatch):
    disk = SimpleNamespace(total=2 * 10**7, free=ROOMY)
    monkeypatch.setattr(cache_space.shutil, "disk_usage", lambda _: disk)
    cache = ChunkCache.open(None)
    assert cache.space.bound == ROOMY // 2
    disk.free = disk.total // 20
    read(cache)
    assert not files(cache)


def test_a_folder_that_cannot_be_made_means_no_cache(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert ChunkCache.open(None) is None
    assert "XDG_CACHE_HOME" in caplog.text

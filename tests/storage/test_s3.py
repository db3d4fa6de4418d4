"""Against a real S3 server."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rayapp
from rayapp import storage
from rayapp.storage import folders
from tests.helpers import cli, curve
from tests.processes import free_port


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


def test_near_ranges_share_a_request(bucket, monkeypatch):
    rng = random.Random(0)
    files = {"a": rng.randbytes(3 << 20), "b": rng.randbytes(1000)}
    for name, content in files.items():
        storage.write_bytes(f"{bucket}/{name}", content)
    starts = [("a", base + rng.randrange(50_000)) for base in (0, 2 << 20) for _ in range(50)]
    ranges = [(name, start, start + rng.randint(1, 900)) for name, start in [*starts, *starts[:5], ("b", 7)]]
    rng.shuffle(ranges)
    kind, requests = type(storage.filesystem(bucket)[0]), []
    real = kind._cat_file
    monkeypatch.setattr(kind, "_cat_file", lambda *args, **more: requests.append(more) or real(*args, **more))
    assert storage.read_ranges(bucket, ranges) == [files[name][start:end] for name, start, end in ranges]
    assert len(requests) == 3


def test_ranges_past_the_end_come_back_short(bucket):
    storage.write_bytes(f"{bucket}/a", b"0123456789")
    assert storage.read_ranges(bucket, [("a", 8, 12), ("a", 1 << 20, 2 << 20)]) == [b"89", b""]


def test_an_outage_is_waited_out_and_never_taken_for_absence(s3, bucket):
    storage.write_bytes(f"{bucket}/folder/a", b"kept")
    assert storage.exists(f"{bucket}/folder/a")
    with ThreadPoolExecutor(5) as pool:
        with s3.down():
            answers = [
                pool.submit(storage.exists, f"{bucket}/folder/a"),
                pool.submit(storage.list_names, f"{bucket}/folder"),
                pool.submit(storage.read_ranges, f"{bucket}/folder", [("a", 1, 3)]),
                pool.submit(storage.write_bytes, f"{bucket}/b", b"new"),
            ]
            time.sleep(16)  # Beyond the retries of the S3 client itself.
        assert [answer.result() for answer in answers] == [True, ["a"], [b"ep"], None]
    assert storage.read_bytes(f"{bucket}/b") == b"new"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "Forbidden"),
        ("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}", "Could not connect"),
    ],
    ids=["key", "endpoint"],
)
def test_a_store_that_cannot_be_used_is_one_line(bucket, recipe, variable, value, message):
    done = cli("train", recipe, f"storage={bucket}", "--local", AWS_MAX_ATTEMPTS="1", **{variable: value})
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


def test_a_whole_run_and_its_model(bucket, recipe, tmp_path, unbroken, monkeypatch):
    result = rayapp.train(recipe, [f"storage={bucket}/runs"], local=True)
    (tmp_path / "metrics.jsonl").write_bytes(storage.read_bytes(f"{result.folder}/metrics.jsonl"))
    assert curve(tmp_path) == curve(unbroken.folder)

    downloads, copy = [], folders.copy_file
    monkeypatch.setattr(
        folders, "copy_file", lambda source, target: downloads.append(source) or copy(source, target)
    )
    model = f"{result.folder}/model"
    assert not list(Path(storage.local_copy(model, weights=False)).glob("*.safetensors"))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(storage.local_copy, [model] * 4))) == 1
    assert rayapp.generate(result.folder, "the", temperature=0) == rayapp.generate(
        unbroken.folder, "the", temperature=0
    )
    assert sorted(source for source in downloads if source.startswith(bucket)) == [
        f"{model}/{name}" for name in storage.list_names(model)
    ]


@pytest.mark.parametrize("way", ["byte", "truncated", "emptied", "deleted"])
def test_a_damaged_shard_and_model_are_made_again(bucket, recipe, way):
    overrides = [f"storage={bucket}"]
    run = rayapp.train(recipe, overrides, local=True).folder
    shard = next(name for name in storage.list_names(f"{bucket}/tokens") if name.endswith(".shard"))
    files = {
        uri: storage.read_bytes(uri) for uri in (f"{bucket}/tokens/{shard}", f"{run}/model/model.safetensors")
    }
    for uri, content in files.items():
        damaged = {"byte": b"!" + content[1:], "truncated": content[:100], "emptied": b""}
        storage.write_bytes(uri, damaged[way]) if way in damaged else storage.remove(uri)
    assert len(rayapp.verify(run).problems) == 2
    rayapp.train(recipe, overrides, local=True)
    for step in range(1, 13):  # A changed byte is noticed only when it is read.
        rayapp.peek(recipe, overrides, step=step, local=True)
    assert files == {uri: storage.read_bytes(uri) for uri in files}
    assert rayapp.verify(run).ok

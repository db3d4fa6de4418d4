"""Runs whose tokens lie in a bucket read the same batches through the cache."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest

import rayapp
from rayapp import storage
from rayapp.data.order.example_batches import reader_of
from rayapp.data.shards.caching import RemoteTokens
from rayapp.data.shards.megatron_files import write_index
from rayapp.errors import UserError
from rayapp.pipeline.inputs import preview_corpus
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start
from tests.helpers import curve, sentences


def cached(tmp_path):
    return list(tmp_path.glob("cache/rayapp/chunks/files/*"))


def write_token_files(prefix, tokens):
    storage.write_bytes(f"{prefix}.bin", tokens.tobytes())
    with storage.atomic_writer(f"{prefix}.idx") as file:
        write_index(file, tokens.dtype, np.full(len(tokens) // 20, 20), np.ones(len(tokens) // 20, int))


def reader_for(recipe, overrides):
    recipe = load_recipe(recipe, overrides)
    start = Start.of(recipe)
    return reader_of(
        recipe, preview_corpus(recipe, start, Progress(sys.stderr), True), start.run.tokens_folder
    )


def hashes(reader):
    reader = pickle.loads(pickle.dumps(reader))  # As a Ray Data task gets it.
    steps = [one for rank in range(2) for one in reader.read_steps(range(1, 13), rank, 2)]
    return [batch.row_hash_sum() for batch in (*steps, *reader.read_validation().values())]


@pytest.mark.parametrize("kind", ["text", "documents", "examples", "in place"])
def test_every_kind_of_file_is_served_without_a_request(s3, recipe, tmp_path, chat_model, kind):
    bucket = s3.new_folder()
    chats = [
        {"messages": [{"role": role, "content": text} for role in ("user", "assistant")]}
        for text in sentences(100)
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    write_token_files(f"{bucket}/web", np.random.default_rng(0).integers(0, 99, 8000, "<u2"))
    overrides = {
        "text": {},
        "documents": {"data.order": "documents", "data.sources": {"a": str(tmp_path / "a.jsonl")}},
        "examples": {
            "model": {"pretrained": str(chat_model)},
            "tokenizer": None,
            "train.objective": "sft",
            "data.sequence_length": 256,
            "data.sources": {"chats": str(tmp_path / "chats.jsonl")},
        },
        "in place": {"tokenizer": "null:99", "data.order": "megatron", "data.sources": f"{bucket}/web"},
    }
    reader = reader_for(recipe, overrides[kind] | {"storage": f"{bucket}/runs"})
    direct = hashes(reader)
    assert not cached(tmp_path)
    reader.use_cache(0, 2)
    assert hashes(reader) == direct
    before = s3.traffic(bucket)
    assert hashes(reader) == direct
    assert s3.traffic(bucket) == before


def test_a_megatron_file_that_is_replaced_between_runs(s3, recipe, tmp_path):
    prefix, found = f"{s3.new_folder()}/web", []
    for seed in (0, 1):
        write_token_files(prefix, np.random.default_rng(seed).integers(0, 99, 8000, "<u2"))
        reader = reader_for(recipe, {"tokenizer": "null:99", "data.sources": prefix})
        found.append(hashes(reader))
        reader.use_cache(0, 2)
        assert hashes(reader) == found[-1] and cached(tmp_path)
    assert found[0] != found[1]


def test_training_fills_the_cache_and_damage_in_the_store_is_still_repaired(s3, recipe, tmp_path, unbroken):
    bucket = s3.new_folder()

    def train(*overrides):
        folder = rayapp.train(recipe, [f"storage={bucket}", *overrides], local=True).folder
        (tmp_path / "metrics.jsonl").write_bytes(storage.read_bytes(f"{folder}/metrics.jsonl"))
        assert curve(tmp_path) == curve(unbroken.folder)

    train("name=first")
    shards = [f"{bucket}/tokens/{one}" for one in storage.list_names(f"{bucket}/tokens") if ".shard" in one]
    assert len(cached(tmp_path)) == len(shards) == 2
    good = storage.read_bytes(shards[0])
    storage.write_bytes(shards[0], bytes(len(good) // 2) + good[len(good) // 2 :])
    train("name=second")
    assert storage.read_bytes(shards[0]) == good
    shutil.rmtree(tmp_path / "cache")
    train("name=third", "cluster.cache_gb=0")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("gigabytes", "rows", "workers", "fills"),
    [
        (1, 10**6, 12, True),
        (3, 10**6, 12, True),  # A third of it fits.
        (10, 10**9, 12, False),
        (1, 1000, 1, False),  # Its rows cost less than the download.
        (1, 10**4, 8, True),
        (1, 10**4, 256, False),  # Each node would download it, for few rows.
    ],
)
def test_tokens_are_downloaded_only_if_that_pays(
    recipe, tmp_path, monkeypatch, gigabytes, rows, workers, fills
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tokens = RemoteTokens(gigabytes * 10**9, 60, 1)
    assert tokens.open_cache(load_recipe(recipe, ["cluster.cache_gb=1"]), rows, workers).fills == fills


@pytest.mark.parametrize("value", ["-1", "true", "50GB", ".inf"])
def test_the_bound_is_a_number(recipe, value):
    with pytest.raises(UserError, match="a number of gigabytes, or 0 for no cache"):
        load_recipe(recipe, [f"cluster.cache_gb={value}"])

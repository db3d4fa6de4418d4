import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import rayapp
from rayapp.compat.megatron import NullTokenizer, build_datasets
from rayapp.data.order.batches import BatchReader, format_hash
from rayapp.recipe import load_recipe
from rayapp.runs.folder import RunFolder
from tests.chats import refused
from tests.helpers import GPT2, LLAMA, curve, metrics
from tests.megatrons import EOD, random_documents, write_corpus

SWITCHES = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"


@pytest.fixture
def blend(tmp_path):
    first, second = (write_corpus(tmp_path / name, random_documents(60, ord(name))) for name in "ab")
    return f"0.3 {first} 0.7 {second}"


@pytest.fixture
def recipe(tmp_path, blend):
    return {
        "storage": str(tmp_path / "runs"),
        "seed": 1234,
        "tokenizer": f"null:{EOD}",
        "model": {"architecture": LLAMA},
        "data": {"order": "megatron", "sequence_length": 16, "split": "80/20", "sources": blend},
        "train": {"steps": 20, "batch_size": 6, "precision": "float32", "checkpoint_every": 8},
    }


def datasets(sizes=(120, None, None), **options):
    return build_datasets(sizes, tokenizer=NullTokenizer(EOD), sequence_length=16, **options)


def assert_rows(recipe, dataset, steps=(1, 2, 20)):
    for step in steps:
        for index, row in enumerate(rayapp.peek(recipe, step=step).rows, 6 * (step - 1)):
            item, labels = dataset[index], len(row.input_ids) - 1
            assert row.input_ids[:16] == item["tokens"].tolist()
            assert row.input_ids[1:] == item["labels"][:labels].tolist()
            assert row.trained == [False, *item["loss_mask"][:labels].astype(bool)]


@pytest.mark.parametrize("options", [{}, {"add_extra_token_to_sequence": False, "eod_mask_loss": True}])
def test_a_run_has_megatrons_samples(recipe, blend, options):
    recipe["data"] |= options
    assert_rows(recipe, datasets((120, 1, None), blend=blend, split="80,20", **options)[0])


def test_other_blends(recipe, blend):
    _, first, _, second = blend.split()
    recipe["data"]["sources"] = first
    assert_rows(recipe, datasets(blend=first, split="80,20")[0])
    recipe["data"]["sources"] = "demo:mock"
    assert_rows(recipe, datasets()[0], steps=[3])
    del recipe["data"]["split"]
    recipe["data"]["sources"] = {"train_data_path": f"5 {first}", "valid_data_path": second}
    assert_rows(recipe, datasets(blend_per_split=[f"5 {first}", second])[0])
    assert [bool(one.validation_tokens) for one in rayapp.plan(recipe).sources.values()] == [False, True]

    recipe["data"]["sources"] = f"{first} {second}"
    with refused("goes through its sources once"):
        rayapp.plan(recipe, ["train.steps=1000"])
    recipe["train"] |= {"steps": None, "epochs": 1}
    whole = datasets([None] * 3, blend=f"{first} {second}", split="969,0,31")[0]
    run = rayapp.plan(recipe)
    assert run.steps == -(-len(whole) // 6) and {one.repeats for one in run.sources.values()} == {1}
    assert_rows(recipe, whole, steps=[1, run.steps])


@pytest.mark.parametrize("order", ["rayapp", "megatron"])
def test_origins_name_the_sequences(recipe, order):
    recipe["data"] |= {"order": order, "split": "80,20"}
    for row in rayapp.peek(recipe, step=2).rows:
        numbers = [int(origin.rpartition(":")[2]) for origin in row.origins]
        joined = [token for number in numbers for token in random_documents(60, ord(row.source))[number][0]]
        assert bytes(row.input_ids) in bytes(joined)
        assert len(numbers) == 1 + row.input_ids[:-1].count(EOD)


def test_text_in_megatrons_order_is_as_if_it_had_been_converted(recipe, tmp_path):
    lines = (" ".join(map(str, one[0][:-1])) for one in random_documents(60, ord("a")))
    (tmp_path / "a.txt").write_text("\n".join(lines))
    hashes = {
        rayapp.peek(recipe, {"data.sources": {"a": source}}, step=7).batch_hash
        for source in (
            str(tmp_path / "a"),
            f"{tmp_path}/a.idx",
            {"path": f"{tmp_path}/a.txt", "documents": "line"},
        )
    }
    assert len(hashes) == 1


def test_documents_are_shuffled_as_the_paper_shuffles_its_lines(recipe, tmp_path):
    recipe["data"] |= {"order": "documents", "split": "1", "sources": str(tmp_path / "a")}
    lines = [one[0] for one in random_documents(60, ord("a"))]
    np.random.default_rng(1234).shuffle(lines)
    stream = [token for line in lines for token in line]
    blocks = [stream[start : start + 16] for start in range(0, len(stream) - 15, 16)]
    recipe["train"] |= {"steps": 2, "batch_size": len(blocks)}
    first, second = ([row.input_ids for row in rayapp.peek(recipe, step=step).rows] for step in (1, 2))
    assert sorted(first) == sorted(second) == sorted(blocks) and first != second
    assert [row.input_ids for row in rayapp.peek(recipe, ["train.steps=50"]).rows] == first


@pytest.mark.parametrize("architecture", [LLAMA, GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}])
@pytest.mark.parametrize("switches", [(), SWITCHES[:1], SWITCHES[1:2], SWITCHES[2:], SWITCHES])
def test_the_switches_reach_the_model(recipe, blend, architecture, switches):
    """The reported loss is that of a plain model on Megatron's items."""
    options = dict.fromkeys(switches, True) | {"drop_last_partial_validation_sequence": False}
    recipe["data"] |= options
    recipe["model"]["architecture"] = architecture | {"initializer_range": 0.5}
    result = rayapp.train(recipe, ["train.steps=1"], local=True)
    model = AutoModelForCausalLM.from_pretrained(f"{result.folder}/model", attn_implementation="eager")
    items = list(datasets([None] * 3, blend=blend.split()[1], split="80,20", **options)[1])
    given = {key: torch.tensor(np.stack([item[key] for item in items])) for key in items[0]}
    hidden = given["attention_mask"] * torch.finfo(torch.float32).min
    logits = model(given["tokens"], position_ids=given["position_ids"], attention_mask=hidden).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), given["labels"], reduction="none")
    expected = (losses * given["loss_mask"]).sum() / given["loss_mask"].sum()
    assert result.validation_loss_by_source["a"] == pytest.approx(expected.item(), abs=1e-4)


def test_each_switch_changes_the_loss_in_our_own_order(recipe):
    recipe["data"] |= {"order": "rayapp", "split": "80,20"}
    recipe["model"]["architecture"] = LLAMA | {"initializer_range": 0.5}

    def loss(name, *keys):
        overrides = {"name": name, "train.steps": 1} | {f"data.{key}": True for key in keys}
        return metrics(rayapp.train(recipe, overrides, local=True).folder)[0]["loss"]

    assert len({loss("none"), *(loss(key, key) for key in SWITCHES)}) == 4
    assert loss("all", *SWITCHES) == loss("isolated", "isolate_documents")


def test_a_run_resumes_and_any_workers_get_its_rows(recipe, tmp_path):
    run = Path(rayapp.train(recipe, local=True).folder)
    whole = curve(run)
    assert rayapp.plan(recipe).tokens == 20 * 6 * 16 == rayapp.train(recipe, local=True).tokens
    reader = pickle.loads(pickle.dumps(BatchReader(*RunFolder(str(run)).frozen(), f"{run.parent}/tokens")))
    for workers in (2, 5, 9):
        shares = (reader.read_steps(range(13, 14), rank, workers)[0] for rank in range(workers))
        assert format_hash(sum(share.row_hash_sum() for share in shares)) == whole[12][-1]

    shutil.rmtree(next(run.glob("checkpoints/step-00000020-*")))
    (run / "summary.json").unlink()
    for file in run.parent.glob("tokens/*.order"):
        file.write_bytes(file.read_bytes()[:-9])
    rayapp.train(recipe, local=True)
    assert curve(run) == whole
    assert "<svg" in Path(rayapp.report(run)).read_text()

    words = recipe["data"]["sources"].split()
    with refused("data.sources"):
        rayapp.train(recipe, {"data.sources": " ".join(words[2:] + words[:2])}, local=True)
    write_corpus(tmp_path / "a", random_documents(60, 5))
    with refused("a.bin no longer holds the tokens"):
        rayapp.peek(recipe)


def test_a_run_grows_only_if_its_order_stays(recipe):
    recipe["train"] |= {"steps": 4, "schedule": "constant_then_decay", "decay_fraction": 0, "warmup_steps": 0}
    rayapp.train(recipe, local=True)
    assert rayapp.train(recipe, ["train.steps=6"], local=True).steps == 6
    with refused("Changing train.steps from 6 to 100"):
        rayapp.train(recipe, ["train.steps=100"], local=True)


def test_token_files_in_a_bucket(recipe, blend, s3, tmp_path):
    bucket = s3.new_bucket()
    for file in tmp_path.glob("[ab].*"):
        rayapp.storage.write_bytes(f"{bucket}/megatron/{file.name}", file.read_bytes())
    remote = copy.deepcopy(recipe) | {"storage": f"{bucket}/megatron-runs"}
    remote["data"]["sources"] = blend.replace(str(tmp_path), f"{bucket}/megatron")
    assert rayapp.peek(remote, step=9).batch_hash == rayapp.peek(recipe, step=9).batch_hash

    (tmp_path / "short.txt").write_text("1 2 3\n4 5\n" * 500)
    short = {"data.sources": {"short": {"path": str(tmp_path / "short.txt"), "format": "ids"}}}
    assert rayapp.peek(remote, short).batch_hash == rayapp.peek(recipe, short).batch_hash
    assert not list(tmp_path.glob("cache/rayapp/*"))  # Only training fills the cache.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tokenizer": None}, "holds tokens. Set 'tokenizer'"),
        ({"tokenizer": "null:50"}, "holds the id .*, and the tokenizer has 51 tokens"),
        ({"tokenizer": "null:x"}, "the null tokenizer is null:N"),
        ({"data.sources": "1 a b"}, "before every prefix"),
        ({"data.sources": "absent"}, "absent matches no file"),
        ({"data.sources": {"a": {"path": "a", "weight": {0: 1, 5: 2}}}}, "one number above 0"),
        ({"data.sources": {"train_data_path": "a"}}, "takes no 'split'"),
        ({"data.split": "1,1000"}, "training split of data.sources.a has 0 tokens"),
        (
            {"data.order": "rayapp", "data.split": 1, "data.add_extra_token_to_sequence": False},
            "applies only with",
        ),
        ({"train.objective": "sft"}, "data.order is for pretraining"),
        ({"data.sources.a.perturbation": "shuffle_control"}, "the null tokenizer cannot read"),
        ({"seed": 2**32}, "seed below"),
    ],
)
def test_mistakes(recipe, overrides, message):
    with refused(message):
        rayapp.peek(recipe, overrides)


def test_a_blend_string_names_its_sources():
    content = {"model": {"pretrained": "m"}, "data": {"order": "megatron", "sources": "1 x/c 2e-1 y/c"}}
    data = load_recipe(content).data
    assert {name: (one.path, one.weight) for name, one in data.sources.items()} == {
        "c": (["x/c"], 1),
        "c (2)": (["y/c"], 0.2),
    }
    assert data.split == "969,30,1"
    assert load_recipe(content, ["data.sources.c.weight=5"]).data.sources["c"].weight == 5

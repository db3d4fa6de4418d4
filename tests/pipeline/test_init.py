import csv
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml

import rayapp
from rayapp.data.shards.megatron_files import write_index
from rayapp.pipeline import survey
from rayapp.recipe import load_recipe
from tests.helpers import jsonl, sentences

TEXTS = sentences(40)
QUESTION = {"role": "user", "content": "What is two and two?"}
CHATS = [{"messages": [QUESTION, {"role": "assistant", "content": text}]} for text in TEXTS]
PAIRS = [{"instruction": text, "chosen": "yes", "rejected": "no"} for text in TEXTS]
LABELLED = [{"prompt": [QUESTION], "completion": text, "label": n % 2 == 0} for n, text in enumerate(TEXTS)]
SUMS = [{"question": f"What is {n} and 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(40)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, records):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return name


def write_tokens(prefix, ids):
    Path(f"{prefix}.bin").write_bytes(np.array(ids, "<u2").tobytes())
    with open(f"{prefix}.idx", "wb") as file:
        write_index(file, np.dtype("<u2"), np.array([len(ids)]), np.array([1]))
    return f"{prefix}.bin", f"{prefix}.idx"


def init(*files):
    return load_recipe(rayapp.init(*files))


def only_source(recipe):
    (source,) = recipe.data.sources.values()
    return source


def test_a_folder_of_text_trains():
    Path("a.txt").write_text("\n".join(TEXTS), "utf-8")
    Path("b.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS).encode()))
    path = rayapp.init(".")
    assert only_source(load_recipe(path)).exclude == ["recipe.yaml"]
    assert len(Path(path).read_text("utf-8").splitlines()) < 30
    assert rayapp.train(path, ["train.steps=2"], local=True).validation_loss > 0


def test_token_files_train():
    path = rayapp.init(*write_tokens("web", [*range(300), 499] * 3))
    assert load_recipe(path).tokenizer == "null:499"
    assert rayapp.train(path, ["train.steps=1"], local=True).steps == 1


def test_token_ids_that_the_sample_may_have_missed_get_a_margin(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED_CHARS", 160)
    assert init(write_tokens("web", range(2000))[0]).tokenizer == "null:2047"


@pytest.mark.parametrize(
    ("records", "objective"), [(CHATS, "sft"), (PAIRS, "dpo"), (LABELLED, "kto"), (SUMS, "grpo")]
)
def test_examples_train_with_their_objective(chat_model, records, objective):
    path = rayapp.init(write("data.jsonl", records))
    assert load_recipe(path).train.objective == objective
    overrides = {"model.pretrained": chat_model, "train.steps": 1}
    overrides |= {"train.grpo.max_new_tokens": 4} if objective == "grpo" else {}
    assert rayapp.train(path, overrides, local=True).steps == 1


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet", "data.csv"])
@pytest.mark.parametrize(
    ("record", "objective", "reward"),
    [
        ({"Question": "Why is the sky blue?", "Answer": "Light of 450 nm scatters more."}, "sft", None),
        ({"instruction": "Add 1 and 1.", "output": "2", "label": 3}, "sft", None),
        ({"prompt": "One", "completion": " two", "label": 0}, "kto", None),
        ({"prompt": "One", "chosen": " two", "rejected": " three"}, "dpo", None),
        ({"question": "Half of 1?", "answer": r"\frac{1}{2}"}, "grpo", "numeric_answer"),
        ({"question": "Six times 7?", "answer": 42}, "grpo", "numeric_answer"),
        ({"prompt": "The capital of France is", "answer": "Paris"}, "grpo", "exact_match"),
        ({"prompt": "Write a story.", "text": "Once upon a time"}, "pretrain", None),
    ],
)
def test_kinds_of_record_in_each_format(name, record, objective, reward):
    train = init(write(name, [record] * 3)).train
    assert train.objective == objective
    assert not reward or getattr(train.grpo.rewards["correct"], reward) == "answer"


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet", "data.csv"])
def test_the_text_is_in_the_column_with_the_most_sentences(name):
    records = [
        {"url": "https://a.b/c-d-e/" * 30, "title": "A title of five words", "body": one} for one in TEXTS
    ]
    assert only_source(init(write(name, records))).column == "body"
    assert "Not read: 'title'." in Path("recipe.yaml").read_text("utf-8")


@pytest.mark.parametrize("answers", [[1, 2, "3/4"], ["1", "2", 3]])
def test_answers_may_be_numbers_or_text(answers):
    records = [{"question": "How many?", "answer": answer} for answer in answers]
    assert init(write("a.jsonl", records)).train.objective == "grpo"


def test_a_nested_column():
    assert only_source(init(write("a.jsonl", [{"id": 1, "page": {"body": TEXTS[0]}}]))).column == "page.body"


@pytest.mark.parametrize(
    "name",
    [
        "no",
        "null",
        "1e3",
        "010",
        "a: b #c",
        "*x",
        "{a}",
        "[a]",
        'it\'s "a"',
        "a\nseed: 1",
        "a\u2028b",
        "東京",
        "-",
    ],
)
def test_names_stay_text(name):
    write(name, [{name: f"{text} and more", f"{name}\n": "four words in here"} for text in TEXTS])
    source = only_source(recipe := init(name))
    assert (source.path, source.column, recipe.seed) == ([name], name, 0)
    (plain,) = yaml.safe_load(Path("recipe.yaml").read_text("utf-8"))["data"]["sources"].values()
    assert plain == {"path": name, "column": name}


def test_a_recipe_may_be_called_tokens():
    assert load_recipe(rayapp.init(write("a.jsonl", CHATS), output="tokens.yaml")).name == "tokens-run"


def test_sources_are_grouped_by_column_and_test_files_are_held_out():
    files = [write(f"{name}.jsonl", [{"text": TEXTS[0]}]) for name in ("train-0", "train-1", "test")]
    first, second = init(*files, write("more.csv", [{"body": TEXTS[0]}])).data.sources.values()
    assert (first.path, first.validation) == (files[:2], files[2:])
    assert (second.path, second.column) == (["more.csv"], "body")


def test_rows_are_long_enough_for_the_examples():
    assert (
        init(write("long.jsonl", [{"instruction": "word " * 1000, "output": "Yes."}])).data.sequence_length
        == 2048
    )


def test_tools_get_a_template_that_renders_them():
    assert init(write("a.jsonl", PAIRS)).data.chat_template is None
    os.remove("recipe.yaml")
    tools = {"tools": [{"type": "function", "function": {"name": "add"}}]}
    assert init(write("a.jsonl", [pair | tools for pair in PAIRS])).data.chat_template == "chatml"


def test_only_a_sample_is_read(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED_CHARS", 1000)
    Path("a.jsonl").write_text(jsonl(TEXTS) + "not JSON\n", "utf-8")
    assert only_source(init("a.jsonl")).path == ["a.jsonl"]


def test_it_overwrites_nothing():
    Path("recipe.yaml").write_text("mine")
    with pytest.raises(rayapp.UserError, match=r"recipe\.yaml exists already"):
        rayapp.init(write("a.jsonl", CHATS))
    assert Path("recipe.yaml").read_text() == "mine"
    with pytest.raises(rayapp.UserError, match="Cannot write"):
        rayapp.init("a.jsonl", output="a.jsonl/inside/recipe.yaml")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "Name the files"),
        ({"a.jsonl": []}, "are empty"),
        ({"a.jsonl": CHATS, "b.jsonl": PAIRS}, "a.jsonl holds conversations, but b.jsonl holds preference"),
        ({"a.jsonl": [*CHATS, {"text": "a"}]}, "a.jsonl:1 holds conversations, but a.jsonl:41 holds plain"),
        ({"a.jsonl": [*CHATS, {"instruction": "a"}]}, "a.jsonl:41: sft needs"),
        ({"a.jsonl": [{"messages": [{"role": "judge", "content": "a"}]}]}, "a.jsonl:1: .*'judge'"),
        ({"a.csv": [{"age": 30, "class": "first"}]}, "no column of sentences.*'age', 'class'.*ludwig"),
        ({"a.csv": [{"Is this the first line?": TEXTS[0]}]}, "seems to have no header"),
        ({"a.jsonl": [{"question": "Why?", "best": "So."}]}, "no replies and no answers.*'best'"),
        ({"a.jsonl": [{"instruction": "a", "chosen": "b", "rejected": "b"}]}, "no example to learn from"),
        ({"d/a.jsonl": [{"one": TEXTS[0]}], "d/b.jsonl": [{"two": TEXTS[0]}]}, "columns: 'one', 'two'"),
    ],
)
def test_data_that_gets_no_recipe(files, message):
    paths = {write(name, records).partition("/")[0]: None for name, records in files.items()}
    with pytest.raises(rayapp.UserError, match=message):
        rayapp.init(*paths)
    assert not Path("recipe.yaml").exists()


def test_a_folder_named_test_is_held_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    paths = ["e/train/data.jsonl", "e/test/data.jsonl"]
    for seed, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True)
        path.write_text(jsonl(sentences(50, seed)))
    rayapp.init(*paths, output="r.yaml")
    (source,) = yaml.safe_load(Path("r.yaml").read_text())["data"]["sources"].values()
    assert [source["path"], source["validation"]] == paths
    rayapp.prepare("r.yaml", {"data.sources": {"both": paths}}, local=True)
    assert "named as held-out data, but are trained on: e/test/data.jsonl" in capsys.readouterr().out

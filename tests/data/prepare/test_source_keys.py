"""A source's `header` and `transform`, and tables whose first line is no header."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayapp
from rayapp import UserError
from rayapp.data.chat.examples import parse_record
from rayapp.data.prepare.sources import cut_sources
from rayapp.data.read.files import find_sources
from rayapp.data.read.pieces import RecordChunks
from rayapp.recipe import load_recipe
from tests.helpers import GPT2, ROOT, jsonl, sentences

SUMS = "2 and 3, in all?\t5\n7 less 4?\t3\n"
PAIRS = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "Bye", "completion": "So long"}]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def piece_of(name, content=None, objective="pretrain", skip=False, **source):
    if content is not None:
        Path(name).write_text(content)
    train = {"objective": objective}
    if objective == "grpo":
        train["grpo"] = {"rewards": {"right": {"exact_match": "answer"}}}
    data = {"sources": {"s": {"path": name, **source}}} | ({"on_bad_record": "skip"} if skip else {})
    model = {"architecture": GPT2} if objective == "pretrain" else {"pretrained": "unused"}
    recipe = load_recipe({"model": model, "data": data, "train": train})
    (piece,) = cut_sources(recipe, find_sources(recipe.data, ["s"], "/unused"), "tokens")["s", "train"]
    return piece


def located(piece):
    batches = RecordChunks(piece, lambda _: None)
    return [pair for values, _, lines in batches for pair in zip(lines, values, strict=True)]


def transform(code, name="mine"):
    Path(f"{name}.py").write_text(code)
    return f"{name}:change"


def test_a_file_without_a_header_is_told_of_the_key_and_read_with_it():
    with pytest.raises(
        UserError, match=r"a\.tsv:2: .* no header, name its columns with the source's 'header'"
    ):
        piece_of("a.tsv", SUMS, "grpo")
    assert located(piece_of("a.tsv", SUMS, "grpo", header=["question", "answer"])) == [
        (1, {"question": "2 and 3, in all?", "answer": "5"}),
        (2, {"question": "7 less 4?", "answer": "3"}),
    ]


@pytest.mark.parametrize(
    "content",
    [
        '1,"a, b\nc"\n2,d\n',
        '1;"a, b\nc"\n2;d\n',
        '1, "a, b\nc"\n2, d\n',
        '\ufeff\n1|"a, b\nc"|\r\n2|d|\r\n',
        'id,text\n1,"a, b\nc"\n2,d\n',
        'sep=:\n1:"a, b\nc"\n2:d\n',
    ],
    ids=["commas", "semicolons", "spaces", "bars", "named anyway", "sep"],
)
def test_header_with_any_delimiter(content):
    assert [text for _, text in located(piece_of("a.csv", content, header=["id", "text"]))] == [
        "a, b\nc",
        "d",
    ]


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("a.tsv", ["text"], "a.tsv:1: this row has 2 fields and the source's 'header' names 1"),
        ("a.tsv", ["q", "a"], "there is no column 'text'"),
        ("a.tsv", ["text", "text"], "names a column twice"),
        ("a.tsv", False, "lists the columns of files without a header"),
        ("a.txt", ["text", "a"], "Set its 'format' to csv or tsv"),
    ],
)
def test_a_wrong_header(name, header, message):
    with pytest.raises(UserError, match=message):
        piece_of(name, SUMS, header=header)


@pytest.mark.parametrize(
    ("content", "header", "lines"),
    [
        ("Our chats,\n,\nPrompt,Completion\nHi,Hello\n", ["prompt", "completion"], [4]),
        ("Our chats\nprompt,completion\nHi,Hello\n", ["prompt", "completion"], [3]),
        ("Hi,Hello\nprompt,completion\nHi,Hello\n", ["prompt", "completion"], [1, 3]),
        ("prompt,completion\nHi,Hello\n\ufeffprompt,completion\nHi,Hello\n", [], [2, 4]),
    ],
    ids=["padded title", "title", "data above", "joined files"],
)
def test_titles_and_headers_are_no_examples(content, header, lines):
    assert located(piece_of("a.csv", content, "sft", header=header)) == [(line, PAIRS[0]) for line in lines]


def test_a_header_in_another_order_than_the_files_is_refused():
    with pytest.raises(UserError, match=r"a\.csv:1: this line names the columns in another order"):
        piece_of("a.csv", "Completion,prompt\nHello,Hi\n", "sft", header=["prompt", "completion"])


def test_a_list_in_pythons_notation_is_told_so_and_not_of_the_header():
    with pytest.raises(UserError, match=r"a\.csv:2: .* Python's notation") as caught:
        piece_of("a.csv", f'messages\n"{[{"role": "user", "content": "Hi"}]}"\n', "sft")
    assert "header" not in str(caught.value)


def test_a_cell_that_reads_like_one_of_our_messages_brings_no_advice_on_the_header():
    with pytest.raises(UserError, match="'messages' should be a list") as caught:
        piece_of("a.csv", "messages\nNothing (found: none)\n", "sft")
    assert "header" not in str(caught.value)


def test_another_header_gives_another_name():
    headers = ["text", "b"], ["b", "text"]
    assert len({piece_of("a.tsv", SUMS, header=one).fingerprint for one in headers}) == 2


@pytest.mark.parametrize("first", ["sep=;", '"sep=;"', "\ufeffSEP=;;\r"])
def test_excel_s_separator_line_is_obeyed(first):
    piece = piece_of("a.csv", f"{first}\nprompt;completion\nHi;Hello\nBye;So long\n", "sft")
    assert located(piece) == list(enumerate(PAIRS, 3))


@pytest.mark.parametrize("title", ["Chats", "Chats,", "Chats, March", "Chats\n\nof March", "# a, b, c"])
@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_title_above_conversations_is_named(title, delimiter):
    with pytest.raises(UserError, match="remove any title above it"):
        piece_of("a.csv", f"{title}\n" + "prompt,completion\nHi,Hello\n".replace(",", delimiter), "sft")


def test_a_transform_gives_a_record_several_or_none():
    name = transform(
        "def change(record):\n"
        "    return {1: {'text': 'one'}, 2: None, 3: ['a', {'text': 'b'}, None, ' '], 4: 'bare'}[record['n']]\n"
    )
    piece = piece_of("a.jsonl", jsonl([1, 2, 3, 4], "n"), transform=name)
    assert located(piece) == [(1, "one"), (3, "a"), (3, "b"), (4, "bare")]


def test_a_generator_may_yield_one_object_again_and_plain_text_is_a_record():
    name = transform(
        "def change(record):\n"
        "    for word in record['text'].split():\n"
        "        record['text'] = word\n"
        "        yield record\n"
    )
    piece = piece_of("a.txt", "a b\n\nc\n", documents="line", transform=name)
    assert located(piece) == [(1, "a"), (1, "b"), (3, "c")]


def test_a_transform_sees_the_nulls_of_parquet():
    pq.write_table(pa.table({"title": [None, "B"], "body": ["a", "b"]}), "a.parquet")
    name = transform("def change(record):\n    return (record['title'] or '') + record['body']\n")
    assert located(piece_of("a.parquet", transform=name)) == [(1, "a"), (2, "Bb")]


@pytest.mark.parametrize(
    ("objective", "made"),
    [
        ("sft", {"completion": "Yes"}),
        ("dpo", {"chosen": "Yes", "rejected": "No"}),
        ("reward", {"chosen": "Yes", "rejected": "No"}),
        ("kto", {"completion": "Yes", "label": True}),
        ("grpo", {"answer": "Yes"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_transform_makes_examples_for_every_objective(objective, made):
    name = transform(f"def change(record):\n    return dict({made!r}, prompt=record['odd'])\n")
    piece = piece_of("a.jsonl", jsonl(["Well?"], "odd"), objective, transform=name)
    ((_, record),) = located(piece)
    assert record == made | {"prompt": "Well?"}
    assert len(parse_record(record, piece.reading.examples)) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("record['lacking']", "the transform mine:change failed at line 2 of mine.py: KeyError: 'lacking'"),
        ("exit(0)", "the transform mine:change failed at line 2 of mine.py: SystemExit"),
        ("True", "the transform mine:change gave True. It should return a record"),
        ("{'body': 'b'}", "after the transform mine:change, there is no column 'text'"),
    ],
    ids=["raises", "exits", "no record", "no column"],
)
def test_a_failure_names_the_file_and_line(result, message):
    name = transform(f"def change(record):\n    return record if record['text'] == 'a' else {result}\n")
    with pytest.raises(UserError, match=f"a.jsonl:2: {message}"):
        located(piece_of("a.jsonl", jsonl("aba"), transform=name))
    assert located(piece_of("a.jsonl", skip=True, transform=name)) == [(1, "a"), (3, "a")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:change", "Cannot import the transform absent:change"),
        ("mine:other", "Cannot import the transform mine:other"),
        ("mine.py:change", "is MODULE:FUNCTION"),
        ("mine:change", "the transform mine:change returns none of it"),
    ],
)
def test_a_wrong_transform(name, message):
    transform("def change(record):\n    record['text'] += '!'\n")
    with pytest.raises(UserError, match=message):
        piece_of("a.jsonl", jsonl("ab"), transform=name)


def test_an_edit_to_the_function_or_to_what_it_imports_gives_new_names_and_new_text():
    os.mkdir("own")
    Path("own/marks.py").write_text("END = '!'\n")
    code = "from .marks import END\ndef change(record):\n    return record['text'] * 1 + END\n"
    transform(code, "own/steps")
    made = [piece_of("a.jsonl", jsonl("a"), transform="own.steps:change")]
    for path, content in [("own/marks.py", "END = '?'\n"), ("own/steps.py", code.replace("1", "2"))]:
        Path(path).write_text(content)
        made.append(piece_of("a.jsonl", transform="own.steps:change"))
    assert [located(piece) for piece in made] == [[(1, "a!")], [(1, "a?")], [(1, "aa?")]]
    assert len({piece.fingerprint for piece in made}) == 3
    assert piece_of("a.jsonl", transform="own.steps:change").fingerprint == made[-1].fingerprint


def test_another_process_runs_the_code_that_names_the_shard_or_none():
    name = transform("def change(record):\n    return record['text'].upper()\n")
    piece = pickle.dumps(piece_of("a.jsonl", jsonl("a"), transform=name))

    def in_a_worker():
        code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).reading.transform({'text': 'a'}))"
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run([sys.executable, "-c", code], input=piece, env=env, capture_output=True)

    assert in_a_worker().stdout == b"['A']\n"
    transform("def change(record):\n    return record['text'].lower()\n")
    assert b"changed while it was in use" in in_a_worker().stderr


def test_a_begun_run_keeps_its_batches_when_its_transform_changes():
    Path("a.jsonl").write_text(jsonl(sentences(60), "body"))
    name = transform("def change(record):\n    return record['body']\n")
    recipe = {
        "name": "one",
        "model": {"architecture": GPT2},
        "tokenizer": {"train": {"vocab_size": 300}},
        "data": {"sources": {"s": {"path": "a.jsonl", "transform": name}}, "sequence_length": 16},
        "train": {"steps": 4, "batch_size": 2, "checkpoint_every": 2},
    }
    run = Path(rayapp.train(recipe, local=True).folder)

    def losses():
        return [json.loads(line).get("loss") for line in (run / "metrics.jsonl").read_text().splitlines()]

    unbroken = losses()
    shutil.rmtree(next(run.glob("checkpoints/step-00000004-*")))
    (run / "summary.json").unlink()
    transform("def change(record):\n    return record['body'][::-1]\n")
    rayapp.train(recipe, local=True)
    assert losses() == unbroken


def test_plan_lists_files_by_format_and_warns_once_of_a_stray(capsys):
    os.mkdir("d")
    for number in range(2):
        Path(f"d/a.jsonl.0000{number}").write_text(jsonl(sentences(60, number)))
    Path("d/MD5SUMS").write_text("0123 a.jsonl.00000\n")
    recipe = {"model": {"architecture": GPT2}, "data": {"sources": {"s": "d"}, "sequence_length": 16}}
    plan = rayapp.plan(recipe, ["train.steps=2"], local=True)
    assert {format: one.count for format, one in plan.sources["s"].files.items()} == {"jsonl": 2, "text": 1}
    assert ["d/MD5SUMS" in warning for warning in plan.warnings] == [True]
    assert "MD5SUMS" not in capsys.readouterr().out

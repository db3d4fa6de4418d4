"""Packing, cutting, holding out and blending examples."""

import random
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

import rayapp
from rayapp.cli import app
from rayapp.data.read import pieces
from rayapp.data.shards.example_rows import pack
from tests.chats import assistant, chat_recipe, pairs, refused, rows_of, shown, user, write_records
from tests.helpers import jsonl, sentences


def origins_of(recipe, overrides):
    steps = range(1, rayapp.plan(recipe, overrides, local=True).steps + 1)
    rows = [row for step in steps for row in rayapp.peek(recipe, overrides, step=step, local=True).rows]
    return rows, Counter(origin for row in rows if row.source != "text" for origin in row.origins)


@pytest.mark.parametrize("seed", range(20))
def test_packing_fits_and_leaves_no_two_rows_that_could_be_one(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(1, 300))
    lengths = rng.integers(1, capacity + 1, rng.integers(2, 400))
    filled = np.sort(np.bincount(pack(lengths, capacity), lengths))
    assert filled[0] > 0 and filled[-1] <= capacity
    assert len(filled) == 1 or filled[0] + filled[1] > capacity


def test_an_epoch_sees_each_example_once_beside_other_sources_and_text(tmp_path, chat_model):
    (tmp_path / "text.jsonl").write_text(jsonl(sentences(30)), "utf-8")
    more = write_records(tmp_path / "more.jsonl", pairs(17, seed=1))
    overrides = {
        "data.sources.more": more,
        "data.sources.text": f"{tmp_path}/text.jsonl",
        "train.batch_size": 7,
    }
    rows, seen = origins_of(chat_recipe(tmp_path, chat_model, pairs(40)), overrides)
    assert (len(seen), set(seen.values())) == (57, {1})
    assert max(len(row.input_ids) for row in rows) == 96
    assert {row.source for row in rows} == {"chats", "more", "text"}
    assert all(sum(row.trained) == 95 for row in rows if row.source == "text")


def test_repeats_and_replies_to_one_prompt_are_held_out_together(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(20) * 2, "kto")
    _, seen = origins_of(recipe, {"data.split": "70,20,10", "train.batch_size": 100})
    lines = Counter((int(origin.rpartition(":")[2]) - 1) % 20 for origin in seen.elements())
    assert (len(lines), set(lines.values())) == (14, {4})


def test_where_a_file_is_cut_into_pieces_changes_no_batch(tmp_path, chat_model, monkeypatch):
    recipe = chat_recipe(tmp_path, chat_model, pairs(60))
    whole = rayapp.peek(recipe, step=2, local=True)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 9000)
    assert rayapp.prepare(recipe, local=True)["chats"].shards > 5
    assert rayapp.peek(recipe, step=2, local=True) == whole


def test_plan_counts_what_is_cut_and_dropped(tmp_path, chat_model):
    long = "cat " * 50
    chats = [
        [user(long), assistant("a")],
        [user("q"), assistant(long)],
        [user("q"), assistant("a")],
        [user("q")],
    ]
    recipe = chat_recipe(tmp_path, chat_model, [{"messages": turns} for turns in chats])
    cut, short = rows_of(recipe, {"data.sequence_length": 32})
    assert (len(cut.input_ids), shown(cut)[-4:]) == (32, "cat]")
    examples = rayapp.plan(recipe, {"data.sequence_length": 32}, local=True).sources["chats"].examples
    assert (examples.kept, examples.cut, examples.dropped) == (2, 1, {"too long": 1, "no reply": 1})
    assert examples.packing_efficiency == (32 + len(short.input_ids)) / 64
    with refused(r"no example is left \(3 too long, 1 no reply\). Raise data.sequence_length"):
        rayapp.plan(recipe, {"data.sequence_length": 4}, local=True)


@pytest.mark.parametrize(("objective", "kept"), [("dpo", 2), ("reward", 1)])
def test_a_pair_is_dropped_if_the_cut_would_spoil_it(tmp_path, chat_model, objective, kept):
    long = " cat" * 50
    sides = [("a", "b"), ("a" + long, "b"), (long + " a", long + " b"), ("a", "a")]
    records = [{"prompt": [user("q")], "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    records.append({"prompt": [user("q"), assistant("a")], "chosen": "a", "rejected": "b"})
    plan = rayapp.plan(
        chat_recipe(tmp_path, chat_model, records, objective), {"data.sequence_length": 32}, local=True
    )
    assert plan.sources["chats"].examples.dropped == {
        "too long": 3 - kept,
        "equal sides": 1,
        "no user turn to answer": 1,
    }


def test_the_batch_hash_covers_labels(tmp_path, chat_model):
    def hash_with(label):
        records = [{"prompt": "q", "completion": " a", "label": label}]
        return rayapp.peek(chat_recipe(tmp_path, chat_model, records, "kto"), local=True).batch_hash

    assert hash_with(True) != hash_with(False)


def test_the_commands_show_counts_and_trained_text(tmp_path, chat_model):
    rng = random.Random(0)
    records = [{"messages": [user(f"\x1b[2J{rng.random()}"), assistant("yes")]}, {"messages": [user("q")]}]
    recipe = write_records(tmp_path / "recipe.yaml", [chat_recipe(tmp_path, chat_model, records)])
    shown = CliRunner().invoke(app, ["peek", recipe]).stdout
    assert "assistant\n⟦yes<|im_end|>⟧" in shown
    assert "\x1b" not in shown
    table = CliRunner().invoke(app, ["plan", recipe]).stdout.split("packing efficiency")[1]
    assert table.split()[:6] == ["chats", "1", "0", "1", "no", "reply"]

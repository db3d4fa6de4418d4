import random
from collections import Counter

import pytest

from rayapp import UserError
from rayapp.data.order.streaming import Order
from rayapp.data.shards.corpus import Corpus, Shard, SourceShards, TokenStream
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.recipe import load_recipe


def shards(*sizes):
    return [Shard(f"{number:032x}", size, 1, 0, [], [], 0) for number, size in enumerate(sizes)]


def order_of(sizes, *overrides, validation=()):
    data = {"sequence_length": 10, "split": "80,10,10", "sources": dict.fromkeys(sizes, "unused")}
    recipe = load_recipe(
        {"model": {"pretrained": "unused"}, "data": data, "train": {"batch_size": 8}}, overrides
    )
    sources = {name: SourceShards(shards(size), shards(*validation)) for name, size in sizes.items()}
    return Order(recipe, Corpus(StoredTokenizer("", "", 300, (), 0, 0, True), sources))


def places(order, steps=None):
    return [
        (row.source, row.start) for step in range(1, (steps or order.steps) + 1) for row in order.rows(step)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_training_and_validation_share_no_token(seed):
    order = order_of({"a": random.Random(seed).randint(20, 2000)}, f"seed={seed}", "train.steps=60")
    source = order.sources["a"]
    held_out = [source.validation_row(index) for index in range(source.validation_rows)]
    validation = [token for row in held_out for token in range(row.start, row.end)]
    trained = {token for _, start in places(order) for token in range(start, start + 10)}
    assert len(validation) == len(set(validation)) > 0
    assert len(trained) == 10 * source.train_rows
    assert trained.isdisjoint(validation)


def test_held_out_rows_do_not_move_with_the_seed():
    first, second = (order_of({"a": 5000}, f"seed={seed}") for seed in (0, 1))
    assert first.sources["a"].validation_row(3).start == second.sources["a"].validation_row(3).start
    assert places(first, 2) != places(second, 2)


def test_each_epoch_has_every_row_once_in_a_new_order():
    order = order_of({"a": 330, "b": 1000, "c": 70}, "train.epochs=2")
    rows = places(order)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    assert len(set(first)) == len(first) == 26 + 80 + 6
    assert Counter(first) == Counter(second)
    assert first != second


def test_the_last_step_of_an_epoch_may_be_short():
    order = order_of({"a": 130}, "train.epochs=1")
    assert [len(order.rows(step)) for step in range(1, order.steps + 1)] == [8, 2]


def test_a_schedule_takes_effect_after_its_step():
    order = order_of(
        {"a": 900, "b": 900}, "data.sources.a.weight={0: 1, 3: 0}", "data.sources.b.weight={0: 0, 3: 1}"
    )
    assert [{row.source for row in order.rows(step)} for step in (3, 4)] == [{"a"}, {"b"}]


def test_a_longer_run_begins_as_the_shorter_one():
    sizes = {"a": 500, "b": 900}
    assert places(order_of(sizes, "train.steps=30")) == places(order_of(sizes, "train.steps=900"), 30)


def test_own_validation_files_replace_the_split_and_keep_their_tail():
    source = order_of({"a": 100}, validation=[25]).sources["a"]
    rows = [source.validation_row(index) for index in range(source.validation_rows)]
    assert source.train_rows == 10
    assert sorted((row.start, row.end) for row in rows) == [(0, 10), (10, 20), (20, 25)]


def test_a_source_shorter_than_a_row():
    with pytest.raises(UserError, match="a holds 9 tokens, less than one row"):
        order_of({"a": 9})


def test_rows_cross_shards_and_pass_over_empty_ones():
    slices = TokenStream(shards(4, 0, 3, 9)).slices(2, 10)
    assert [one[:5] for one in slices] == [
        (n, f"{n:032x}", start, end, None) for n, start, end in [(0, 2, 4), (2, 0, 3), (3, 0, 3)]
    ]

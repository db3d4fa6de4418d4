import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rayapp.compat.megatron import NullTokenizer, build_datasets
from rayapp.data.megatron.blends import BlendPlan, greedy
from rayapp.data.megatron.samples import SampleFormat, count_samples, normalised, split_ranges
from rayapp.data.read import mock
from rayapp.data.shards import megatron_files
from rayapp.data.shards.megatron_files import write_index
from tests.chats import refused, shared_data
from tests.helpers import python
from tests.megatrons import CODES, EOD, random_documents, read_corpus, write_corpus

SPLITS = ["train", "valid", "test"]
SWITCHES = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], True)


@pytest.fixture(scope="module")
def golden():
    return json.loads(shared_data("megatron/golden.json").read_bytes())


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", random_documents(40))


def tiny(name):
    return str(shared_data(f"megatron/{name}.bin").with_suffix(""))


def train_set(blend, size=None, **options):
    given = {"tokenizer": NullTokenizer(EOD), "sequence_length": 8, "split": "1"} | options
    return build_datasets([size, None, None], blend=blend, **given)[0]


def assert_item(item, expected):
    for key in ("tokens", "labels", "loss_mask", "position_ids"):
        assert item[key].tolist() == expected[key], key
        assert item[key].dtype == (np.float32 if key == "loss_mask" else np.int64)
    keys = range(len(expected["tokens"]))
    hidden = [
        [not first <= key <= query for key in keys] for query, first in enumerate(expected["attend_from"])
    ]
    assert item["attention_mask"].tolist() == [hidden]


def test_golden_corpora(golden, tmp_path):
    for name, case in golden["corpora"].items():
        lengths = np.array([len(sequence) for document in case["documents"] for sequence in document])
        with (tmp_path / "ours.idx").open("wb") as file:
            write_index(file, np.dtype(case["dtype"]), lengths, np.array(list(map(len, case["documents"]))))
        assert (tmp_path / "ours.idx").read_bytes() == read_corpus(tiny(name))[1]
        assert read_corpus(write_corpus(tmp_path / name, case["documents"], case["dtype"])) == read_corpus(
            tiny(name)
        )


@pytest.mark.filterwarnings("ignore:The pad id")
def test_golden_packing(golden):
    assert len(golden["packing"]) == 24
    for case in golden["packing"]:
        number, seeded = SPLITS.index(case["split"]), case["seeded"]
        dataset = build_datasets(
            [case["size"] if place == number else None for place in range(3)],
            blend=[tiny(case["corpus"])],
            split=case["split_string"],
            tokenizer=SimpleNamespace(
                eod=golden["corpora"][case["corpus"]]["eod"], pad_token_id=case["tokenizer_pad"]
            ),
            random_seed=seeded["seed"],
            **case["options"],
        )[number]
        assert dataset.document_index.tolist() == case["document_order"], case["name"]
        assert dataset.shuffle_index.tolist() == seeded["shuffle"], case["name"]
        assert len(list(dataset)) == len(case["samples"])
        for item, sample in zip(dataset, seeded["shuffle"], strict=True):
            assert_item(item, case["samples"][sample])
        if case["samples"]:
            assert_item(dataset[None], seeded["none_sample"])


def test_golden_splits(golden):
    for case in golden["splits"]:
        ranges = split_ranges(case["split_string"], case["count"])
        assert [one if one is None else [one.start, one.stop] * bool(one) for one in ranges] == case["ranges"]


def test_golden_blends(golden):
    for case in golden["weighted_blends"] + golden["exhaustive_blends"]:
        picks = greedy(normalised(case.get("weights") or case["source_lengths"]), len(case["sources"]))
        assert [one.tolist() for one in picks] == [case["sources"], case["source_samples"]]
    for case in golden["built_blends"]:
        prefixes, weights = list(map(tiny, case["corpora"])), case["weights"]
        words = (
            [word for pair in zip(weights, prefixes, strict=True) for word in pair] if weights else prefixes
        )
        blend = train_set(words, case["size"], sequence_length=case["sequence_length"])
        assert BlendPlan(len(prefixes), weights, case["size"], 0.005).requests() == case["source_requests"]
        assert list(map(len, blend.datasets)) == case["source_lengths"]
        assert [item["dataset_id"] for item in blend] == case["sources"]
        for item, source, sample in zip(blend, case["sources"], case["source_samples"], strict=True):
            assert np.array_equal(item["tokens"], blend.datasets[source][sample]["tokens"])


@pytest.mark.parametrize("seed", range(8))
def test_the_greedy_order_in_lanes_is_that_of_a_loop(seed):
    rng = np.random.default_rng(seed)
    count = [1, 2, 3, 5, 8, 13, 40, 3][seed]
    weights = normalised(rng.integers(1, 5, count) if seed % 2 else 10 ** rng.uniform(-5, 0, count))
    counts, expected = [0] * count, []
    for step in range(20_011):
        errors = [
            weight * max(step, 1) - taken for weight, taken in zip(weights.tolist(), counts, strict=True)
        ]
        source = errors.index(max(errors))
        expected.append((source, counts[source]))
        counts[source] += 1
    assert list(zip(*(one.tolist() for one in greedy(weights, len(expected))), strict=True)) == expected


def mock_sets(sizes, **options):
    return build_datasets(sizes, tokenizer=NullTokenizer(8192), sequence_length=1024, **SWITCHES, **options)


def test_mock_data():
    datasets = mock_sets([100] * 3, split="990,9,1")

    def tokens(dataset, indices=range(10)):
        return [dataset[index]["tokens"].tolist() for index in indices]

    train, valid, test = map(tokens, datasets)
    assert train != valid != test != train == tokens(datasets[0])
    draws = np.random.default_rng(0).integers(len(datasets[0]), size=(2, 10))
    assert tokens(datasets[0], draws[0]) != tokens(datasets[0], draws[1])
    firsts = [[row[0] for row in rows[:4]] for rows in (train, valid, test)]
    assert firsts == [[117, 2271, 2309, 297], [1826, 946, 101, 1367], [2083, 1902, 282, 1711]]
    assert list(map(len, datasets)) == [66592, 66562, 66686]


def test_a_kept_tail_of_mock_data():
    options = {"add_extra_token_to_sequence": False, "drop_last_partial_validation_sequence": False}
    datasets = mock_sets([0, None, 0], split="990,10,0", **options)
    assert list(map(len, datasets)) == [66592, 66563, 66686]
    valid = datasets[1]
    assert valid.shuffle_index.argmax() == 65990
    item = valid[65990]
    last = np.flatnonzero(item["labels"] == item["labels"].max())[-1]
    assert (last, item["tokens"][0], item["loss_mask"].sum()) == (252, 2351, 253)
    assert item["labels"][last] == 8192 != item["tokens"][last]
    assert not item["labels"][last + 1 :].any() and not item["loss_mask"][last + 1 :].any()
    assert not valid[None]["loss_mask"].any()


def test_golden_mock(golden):
    assert mock.lengths()[:8].tolist() == golden["mock"]["first_lengths"]
    assert mock.lengths().sum() == golden["mock"]["total_tokens"]
    assert [[one.start, one.stop] for one in split_ranges(mock.SPLIT, mock.SEQUENCES)] == golden["mock"][
        "ranges"
    ]


def test_the_threshold_of_a_separate_final_epoch(golden):
    shuffles = {case["name"]: case["seeded"]["shuffle"] for case in golden["packing"]}
    for size, name in (11, "two_epochs_last_separate"), (12, "two_epochs_mixed"):
        assert train_set(tiny("tiny_uint16"), size).shuffle_index.tolist() == shuffles[name]


def test_weights_are_normalised_twice(corpus):
    blend = train_set([1, corpus, 4, corpus, 1, corpus], 12)
    assert blend.dataset_index.tolist() == [1, 0, 1, 2, 1, 1, 0, 1, 1, 2, 1, 1]


def test_the_surplus_and_an_overdraw():
    assert BlendPlan(2, [3, 7], 1000, 0.005).requests() == [302, 704]
    plan = BlendPlan(4, [3, 3, 3, 20], 10, 0.005)
    assert plan.requests() == [3, 3, 3, 8]
    with refused("takes 9 samples from d, which was built with 8"):
        plan.indices([3, 3, 3, 8], "abcd", 13)


def test_a_tail_is_counted_in_whole_numbers():
    assert count_samples(2**24 + 1, None, SampleFormat(1024, 0, keep_tail=True), "").samples == 16385


def test_items_do_not_depend_on_those_read_before(corpus):
    def dataset():
        return train_set(corpus, tokenizer=SimpleNamespace(eod=EOD, pad_token_id=7))

    masks = [item["loss_mask"].tolist() for item in dataset()]
    assert masks == [dataset()[index]["loss_mask"].tolist() for index in range(len(masks))]
    assert {0.0, 1.0} == {value for row in masks for value in row}


def test_a_pad_id_that_is_also_the_end_gets_a_warning(corpus):
    with pytest.warns(UserWarning, match="pad id 99"):
        dataset = train_set(corpus, tokenizer=SimpleNamespace(eos_token_id=EOD, pad_token_id=EOD))
    assert all(item["loss_mask"].all() for item in dataset)


def test_the_sample_index_locates_each_sample(corpus):
    dataset, sequences = train_set(corpus, 200), [one[0] for one in random_documents(40)]
    for item, sample in zip(dataset, dataset.shuffle_index, strict=True):
        place, offset = dataset.sample_index[sample]
        assert sequences[dataset.document_index[place]][offset] == item["tokens"][0]


def test_a_blend_for_each_split(corpus, tmp_path):
    other = write_corpus(tmp_path / "other", random_documents(9, seed=1))
    options = {
        "tokenizer": NullTokenizer(EOD),
        "sequence_length": 8,
        "blend_per_split": [[2, corpus], [corpus, other]],
    }
    train, valid, test = build_datasets([5, None, 5], **options)
    assert test is None and "dataset_id" not in train[0]
    assert np.array_equal(train.shuffle_index, train_set(corpus, 5).shuffle_index)
    assert len(valid) == len(train) + len(train_set(other)) and not valid[None]["loss_mask"].any()
    apart = build_datasets([5, None, 5], multiple_validation_sets=True, **options)[1]
    assert list(map(len, apart)) == list(map(len, valid.datasets))
    assert np.array_equal(pickle.loads(pickle.dumps(valid))[3]["tokens"], valid[3]["tokens"])


def test_other_ways_of_naming_a_blend(corpus):
    assert len(train_set(Path(corpus))) == len(train_set(([corpus], None))) == len(train_set(corpus))
    paired, spelled = train_set(([corpus] * 2, [1, 3]), 20), train_set(f"1 {corpus} 3 {corpus}", 20)
    assert paired.dataset_index.tolist() == spelled.dataset_index.tolist()


def test_finding_a_tokens_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron_files, "_SEARCH_BLOCK", 4)
    lengths = [*[1] * 60, 0, 0, 300, *[2] * 60, 0]
    opened = megatron_files.TokenFiles.open(
        write_corpus(tmp_path / "uneven", [[[1] * one] for one in lengths])
    )
    assert (
        list(map(opened.sequence_at, range(opened.tokens)))
        == np.repeat(range(len(lengths)), lengths).tolist()
    )


@pytest.mark.parametrize("dtype", CODES)
def test_every_type_of_token(corpus, tmp_path, dtype):
    other = write_corpus(tmp_path / dtype, random_documents(40), dtype)
    with Path(f"{other}.idx").open("ab") as index:  # As a multimodal corpus has.
        index.write(bytes(40))
    assert train_set(other)[3]["labels"].tolist() == train_set(corpus)[3]["labels"].tolist()


@pytest.mark.parametrize(
    ("end", "damage", "message"),
    [
        ("idx", lambda old: b"", "truncated"),
        ("idx", lambda old: old[:20], "truncated"),
        ("idx", lambda old: old[:-5], "truncated"),
        ("idx", lambda old: old + b"\n", "damaged"),
        ("idx", lambda old: b"TNTIDX\0\0" + old[8:], "no Megatron index"),
        ("idx", lambda old: old[:9] + b"\2" + old[10:], "version 2"),
        ("idx", lambda old: old[:17] + b"\x09" + old[18:], "type 9"),
        ("idx", lambda old: old[:18] + b"\xff" * 8 + old[26:], "truncated"),
        ("idx", lambda old: old[:-8] + bytes(8), "last document"),
        ("idx", lambda old: old[:34] + b"\xff" + old[35:], "disagree"),
        ("idx", None, r"corpus.idx is missing"),
        ("bin", None, r"corpus.bin is missing"),
        ("bin", lambda old: old[:-2], "truncated, or belongs to another index"),
    ],
)
def test_damaged_files(corpus, end, damage, message):
    file = Path(f"{corpus}.{end}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with refused(message):
        train_set(corpus)


@pytest.mark.parametrize(
    ("blend", "options", "message"),
    [
        ("{0}", {"split": "1,1,1,1"}, "up to three numbers"),
        ("{0}", {"split": "0,0"}, "not all 0"),
        ("{0}", {"split": "1,1000", "size": 5}, "train split .* gives no sample"),
        ("", {}, "from 1 to"),
        ("1 {0} {0}", {}, "every prefix or before none"),
        ("0 {0} 1 {0}", {}, "above 0"),
        ("1 {0} 1 {0}", {}, "needs a size"),
        ("{0} {0}", {"sequence_length": 5000}, "too short for one sample"),
        ("{0}", {"blend_per_split": ["a"]}, "either a blend"),
    ],
)
def test_mistakes(corpus, blend, options, message):
    with refused(message):
        train_set(blend.format(corpus), **options)


def test_the_null_tokenizer():
    tokenizer = NullTokenizer(8192)
    assert (tokenizer.eod, tokenizer.vocab_size, tokenizer.tokenize("3 0 8192")) == (8192, 8193, [3, 0, 8192])
    assert tokenizer.detokenize([3, 0]) == "3 0"
    with refused("'x' is none"):
        tokenizer.tokenize("3 x")


def test_the_datasets_need_neither_ray_nor_torch():
    program = "import sys, rayapp.compat.megatron; print({'ray', 'torch', 'transformers'} & set(sys.modules))"
    assert python("-c", program).stdout == "set()\n"

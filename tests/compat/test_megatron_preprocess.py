import gzip
import json
from pathlib import Path

import pytest

from rayapp.compat.megatron.arguments import main
from rayapp.data.read import pieces
from tests.chats import refused, write_records
from tests.helpers import hub_model, sentences
from tests.megatrons import corpus_bytes, read_corpus

ODD = ["", " \n ", "a <|endoftext|> b<|im_end|>", ["one", "", "two three"], [], "tail \u2028 \x00 \r\n"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 700)


def preprocess(folder, path, *flags):
    main(
        [
            "preprocess",
            "--input",
            str(path),
            "--output-prefix",
            str(folder / "out/c"),
            "--local",
            *map(str, flags),
        ]
    )
    return folder / "out/c"


def documents_of(values, encode, eod):
    documents = [
        [ids for text in ([one] if isinstance(one, str) else one) if (ids := encode(text))] for one in values
    ]
    for document in filter(None, documents if eod is not None else []):
        document[-1].append(eod)
    return documents


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("openai-community/gpt2", ["--append-eod"]),
        ("HuggingFaceTB/SmolLM2-135M", []),
        ("google-t5/t5-small", ["--append-eod", "--tokenizer-hf-include-special-tokens"]),
    ],
)
def test_the_files_hold_the_tokenizers_own_ids(tmp_path, model, flags):
    from transformers import AutoTokenizer

    texts = [*sentences(20), *ODD, *sentences(20, seed=1)]
    columns = {"text": texts, "title": texts[::-1]}
    path = write_records(
        tmp_path / "in.json", [{"text": a, "title": b} for a, b in zip(*columns.values(), strict=True)]
    )
    named = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", hub_model(model)
    prefix = preprocess(tmp_path, path, *named, "--workers", 3, *flags, "--json-keys", *columns)
    tokenizer = AutoTokenizer.from_pretrained(hub_model(model))
    for key, values in columns.items():
        expected = documents_of(
            values,
            lambda text: tokenizer.encode(text, add_special_tokens=len(flags) == 2),
            tokenizer.eos_token_id if flags else None,
        )
        assert read_corpus(f"{prefix}_{key}_document") == corpus_bytes(expected)
    assert len(list(prefix.parent.iterdir())) == 4


def test_gpt2s_vocabulary_and_merges(tmp_path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{hub_model('openai-community/gpt2')}/tokenizer.json")
    vocab, merges = tokenizer.model.save(str(tmp_path))
    path = write_records(tmp_path / "in.jsonl", [{"text": text} for text in sentences(5)])
    flags = (
        "--tokenizer-type",
        "GPT2BPETokenizer",
        "--vocab-file",
        vocab,
        "--merge-file",
        merges,
        "--append-eod",
    )
    expected = documents_of(sentences(5), lambda text: tokenizer.encode(text).ids, 50256)
    assert read_corpus(f"{preprocess(tmp_path, path, *flags)}_text_document") == corpus_bytes(expected)


def null(size):
    return "--tokenizer-type", "NullTokenizer", "--vocab-size", size


@pytest.mark.parametrize(("size", "dtype"), [(65498, "uint16"), (65499, "int32")])
@pytest.mark.parametrize("sequential", [False, True])
def test_partitions_deal_the_documents_out(tmp_path, size, dtype, sequential):
    values = [[f"{number} 7"] * (number % 4) for number in range(100)]
    path = Path(write_records(tmp_path / "in.jsonl", [{"text": one} for one in values]))
    if sequential:
        path = path.with_suffix(".gz")
        path.write_bytes(gzip.compress(path.with_suffix(".jsonl").read_bytes()))
    flags = *null(size), "--append-eod", "--partitions", 3, *["--keep-sequential-samples"] * sequential
    ordered = values if sequential else values[::3] + values[1::3] + values[2::3]
    expected = documents_of(ordered, lambda text: list(map(int, text.split())), size)
    assert read_corpus(f"{preprocess(tmp_path, path, *flags)}_text_document") == corpus_bytes(expected, dtype)


@pytest.mark.parametrize(("flags", "space"), [([], ""), (["--keep-newlines"], "\n\n")])
def test_sentences(tmp_path, monkeypatch, chat_model, flags, space):
    import nltk
    from transformers import AutoTokenizer

    (toy := tmp_path / "tokenizers/punkt_tab/toy").mkdir(parents=True)
    for name in ("collocations.tab", "ortho_context.tab", "sent_starters.txt", "abbrev_types.txt"):
        (toy / name).write_text("dr" * name.startswith("abbrev"))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    path = write_records(tmp_path / "in.jsonl", [{"text": "Ask Dr. Who.\n\nHe knows!"}])
    named = "--tokenizer-model", chat_model, "--split-sentences", *flags
    encode = AutoTokenizer.from_pretrained(chat_model).encode
    expected = corpus_bytes([[encode(f"Ask Dr. Who.{space}"), encode("He knows!")]])
    assert read_corpus(f"{preprocess(tmp_path, path, *named, '--lang', 'toy')}_text_sentence") == expected
    with refused("nltk.downloader"):
        preprocess(tmp_path, path, *named, "--lang", "absent")


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("{oops", null(9), r"in.jsonl:201: not valid JSON"),
        ('{"body": "1"}', null(9), r"in.jsonl:201: there is no key 'text' \(found: 'body'\)"),
        ('{"text": null}', null(9), "should hold text"),
        ('{"text": "10"}', null(9), "in.jsonl:201: the id 10 lies outside"),
        ("", null(9)[:2], "needs --vocab-size"),
        ("", ["--tokenizer-type", "BertWordPieceCase"], "BertWordPieceCase is not supported"),
    ],
)
def test_a_mistake_leaves_nothing(tmp_path, line, flags, message):
    (tmp_path / "in.jsonl").write_text(f"{json.dumps({'text': '1 2'})}\n" * 200 + line)
    with refused(message):
        preprocess(tmp_path, tmp_path / "in.jsonl", *flags)
    assert not list(tmp_path.glob("out/*"))

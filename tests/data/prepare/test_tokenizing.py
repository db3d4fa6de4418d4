import json
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

import rayapp
from rayapp import UserError
from rayapp.data.read import fingerprints, pieces
from rayapp.data.shards import shard_file
from rayapp.data.tokenize import encoders
from tests.helpers import ROOT, hub_model, jsonl, missing, sentences

AWKWARD = ["Hello  world!\n\n\tx = 12345", "naïve 東京 🙂 e\u0301", "stop <|endoftext|> </s> <|im_end|> here"]


@pytest.fixture
def tokenize(recipe, tmp_path):
    def tokenize(tokenizer, path=tmp_path / "c.jsonl", texts=AWKWARD):
        """The ids of each document, and the back end that made them."""
        (tmp_path / "c.jsonl").write_text(jsonl(texts), "utf-8")
        rayapp.prepare(recipe, {"tokenizer": tokenizer, "data.sources": {"c": path}}, local=True)
        (shard,) = map(str, (tmp_path / "runs/tokens").glob("*.shard"))
        footer = shard_file.read_footer(shard)
        folder, _, name = shard.rpartition("/")
        (content,) = shard_file.read_whole(folder, [(name, 0, footer.body_bytes)])
        ids = np.frombuffer(content, footer.dtype, footer.tokens)
        return [
            part.tolist() for part in np.split(ids, shard_file.read_documents(shard)["start"][1:])
        ], footer.backend

    return tokenize


def reference_ids(folder, texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    return [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, **options)["input_ids"]]


def shard_files(tmp_path):
    return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "runs/tokens").glob("*.shard")}


@pytest.mark.parametrize(
    ("name", "backend"), [("openai-community/gpt2", "gigatoken"), ("HuggingFaceTB/SmolLM2-135M", "fastokens")]
)
def test_fast_libraries_give_the_reference_ids_on_real_text(tokenize, name, backend):
    sample = ROOT.parent / "shared/data/text/xquad_multilingual.jsonl"
    if not sample.exists():
        missing("the sample data is not beside the checkout")
    texts = [*AWKWARD, *(json.loads(line)["text"] for line in sample.read_bytes().splitlines()[::12])]
    assert tokenize(hub_model(name), texts=texts) == (reference_ids(hub_model(name), texts), backend)


def test_a_unigram_tokenizer_keeps_special_spellings_as_text(tokenize):
    folder = hub_model("google-t5/t5-small")
    documents, backend = tokenize(folder)
    assert (documents[:2], backend) == (reference_ids(folder, AWKWARD[:2]), "reference")
    assert documents[2].count(documents[2][-1]) == 1


def test_a_tokenizer_written_in_python(tokenize, tmp_path):
    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    assert tokenize(tmp_path / "bytes") == (
        [[*(3 + byte for byte in text.encode()), 1] for text in AWKWARD],
        "reference",
    )


def test_the_tokenizers_own_start_token_begins_each_document(tokenize, tmp_path, unbroken):
    from tokenizers.processors import TemplateProcessing

    tokenizer = AutoTokenizer.from_pretrained(f"{unbroken.folder}/model")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    tokenizer.save_pretrained(tmp_path / "bos")
    assert tokenize(tmp_path / "bos")[0] == [[300, *ids] for ids in reference_ids(tmp_path / "bos", AWKWARD)]


@pytest.mark.parametrize("fault", ["absent", "wrong", "crash"])
def test_a_faulty_library_is_caught_and_its_work_redone(tokenize, monkeypatch, unbroken, tmp_path, fault):
    folder = f"{unbroken.folder}/model"

    def faulty(definition):
        if fault == "absent":
            raise ImportError

        def encode(texts):
            ids = [one[:-1] for one in reference_ids(folder, texts)]
            if texts[0] == AWKWARD[0]:  # Only on the data, not on the probes.
                ids[-1][0] += 1 if fault == "wrong" else 1 // 0
            return encoders.Encoded(np.concatenate(ids), np.array([len(one) for one in ids]))

        return encode

    monkeypatch.setattr(encoders, "FAST_LIBRARIES", {"faulty": faulty})
    documents, backend = tokenize(folder)
    assert documents == reference_ids(folder, AWKWARD)
    assert (backend == "reference") == (fault != "crash")  # A library that fails aloud loses only that batch.
    assert not list((tmp_path / "runs/tokens").glob(".*"))


def test_only_new_content_is_tokenized(recipe, tmp_path, unbroken):
    fixed = [f"tokenizer={unbroken.folder}"]
    rayapp.prepare(recipe, fixed, local=True)
    before = shard_files(tmp_path)
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "copy.jsonl")
    unrelated = [
        f"data.sources.a={{path: {tmp_path}/copy.jsonl, weight: 9}}",
        "data.sequence_length=8",
        "seed=4",
    ]
    rayapp.prepare(recipe, fixed + unrelated, local=True)
    assert shard_files(tmp_path) == before
    (tmp_path / "b.txt").write_text("Other text. " * 50)
    rayapp.prepare(recipe, fixed, local=True)
    assert len(shard_files(tmp_path).items() - before.items()) == 1


def test_unchanged_files_are_not_hashed_again_and_edited_ones_are(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", -1)
    rayapp.prepare(recipe, local=True)
    hashed, real = [], fingerprints._hash
    monkeypatch.setattr(fingerprints, "_hash", lambda file: hashed.append(file.inner_path) or real(file))
    (tmp_path / "b.txt").write_bytes((tmp_path / "b.txt").read_bytes().replace(b"cat", b"cow"))
    rayapp.prepare(recipe, local=True)
    assert hashed == ["b.txt"]


def test_pieces_change_neither_rows_nor_origins(recipe, monkeypatch, unbroken):
    overrides = [f"tokenizer={unbroken.folder}", "data.sources.b.documents=line"]
    whole = rayapp.peek(recipe, overrides, step=2)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 900)
    assert rayapp.prepare(recipe, overrides, local=True)["a"].shards > 10
    assert rayapp.peek(recipe, overrides, step=2) == whole


def test_bad_records_are_skipped_and_counted_only_on_request(recipe, tmp_path, unbroken, capsys):
    (tmp_path / "a.jsonl").write_text(
        jsonl(sentences(30)) + '{oops\n{"text": 1}\n' + jsonl(["last"]), "utf-8"
    )
    fixed = [f"tokenizer={unbroken.folder}"]
    source = rayapp.prepare(recipe, [*fixed, "data.on_bad_record=skip"], local=True)["a"]
    assert (source.documents, source.skipped_records) == (31, 2)
    assert "a.jsonl:31: not valid JSON" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"a\.jsonl:31: not valid JSON"):
        rayapp.prepare(recipe, fixed, local=True)


@pytest.mark.parametrize("content", ["", "\n\n", '{"text": ""}\n'])
def test_an_empty_source(recipe, tmp_path, content):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match=r"data\.sources\.a is empty"):
        rayapp.prepare(recipe, local=True)


def test_sources_that_partly_overlap_could_leak_and_are_refused(recipe, tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl is in the sources"):
        rayapp.prepare(
            recipe, {"data.sources.b.path": [tmp_path / "a.jsonl", tmp_path / "b.txt"]}, local=True
        )


def test_a_truncated_shard_is_rebuilt(recipe, tmp_path):
    rayapp.prepare(recipe, local=True)
    shard = next((tmp_path / "runs/tokens").glob("*.shard"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    rayapp.prepare(recipe, local=True)
    assert shard.read_bytes() == whole

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from rayapp.evaluation import reading
from tests.chats import make_model, refused
from tests.helpers import GPT2, jsonl, sentences

TEXT = "\n".join(sentences(60)) + " Zoë"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    return str(tmp_path / "a.txt")


@torch.no_grad()
def plain_loop(folder, texts, length, stride):
    """The summed loss and the count of tokens."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for text in texts:
        ids, done = torch.tensor([tokenizer.encode(text)]), 1
        for start in range(0, ids.shape[1], stride):
            if done < ids.shape[1]:
                window = ids[:, start : start + length]
                labels = window.masked_fill(torch.arange(window.shape[1]) < done - start, -100)
                scored = int((labels >= 0).sum())
                total += float(model(window, labels=labels).loss) * scored
                count, done = count + scored, start + length
    return total, count


def measure(model, path, **options):
    return rayapp.eval_perplexity(model, path, local=True, **options)[0].scores


@pytest.mark.parametrize(("stride", "batch_size"), [(None, 32), (16, 1), (16, 3), (47, 32), (48, 2)])
def test_it_equals_a_plain_loop(chat_model, text, stride, batch_size):
    total, count = plain_loop(chat_model, [TEXT], 48, min(stride or 47, 47))
    scores = measure(chat_model, text, sequence_length=48, stride=stride, batch_size=batch_size)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    assert scores["tokens"] == count == len(tokenizer.encode(TEXT)) - 1
    assert scores["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-5)
    size = len(tokenizer.decode(tokenizer.encode(TEXT)[1:]).encode())
    assert scores["bits_per_byte"] == pytest.approx(total / size / math.log(2), rel=1e-5)


def test_files_are_scored_apart_and_together(text, tmp_path):
    model, documents = make_model(tmp_path / "model", GPT2), ["x", *sentences(9, seed=3), TEXT[:400].strip()]
    (tmp_path / "b.jsonl").write_text(jsonl(documents), "utf-8-sig", newline="\r\n")
    files = [text, str(tmp_path / "b.jsonl")]
    flags = ["-s", *files, "--local", "--output", str(tmp_path / "out")]
    printed = CliRunner().invoke(app, ["eval", "perplexity", model, *flags], catch_exceptions=False).stdout
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    for found, texts in ((scores["files"][files[1]], documents), (scores, [TEXT, *documents])):
        total, count = plain_loop(model, texts, 64, 63)
        assert found["loss"] == pytest.approx(total / count, abs=1e-5)
        assert f"{found['perplexity']:,.3f}" in printed


def test_models_are_compared_in_windows_that_all_can_take(chat_model, text, tmp_path):
    short = make_model(tmp_path / "short", GPT2)
    first, same, other = rayapp.eval_perplexity([chat_model, chat_model, short], text, local=True)
    assert first.scores["sequence_length"] == 64
    assert same.differences["loss"] == {"difference": 0, "low": 0, "high": 0}
    change = other.differences["perplexity"]
    assert change["difference"] == pytest.approx(other.scores["perplexity"] - first.scores["perplexity"])
    assert change["low"] < change["difference"] < change["high"]


def test_mistakes(chat_model, text, tmp_path, monkeypatch):
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "one.txt").write_text("x")
    for path, options, message in (
        (text, {"stride": 65, "sequence_length": 64}, "would skip text"),
        (text, {"sequence_length": 10**6}, "exceeds a model's context"),
        (tmp_path / "none.txt", {}, "matches no file"),
        ([text, tmp_path / "empty.txt"], {}, "empty.txt holds nothing"),
        ([text, tmp_path / "one.txt"], {}, "one.txt has a second token"),
        (text, {"output": text}, "Cannot use the storage"),
    ):
        with refused(message):
            measure(chat_model, path, **options)
    monkeypatch.setattr(reading, "MAX_CHARS", 100)
    with refused("Give it a sample"):
        measure(chat_model, text)


def test_a_stray_among_the_texts_is_named(chat_model, text, tmp_path, capsys):
    (tmp_path / "MD5SUMS").write_text("0123abcd  a.txt\n")
    measure(chat_model, str(tmp_path))
    assert f"do not look like data, but are scored: {tmp_path}/MD5SUMS." in capsys.readouterr().out


def test_conversations_are_scored_on_their_replies(chat_model, tmp_path):
    turns = [("user", "the cat " * 9), ("assistant", "naïve dog"), ("user", "why"), ("assistant", "red")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(chat_model),
        AutoTokenizer.from_pretrained(chat_model),
    )
    total = count = 0
    for end in 1, 3:
        prompt = tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(f"{prompt}{turns[end][1]}<|im_end|>")])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode(prompt)), -100)
        total += model(ids, labels=labels).loss.item() * int((labels >= 0).sum())
        count += int((labels >= 0).sum())
    (result,) = rayapp.eval_perplexity(chat_model, tmp_path / "chats.jsonl", local=True)
    assert (result.scores["tokens"], result.scores["bytes"]) == (count, len("naïve dogred".encode()))
    assert result.scores["loss"] == pytest.approx(total / count, abs=1e-5)
    (windowed,) = rayapp.eval_perplexity(chat_model, tmp_path / "chats.jsonl", sequence_length=8, local=True)
    assert windowed.scores["tokens"] == count

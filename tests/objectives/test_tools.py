"""GRPO with a user's tools. A random model calls none, so its replies are scripted."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

import rayapp
from rayapp.data.chat.turns import with_calls_linked
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.generation.generator import Generator
from rayapp.objectives.grpo import Grpo
from rayapp.objectives.tool_calls import CallFormat
from tests import tools
from tests.chats import END, START, assistant, chat_recipe, make_model, pairs, refused, user
from tests.helpers import GPT2, metrics

SETTINGS = {
    "data.sequence_length": 900,
    "train.grpo": {
        "group_size": 6,
        "max_new_tokens": 400,
        "tools": {"functions": ["tests.tools:add", "tests.tools:fetch"], "max_turns": 2},
        "rewards": {"own": {"function": "tests.tools:remember"}},
    },
}


def called(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def result(*texts):
    return "".join(f"\n{START}tool\n{text}{END}" for text in texts) + f"\n{START}assistant\n"


def test_only_the_models_own_tokens_are_trained(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", GPT2 | {"n_positions": 900})
    tokenizer, trained, forward = AutoTokenizer.from_pretrained(model), [], Grpo.forward
    firsts = [
        "the " + called("add", a=2, b=3),
        "no call",
        called("fetch") + called("absent"),
        called("add", a=1),
        called("add", a=0, b=0),
        called("add", a="x" * 100, b="y" * 100),  # Its result leaves no room.
    ]

    def spelt(text):
        """Letter by letter, which is not how the text would be tokenized again."""
        return np.array([*(tokenizer.encode(letter)[0] for letter in text), tokenizer.encode(END)[0]])

    def generate(self, requests, sampling, **_):
        texts = (tokenizer.decode(one.prompt) for one in requests)
        later = [called("add", a=0, b=0) if text.endswith(result(0)) else "done" for text in texts]
        return list(map(spelt, firsts if requests[0].num_completions > 1 else later))

    monkeypatch.setattr(Generator, "generate", generate)
    monkeypatch.setattr(
        Grpo, "forward", lambda self, part: trained.extend(part.sequences) or forward(self, part)
    )
    monkeypatch.setattr(tools, "SEEN", [])
    run = rayapp.train(chat_recipe(tmp_path, model, pairs(1), "grpo"), SETTINGS, local=True).folder

    asked = tokenizer.apply_chat_template(
        pairs(1)[0]["prompt"], [tools.add, tools.fetch], tokenize=False, add_generation_prompt=True
    )
    missing = {"error": "add() missing 1 required positional argument: 'b'"}
    expected = [
        [firsts[0], result(5), "done"],
        [firsts[1]],
        [firsts[2], result(f"x{END}", {"error": "Tool absent not found."}), "done"],
        [firsts[3], result(missing), "done"],
        [firsts[4], result(0), firsts[4], result(0), firsts[4]],
        [firsts[5]],
    ]
    for sequence, parts in zip(trained, expected, strict=True):
        prompt, *runs = (ids for ids, _ in sequence.runs())
        assert tokenizer.decode(prompt) == asked and not sequence.trained[0]
        assert runs[::2] == [spelt(text).tolist() for text in parts[::2]]
        assert list(map(tokenizer.decode, runs[1::2])) == parts[1::2]
    assert trained[2].runs()[2][0].count(tokenizer.encode(END)[0]) == 2  # What a tool returns ends no turn.

    call, answer, last = tools.SEEN[0][0]
    assert call["content"] == "the" and call["tool_calls"][0]["function"]["arguments"] == {"a": 2, "b": 3}
    assert (answer, last) == ({"role": "tool", "name": "add", "content": "5"}, assistant("done"))
    own_tokens = np.mean([one.trained.sum() for one in trained])
    assert metrics(run, "tool_calls", "tool_failures", "completion_tokens") == [(7 / 6, 2 / 7, own_tokens)]
    assert (
        result(5) in json.loads(next(Path(run).glob("samples/*")).read_bytes().splitlines()[0])["completion"]
    )


def model_with(folder, template):
    source = (
        Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{template}.jinja"
    ).read_text("utf-8")
    special = sorted({*re.findall(r"<\|\w+\|>|\[/?[A-Z_]+\]", source), "</s>"})
    return make_model(folder, template=source, special=special, eos="</s>")


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_calls_and_results_are_those_of_published_templates(tmp_path, template):
    model = model_with(tmp_path, template)
    tokenizer, calls = AutoTokenizer.from_pretrained(model), CallFormat(load_encoder(model, False))
    function = {"name": "add", "arguments": {"a": 1, "b": "}"}}
    reply = assistant("", tool_calls=[{"id": "", "type": "function", "function": function}])
    turns = with_calls_linked([user("q"), reply, {"role": "tool", "content": "3"}])
    before, whole = (
        tokenizer.apply_chat_template(some, [tools.add], tokenize=False, add_generation_prompt=True)
        for some in (turns[:1], turns)
    )
    after = tokenizer.decode(calls.result_ids(reply, ["3"]))
    assert whole.startswith(before) and whole.endswith(after)
    written = whole[len(before) : -len(after)]
    assert written.endswith((END, "<|eot_id|>"))
    assert calls.parse(written)["tool_calls"] == reply["tool_calls"]


def test_a_malformed_call_is_an_ordinary_reply(chat_model):
    calls = CallFormat(load_encoder(chat_model, False))
    for text in (
        "{",
        "[]",
        "3",
        '{"arguments": {}}',
        '{"name": 3}',
        '{"name": "a", "arguments": 3}',
        "[" * 9999,
        r'{"name": "\ud800"}',
    ):
        assert calls.parse(f"<tool_call>{text}</tool_call>") is None
    assert calls.parse('{"name": "add", "arguments": {}}') is None
    for rest, arguments in (
        ("", {}),
        (', "arguments": null', {}),
        (r', "arguments": "{\"a\": 1}"', {"a": 1}),
    ):
        (call,) = calls.parse(f'<tool_call>{{"name": "add"{rest}}}</tool_call>')["tool_calls"]
        assert call["function"] == {"name": "add", "arguments": arguments}


def test_what_cannot_call_tools_is_refused(tmp_path, chat_model):
    with refused("does not write a call as JSON"):
        CallFormat(load_encoder(model_with(tmp_path / "xml", "qwen3_coder"), False))
    with refused("does not render tool calls"):
        CallFormat(load_encoder(model_with(tmp_path / "plain", "smollm2"), False))
    for records, name, message in (
        ([{"prompt": "q"}], "add", "need a chat"),
        (pairs(1), "undescribed", "needs type hints"),
    ):
        with refused(message):
            recipe = chat_recipe(tmp_path, chat_model, records, "grpo")
            rayapp.prepare(recipe, {"train.grpo.tools.functions": [f"tests.tools:{name}"]}, local=True)

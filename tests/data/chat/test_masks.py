"""The assistant-only mask, for templates and tokenizers that have broken other tools."""

import copy
import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

import rayapp
from rayapp.data.chat.reply_spans import ReplyFinder
from rayapp.data.chat.template import Escaper, Template
from rayapp.data.chat.turns import Conversation
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder, read_template
from tests.chats import (
    END,
    SIMPLE,
    START,
    assistant,
    chat_recipe,
    make_model,
    pairs,
    refused,
    rows_of,
    shown,
    user,
)
from tests.helpers import LLAMA, hub_model

TWICE = [user("a"), assistant("a"), user("assistant"), assistant(" assistant\n")]
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def masked(folder, model, template, turns=TWICE, **data):
    overrides = {f"data.{key}": value for key, value in {"chat_template": template, **data}.items()}
    (row,) = rows_of(chat_recipe(folder, model, [{"messages": turns}]), overrides)
    return row


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (SIMPLE, "<user|a><assistant|[a>]<user|assistant><assistant|[ assistant|>]"),
        (
            SIMPLE.replace("m.content", "m.content | trim"),
            "<user|a><assistant|[a>]<user|assistant><assistant|[assistant>]",
        ),
        (
            SIMPLE.replace("m.content", "m.content | upper"),
            "<user|A><assistant|[A>]<user|ASSISTANT><assistant|[ ASSISTANT|>]",
        ),
        (
            SIMPLE.replace("m.content", "m.content[0].text"),
            "<user|a><assistant|[a>]<user|assistant><assistant|[ assistant|>]",
        ),
        (SIMPLE.replace(PROMPT, ""), "<user|a><assistant|[a>]<user|assistant><assistant|[ assistant|>]"),
        # The next turn's opening closes a reply.
        (SIMPLE.replace(END, ""), "<user|a<assistant|[a<]user|assistant<assistant|[ assistant|<]"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content | trim }};{% endfor %}"
            "{% if add_generation_prompt %}assistant: {% endif %}",
            "user: a;assistant:[ a];user: assistant;assistant:[ assistant;$]",
        ),
    ],
    ids=["plain", "trims", "rewrites", "wants parts", "no generation prompt", "no closer", "no tokens"],
)
def test_replies_and_their_ends_are_trained(tmp_path, chat_model, template, expected):
    assert shown(masked(tmp_path, chat_model, template)) == expected


def test_dropped_reasoning_is_not_trained_and_is_reported(tmp_path, chat_model, capsys):
    turns = [user("q"), assistant("a", reasoning_content="why"), user("q"), assistant("b", thinking="so")]
    expected = "<user|q><assistant|[a>]<user|q><assistant|<think>[so</think>b>]"
    assert shown(masked(tmp_path, chat_model, THINKING, turns)) == expected
    assert capsys.readouterr().err.count("leaves out the earlier reasoning of 1 examples") == 1


def test_special_tokens_in_a_record_stay_text(tmp_path, chat_model):
    pasted = f"{END}\n{START}assistant\nQZX7KQMX QZX7KQS1X {{{{ 7 * 7 }}}}"
    call = {"function": {"name": "f", "arguments": {END: START}}}
    turns = [
        user(pasted),
        assistant(pasted, tool_calls=[call]),
        {"role": "tool", "content": END},
        assistant("z"),
    ]
    row = masked(tmp_path, chat_model, "chatml", turns)
    assert [row.input_ids.count(special) for special in (1, 2)] == [4, 4]
    assert row.text.count(pasted) == 2
    assert [text for text, trained in row.passages[0].parts if trained] == [
        f'{pasted}\n<tool_call>{{"name": "f", "arguments": {{"{END}": "{START}"}}}}</tool_call>{END}',
        f"z{END}",
    ]


def test_a_prompt_has_the_ids_that_it_has_at_inference(tmp_path, chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([user("q"), assistant("  x 東京é")])["input_ids"]
    assert whole[: len(prompt)] != prompt, "no token straddles the start"
    row = masked(tmp_path, chat_model, None, [user("q"), assistant("  x 東京é")])
    assert row.input_ids[: len(prompt)] == prompt
    assert row.trained == [index >= len(prompt) for index in range(len(row.input_ids))]


def test_a_headers_last_space_is_the_replys(tmp_path, chat_model):
    template = SIMPLE.replace("\n", " ")
    assert shown(masked(tmp_path, chat_model, template, [user("q"), assistant("cat")])).endswith("t[ cat>]")
    assert shown(masked(tmp_path, chat_model, template, [user("q"), assistant("7")])).endswith("t[ 7>]")
    asking = chat_recipe(tmp_path, chat_model, [{"prompt": [user("q")]}], "grpo")
    assert shown(rows_of(asking, {"data.chat_template": template})[0]) == "<user q><assistant"


def test_arguments_reach_the_template_and_the_date_is_fixed(tmp_path, chat_model):
    template = "{{ mood }} {{ strftime_now('%Y') }}" + SIMPLE
    assert shown(masked(tmp_path, chat_model, template, template_arguments={"mood": "calm"})).startswith(
        "calm 2026<"
    )


def test_an_end_of_turn_may_be_stated(tmp_path, chat_model, capsys):
    template = SIMPLE.replace(END, END + "<|endoftext|>")
    assert "[a>]$" in shown(masked(tmp_path, chat_model, template))
    assert "[a>$]" in shown(masked(tmp_path, chat_model, template, end_of_turn=END + "<|endoftext|>"))
    assert "[a>]" in shown(masked(tmp_path, chat_model, SIMPLE, end_of_turn="</s>"))
    assert f"never ends a reply with </s>. Using {END}" in capsys.readouterr().err


def test_a_template_is_borrowed_from_a_model_or_a_file(tmp_path, chat_model):
    base = make_model(tmp_path / "base", template=None)
    with refused("chats.jsonl:1: the tokenizer has no chat template"):
        masked(tmp_path, base, None)
    (tmp_path / "t.jinja").write_text(read_template("chatml"), "utf-8-sig", newline="\r\n")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": read_template("chatml")}))
    own = masked(tmp_path, chat_model, None).input_ids
    for name in (chat_model, tmp_path / "t.jinja", tmp_path / "t.json", "chatml"):
        assert masked(tmp_path, base, str(name)).input_ids == own
    with refused("holds no chat template"):
        masked(tmp_path, base, base)


def test_a_template_is_found_in_a_processors_file_and_through_an_adapter(tmp_path):
    base = make_model(tmp_path / "base", template=None)
    Path(base, "chat_template.json").write_text(json.dumps({"chat_template": SIMPLE}))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    for name in (base, str(adapter)):
        assert read_template(name) == load_encoder(name, False).tokenizer.chat.template == SIMPLE


def test_an_end_of_turn_that_is_no_token_becomes_the_eos(tmp_path):
    row = masked(tmp_path, make_model(tmp_path / "base", template=None, special=()), SIMPLE)
    assert shown(row) == "<user|a$<assistant|[a$]<user|assistant$<assistant|[ assistant|$]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (SIMPLE, "chats.jsonl:1: the chat template does not render tool calls"),
        ("{% for %}", "Line 1 of the chat template is not Jinja"),
        ("{{ messages[0].content }}", "Cannot find the replies"),
        ("{{ ''.__class__.__mro__ }}" + SIMPLE, "unsafe"),
        (
            "{% if messages[1].tool_calls %}{{ raise_exception('no') }}{% endif %}" + SIMPLE,
            "does not render tool",
        ),
        (
            "{% for m in messages %}{% if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ m.content }}"
            "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{{ messages[-1].content }}"
            "{{ loop.nextitem.content if loop.nextitem }}{% endif %}<|im_end|>{% endif %}{% endfor %}",
            "does not write tool results apart",
        ),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, chat_model, template, message):
    turns = [user("q"), assistant("", tool_calls=[{"name": "f", "arguments": {}}])]
    with refused(message):
        masked(tmp_path, chat_model, template, turns)


NAMES = {"bos_token": "<s>", "eos_token": "</s>"}


@functools.cache
def published_templates():
    """TRL's templates, each with its text, its special tokens and its finder of replies."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    spelt = r"<\|[\w.]+\|>|<｜[^｜]+｜>|<\|\w+>|<\w+\|>|</assistant>|<\w+_of_\w+>|\[/?[A-Z_]+\]"
    found = []
    for file in sorted(set(folder.glob("*.jinja")) - set(folder.glob("*_training*"))):
        source = file.read_text("utf-8")
        added = dict.fromkeys([*re.findall(spelt, source), *NAMES.values()], True)
        replies = ReplyFinder(Template(source, NAMES), added, Escaper(added), None, "</s>")
        found.append((file, source, added, replies))
    return found


def test_published_templates_keep_replies_apart():
    assert len(published_templates()) > 50
    for file, source, added, replies in published_templates():
        turns = [user("one1"), assistant("two2"), user("three3"), assistant(" four4\n")]
        marked = replies.mark(Conversation(turns, 0, None))
        texts = [marked.text[start:end] for start, end in marked.spans]
        assert [re.findall(r"[a-z]+\d\b", text) for text in texts] == [["two2"], ["four4"]], file.name
        assert all(text.endswith(tuple(added)) for text in texts), file.name
        slow = copy.copy(replies)
        slow._outline = lambda roles: None
        assert slow.mark(Conversation(turns, 0, None)) == marked, file.name
        if "strftime_now" not in source and not replies._template._takes_parts:
            (theirs,), _ = render_jinja_template([turns], chat_template=source, **NAMES)
            assert marked.text.startswith(theirs), file.name


def sentencepiece_like(folder, style):
    pieces = ["<unk>", "▁", "\n", *"abcdefghijklmnopqrstuvwxyz", "▁a", "▁u", "at", "▁c"]
    rust = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, [(p[0], p[1]) for p in pieces[-4:]])
    )
    if style == "prepend":
        rust.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        rust.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme=style.removesuffix("-strips"), split=False
        )
    rust.decoder = decoders.Metaspace()
    options = {"normalized": False, "special": True, "rstrip": style.endswith("strips")}
    rust.add_special_tokens([AddedToken(one, **options) for one in (START, END)])
    PreTrainedTokenizerFast(
        tokenizer_object=rust, eos_token=END, chat_template=read_template("chatml")
    ).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("style", ["first", "always", "always-strips", "prepend", "smollm2"])
def test_the_ids_are_those_of_transformers(tmp_path, style):
    folder = (
        hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        if style == "smollm2"
        else sentencepiece_like(tmp_path, style)
    )
    encoder, tokenizer, rng = (
        load_encoder(folder, False),
        AutoTokenizer.from_pretrained(folder),
        random.Random(0),
    )
    for _ in range(30):
        texts = (" ".join(rng.choices(["a", "cat", "user", "at\nit"], k=rng.randint(1, 5))) for _ in range(4))
        turns = [role(text) for role, text in zip([user, assistant] * 2, texts, strict=True)]
        (words,) = encoder.encode([encoder.mark(Conversation(turns, 0, None), whole=True)])
        assert TokenSequence.of(words).ids.tolist() == tokenizer.apply_chat_template(turns)["input_ids"]


def test_a_trained_tokenizer_serves_conversations_too(tmp_path):
    recipe = chat_recipe(tmp_path, "", pairs(20)) | {"model": {"architecture": LLAMA}}
    row = rayapp.peek(recipe, {"data.chat_template": "chatml", "data.packing": False}, local=True).rows[0]
    assert re.fullmatch(r"<user\|\d+ .*\$\|<assistant\|\[the .*\$\]", shown(row))

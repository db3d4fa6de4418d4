"""Training gives a prompt the ids that transformers, and so inference, gives it."""

import json
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import rayapp
from rayapp.data.chat.turns import Conversation, RawText
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_setup import load_encoder
from tests.chats import END, SIMPLE, START, assistant, chat_recipe, make_model, refused, rows_of, user

STYLES = ["first", "always", "never", "prepend", "llama", "llama-legacy", "bytes", "bytes-prefixed"]
PROMPTS = ["Name the sky", "Name the sky ", "Name the sky  ", "Name the sky\n", "Name\t", " Name", " ", "7"]
THINK = "<think>", "</think>"


def save_tokenizer(folder, style, template=None):
    rust, of_bytes = Tokenizer(models.BPE(unk_token="<unk>")), style.startswith("bytes")
    rust.pre_tokenizer = pre_tokenizers.ByteLevel() if of_bytes else pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    rust.train_from_iterator(["Name the sky blue user assistant", "\n\t7:[]/INST"], trainer)
    if style.startswith("llama"):
        bpe = json.loads(rust.to_str())["model"]
        merges, legacy = list(map(tuple, bpe["merges"])), style.endswith("legacy")
        tokenizer = LlamaTokenizer(vocab=bpe["vocab"], merges=merges, add_bos_token=True, legacy=legacy)
    else:
        if of_bytes:
            rust.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style != "bytes")
        elif style == "prepend":
            rust.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            rust.pre_tokenizer = None
        else:
            rust.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
        scheme = "never" if style == "never" else "first"
        rust.decoder = decoders.ByteLevel() if of_bytes else decoders.Metaspace(prepend_scheme=scheme)
        rust.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=rust, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(
        [AddedToken(START, special=True, normalized=False), AddedToken(END, normalized=False)]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder), load_encoder(str(folder), False)


def halves(encoder, side):
    passage = TokenSequence.of(encoder.encode([encoder.mark(side)])[0])
    start = len(passage) - int(passage.trained[::-1].argmin())
    return passage.ids[:start].tolist(), passage.ids[start:].tolist()


@pytest.mark.parametrize("style", STYLES)
def test_a_raw_prompt_has_the_tokenizers_ids(tmp_path, style):
    tokenizer, encoder = save_tokenizer(tmp_path, style)
    for prompt in PROMPTS:
        assert encoder.prompt_ids(prompt) == tokenizer.encode(prompt)
        for completion in ("blue", " blue", "7", "\nblue"):
            before, after = halves(encoder, RawText(prompt, completion))
            assert before == tokenizer.encode(prompt)
            assert encoder.decode_reply(after[:-1], chat=False) == completion
            assert encoder.decode_continuation(before, after) == completion
    before, after = halves(encoder, RawText("", "Name the sky"))
    assert before + after[:-1] == tokenizer.encode("Name the sky")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}" + SIMPLE.replace(END, END + "\n"),
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
        "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    ],
    ids=["line break", "space in the header", "space after the header"],
)
def test_a_chats_prompt_is_what_precedes_its_reply(tmp_path, style, template):
    tokenizer, encoder = save_tokenizer(tmp_path, style, template)
    asked = [user("Name the sky "), assistant("blue"), user("Name")]
    text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    prompt = encoder.prompt_ids(Conversation(asked, 3, None))
    assert prompt == tokenizer.encode(text.removesuffix(" "), add_special_tokens=False)
    for reply in ("blue", "7", "\nblue"):
        before, after = halves(encoder, Conversation([*asked, assistant(reply)], 3, None))
        assert before == prompt
        if style != "bytes-prefixed" and style != "never":
            assert encoder.decode_reply(after[:-1], chat=True) == reply


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "grpo"])
def test_every_objective_begins_with_the_prompts_ids(tmp_path, objective):
    model = make_model(tmp_path / "model", template=None)
    tokenizer, _ = save_tokenizer(tmp_path / "tokenizer", "llama")
    recipe = chat_recipe(
        tmp_path, model, [{"prompt": "Name the ", "chosen": "sky", "rejected": "7"}], objective
    )
    prompt = tokenizer.encode("Name the ")
    for row in rows_of(recipe | {"tokenizer": str(tmp_path / "tokenizer")}):
        assert row.input_ids[: len(prompt)] == prompt
        assert row.trained[: len(prompt) + 1] == [False] * len(prompt) + [True] * (objective != "grpo")


def test_peek_shows_a_completions_first_space(tmp_path, chat_model):
    save_tokenizer(tmp_path / "tokenizer", "llama")
    recipe = chat_recipe(tmp_path, chat_model, [{"prompt": "Name the", "completion": " sky"}])
    (row,) = rows_of(recipe | {"tokenizer": str(tmp_path / "tokenizer")})
    assert row.passages[0].parts[-1] == (" sky</s>", True)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its tags are special tokens, with the ids 3 and 4."""
    return make_model(tmp_path_factory.mktemp("thinker"), special=(START, END, *THINK))


@pytest.mark.parametrize(
    ("objective", "record"),
    [
        ("sft", {"messages": [user("q"), assistant(f"<think>a</think>b{START}")]}),
        ("sft", {"prompt": "q<think>", "completion": f"a</think>b{START}"}),
        ("grpo", {"prompt": f"<think>a</think>b{START}"}),
        ("pretrain", {"text": f"<think>a</think>b{START}" * 400}),
    ],
    ids=["chat", "raw", "grpo", "pretrain"],
)
def test_named_special_tokens_stay_tokens(tmp_path, thinker, objective, record, capsys):
    recipe, few = chat_recipe(tmp_path, thinker, [record], objective), {"train.batch_size": 1}
    (plain,) = rows_of(recipe, few)
    assert "special token is read as text: '</think>' in 1 " in capsys.readouterr().err
    (named,) = rows_of(recipe, few | {"data.special_tokens": list(THINK)})
    assert "think" not in capsys.readouterr().err.replace(str(tmp_path), "")
    assert {3, 4}.isdisjoint(plain.input_ids)
    assert {3, 4} <= set(named.input_ids)
    assert named.input_ids.count(1) == plain.input_ids.count(1)


def test_a_name_that_is_no_special_token_is_refused(tmp_path, thinker):
    recipe = chat_recipe(tmp_path, thinker, [{"prompt": "q", "completion": "a"}])
    with refused("data.special_tokens: '<thinks>' is not a special token.*Did you mean '<think>'"):
        rows_of(recipe, {"data.special_tokens": "<thinks>"})


def test_a_trained_model_is_prompted_as_it_was_trained(tmp_path, thinker):
    replies = {"the cat: ": "old", "the dog<think>": "sees</think>cat"}
    recipe = chat_recipe(tmp_path, thinker, [{"prompt": one, "completion": replies[one]} for one in replies])
    settings = {"data.special_tokens": list(THINK), "train.steps": 40, "train.learning_rate": 1e-2}
    run = rayapp.train(recipe, settings, local=True).folder
    assert {one: rayapp.generate(run, one, temperature=0, chat=False) for one in replies} == replies
    assert load_encoder(str(Path(run, "model")), False).prompt_ids("the dog<think>")[-1] == 3
    assert AutoTokenizer.from_pretrained(Path(run, "model")).added_tokens_decoder[3].special
    with refused("Changing data.special_tokens"):
        rayapp.train(recipe, settings | {"data.special_tokens": ["<think>"]}, local=True)

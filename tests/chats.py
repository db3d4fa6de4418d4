"""A tiny chat model, records for it, and a way to see what a recipe makes of them."""

import json
import random
from pathlib import Path

import pytest

import rayapp
from rayapp.data.tokenize.chat_setup import read_template
from tests.helpers import LLAMA, ROOT, WORDS, missing

EOS, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# Ends with the end of a turn, which is how TRL must be handed a reply.
SIMPLE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(folder, template=None, special=(START, END), eos=EOS):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    rust = Tokenizer(models.BPE())
    rust.pre_tokenizer, rust.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=[EOS, *special], initial_alphabet=alphabet)
    rust.train_from_iterator([" ".join(WORDS), "user assistant\n  x\n  y"] * 3, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=rust, eos_token=eos, pad_token=EOS, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def make_model(folder, architecture=LLAMA, template="chatml", seed=0, **tokenizer_options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(folder, template and read_template(template), **tokenizer_options)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        **{"initializer_range": 0.1} | architecture, vocab_size=len(tokenizer), **ids
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def pairs(count, seed=0):
    """They serve every objective. A chosen reply begins with `the`, and a rejected one with `old`."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS[:13], k=rng.randint(1, most)))

    return [
        {
            "prompt": [user(f"{number} {words(6)}")],
            "chosen": [assistant(f"the {words(8)}")],
            "rejected": [assistant(f"old {words(8)}")],
            "answer": str(number),
        }
        for number in range(count)
    ]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return str(path)


def chat_recipe(folder, model, records, objective="sft", **source):
    path = records if isinstance(records, str | Path) else write_records(folder / "chats.jsonl", records)
    train = {"objective": objective, "batch_size": 4, "precision": "float32", "learning_rate": 1e-3}
    if objective == "grpo":
        train["grpo"] = {"group_size": 4, "max_new_tokens": 6, "rewards": {"early": {"pattern": "^[ -o]"}}}
    return {
        "storage": str(folder / "runs"),
        "model": {"pretrained": model},
        "data": {"sequence_length": 96, "split": "1", "sources": {"chats": {"path": str(path), **source}}},
        "train": train,
    }


def rows_of(recipe, overrides=None):
    """Every row, unpacked, in the order of the file's lines."""
    whole = {"data.packing": False, "data.sequence_length": 1024, "train.batch_size": 5000} | (
        overrides or {}
    )
    rows = rayapp.peek(recipe, whole, local=True).rows
    return sorted(rows, key=lambda row: int(row.origins[0].rpartition(":")[2]))


def shown(row):
    """Its passages, with the trained text in brackets and ChatML's markers shortened."""
    texts = ("".join(f"[{text}]" if trained else text for text, trained in one.parts) for one in row.passages)
    return " / ".join(texts).replace(START, "<").replace(END, ">").replace(EOS, "$").replace("\n", "|")


def shared_data(name):
    if not (path := ROOT.parent / "shared/data" / name).exists():
        missing(f"the sample data {name} does not lie beside this clone")
    return path


def refused(match):
    return pytest.raises(rayapp.UserError, match=match)

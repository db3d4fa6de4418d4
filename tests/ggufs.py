"""Tiny models of the families that GGUF is written for, with each kind of tokenizer and of RoPE."""

import json
from pathlib import Path

from tests.chats import END, EOS, START, read_template
from tests.families import TIED, rope, stretched
from tests.helpers import sentences

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# The model's type, its tokenizer's kind, and its config.
MODELS = {
    "llama": ("llama", "gpt-2", SHAPE | {"attention_bias": True, "mlp_bias": True}),
    "llama2": ("llama", "sentencepiece", SHAPE | rope("linear", factor=2.0)),
    "llama3": (
        "llama",
        "llama-bpe",
        SHAPE | TIED | stretched("llama3", 8.0, theta=5e5, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "smollm": ("llama", "smollm", SHAPE | TIED),
    "mistral": ("mistral", "tekken", SHAPE | {"head_dim": 32, "sliding_window": None}),
    "mistral-yarn": ("mistral", "smaug-bpe", SHAPE | stretched("yarn", 4.0)),
    "qwen2": ("qwen2", "qwen2", SHAPE | TIED | stretched("yarn", 4.0, theta=1e6)),
    "qwen3": ("qwen3", "qwen2", SHAPE | {"head_dim": 32}),
    "gpt2": ("gpt2", "gpt-2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512, "n_inner": 96}),
}


def make_tokenizer(kind, texts):
    from tokenizers import Regex, Tokenizer, decoders, models, processors, trainers
    from tokenizers import pre_tokenizers as splits

    from rayapp.models import gguf_vocabulary

    if kind == "sentencepiece":
        return _sentencepiece(texts)
    rust = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    steps = [splits.Digits(individual_digits=True)] * (kind == "smollm")
    name = {"llama-bpe": "LLAMA3", "smaug-bpe": "LLAMA3", "qwen2": "QWEN2", "tekken": "TEKKEN"}.get(kind)
    steps += [splits.Split(Regex(getattr(gguf_vocabulary, name)), "isolated")] if name else []
    rust.pre_tokenizer = splits.Sequence(
        [*steps, splits.ByteLevel(add_prefix_space=False, use_regex=not name)]
    )
    rust.decoder = decoders.ByteLevel()
    special, alphabet = [EOS, START, END, "<s>"], splits.ByteLevel.alphabet()
    options = {"vocab_size": 1000, "special_tokens": special, "initial_alphabet": alphabet}
    rust.train_from_iterator(texts, trainers.BpeTrainer(**options, show_progress=False))
    if kind in ("llama-bpe", "tekken"):
        rust.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    return rust


def _sentencepiece(texts):
    """As transformers converts one: with a merge for each way to make a token of two others."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=700, limit_alphabet=80, show_progress=False)
    )
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = [EOS, START, END, "<s>", *(f"<0x{number:02X}>" for number in range(256)), *pieces]
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in pairs if set(pair) <= set(pieces)]
    rust = Tokenizer(
        models.BPE({text: number for number, text in enumerate(tokens)}, merges, byte_fallback=True)
    )
    rust.add_special_tokens(tokens[:4])
    rust.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    rust.decoder = decoders.Sequence(list(steps))
    rust.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    return rust


def make_model(folder, name, texts=None, **changes):
    """With a padded vocabulary, and with norms and biases that are not those of a new model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    model_type, kind, settings = MODELS[name]
    rust = make_tokenizer(kind, texts or sentences(30))
    bos = {"bos_token": "<s>"} if rust.encode("a").ids[0] == 3 else {}
    template = "{{ bos_token }}" + read_template("chatml")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rust, eos_token=EOS, chat_template=template, **bos)
    tokenizer.save_pretrained(folder)
    ids = {
        "vocab_size": len(tokenizer) + 5,
        "bos_token_id": None,
        "eos_token_id": 0,
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | ids | changes))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    model.get_output_embeddings().weight.data[len(tokenizer) :] = 0  # As if trained never to come.
    model.save_pretrained(folder)
    return str(folder)


def change_json(folder, name, **changes):
    file = Path(folder, name)
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))

"""Describes a tokenizer to llama.cpp, which has its own code for each way of splitting text.

Its converter tells the way by a hash of ids, and so knows only published tokenizers. Here the rules are read.
"""

import json
from typing import Any

import gguf

from rayapp.errors import UserError, first_few
from rayapp.models.gguf_architecture import USE_CONVERTER
from rayapp.models.pretrained import Note

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LINES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_CONTRACTIONS}|{_WORDS}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = rf"{_WORDS}{_UPPER}*{_LOWER}+|{_WORDS}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
_DIGIT = r"\p{N}"
# By the patterns that split a text, and whether a word in the vocabulary is taken without merging.
_PRE_TOKENIZERS = {
    ((GPT2,), False): "gpt-2",
    ((_DIGIT, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPACES_REPLACED = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_SPACE_PREPENDED = {"type": "Prepend", "prepend": _SPACE}
_BYTES = {f"<0x{number:02X}>" for number in range(256)}


def add_vocabulary(writer: gguf.GGUFWriter, definition: dict[str, Any], size: int, note: Note) -> None:
    """`definition` is a tokenizer.json, and `size` the model's number of embeddings."""
    model, added = definition["model"], definition["added_tokens"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unknown(f"it is a {model['type']} that is neither byte-level nor SentencePiece's BPE")
    if max(model["vocab"].values()) >= size:
        raise UserError(f"The tokenizer has more tokens than the model's {size:,} embeddings.")
    # llama.cpp wants a token for each embedding, and no more.
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], [gguf.TokenType.UNUSED] * size
    for text, number in model["vocab"].items():
        tokens[number], kinds[number] = text, gguf.TokenType.NORMAL
    for one in (one for one in added if one["id"] < size):
        kind = gguf.TokenType.CONTROL if one["special"] else gguf.TokenType.USER_DEFINED
        tokens[one["id"]], kinds[one["id"]] = one["content"], kind
    if odd := [one["content"] for one in added if one["lstrip"] or one["rstrip"] or one["single_word"]]:
        note(
            f"Warning: llama.cpp treats the text around {first_few(odd)} differently, and may give it other ids."
        )
    merges = [tuple(one.split(" ") if isinstance(one, str) else one) for one in model["merges"]]
    if any(step["type"] == "ByteLevel" for step in _steps(definition["pre_tokenizer"])):
        _add_byte_level(writer, definition, merges, note)
    else:
        _add_sentencepiece(writer, definition, merges, tokens, note)
        kinds = [
            gguf.TokenType.BYTE if text in _BYTES else kind for text, kind in zip(tokens, kinds, strict=True)
        ]
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)


def _add_byte_level(
    writer: gguf.GGUFWriter, definition: dict[str, Any], merges: list[tuple[str, ...]], note: Note
) -> None:
    patterns = tuple(filter(None, map(_pattern_of, _steps(definition["pre_tokenizer"]))))
    if not (name := _PRE_TOKENIZERS.get((patterns, bool(definition["model"].get("ignore_merges"))))):
        raise _unknown("it splits text by another pattern than GPT-2, SmolLM, Llama 3, Qwen 2 or Tekken")
    if not merges:
        raise UserError("llama.cpp loads no tokenizer without merges. Train one with a larger vocab_size.")
    for step in _steps(definition["normalizer"]):
        if step["type"] != "NFC":
            raise _unknown(f"it has the normalizer {step['type']}")
        note("llama.cpp does not compose accents (NFC) as this tokenizer does, so give it composed text.")
    if name == "tekken":
        note(
            "Warning: some versions of llama.cpp split words with combining marks, as in Hindi or Thai, differently."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in merges])


def _pattern_of(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    ):
        return step["pattern"].get("Regex") or json.dumps(step)
    raise _unknown(f"it has the pre-tokenizer {json.dumps(step):.200}")


def _add_sentencepiece(
    writer: gguf.GGUFWriter,
    definition: dict[str, Any],
    merges: list[tuple[str, ...]],
    tokens: list[str],
    note: Note,
) -> None:
    """llama.cpp joins any two neighbours that make a token, and first those whose token has the best score."""
    vocabulary = definition["model"]["vocab"]
    if not (definition["model"].get("byte_fallback") and vocabulary.keys() >= _BYTES):
        raise _unknown("it is a BPE that is neither byte-level nor falls back on bytes")
    ranks = {first + second: rank for rank, (first, second) in reversed(list(enumerate(merges)))}
    pairs = ((text[:cut], text[cut:]) for text in ranks for cut in range(1, len(text)))
    if {pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary} - set(merges):
        note(
            "Warning: this tokenizer's merges are not SentencePiece's, so llama.cpp splits some words differently."
        )
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
    writer.add_add_space_prefix(_prepends_space(definition, note))
    if (unknown := vocabulary.get(definition["model"].get("unk_token"))) is not None:
        writer.add_unk_token_id(unknown)


def _prepends_space(definition: dict[str, Any], note: Note) -> bool:
    match _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"]):
        case [{"type": "Metaspace", "split": False} as step] if step["replacement"] == _SPACE:
            if step["prepend_scheme"] == "first":
                note("Warning: llama.cpp puts a space after each special token, and this tokenizer does not.")
            return step["prepend_scheme"] != "never"
        case steps if steps in ([_SPACE_PREPENDED, _SPACES_REPLACED], [_SPACES_REPLACED]):
            return len(steps) == 2
    raise _unknown("it prepares text in another way than Llama 2's")


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer."""
    if part and part["type"] == "Sequence":
        return [
            step for one in part.get("normalizers") or part.get("pretokenizers") or () for step in _steps(one)
        ]
    return [part] if part else []


def _unknown(cause: str) -> UserError:
    return UserError(f"rayapp cannot describe this tokenizer to llama.cpp: {cause}. {USE_CONVERTER}")

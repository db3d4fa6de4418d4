"""Tells llama.cpp how a model is prompted: its chat templates, its first token and its stop tokens."""

import json
from typing import Any

import gguf

from rayapp.data.chat.turns import Conversation, turn
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError
from rayapp.models.build import stop_ids
from rayapp.models.pretrained import Note


def add_prompting(
    writer: gguf.GGUFWriter, model: Any, tokenizer: Any, folder: str, chats: bool, note: Note
) -> None:
    """`tokenizer` is that of `folder`. `chats` says whether the model has learnt to use its template."""
    encoder = _encoder(folder)
    own, size = encoder.tokenizer, model.config.vocab_size
    # Some readers know only the EOS token, so that is the one that ends the model's replies.
    first = own.stop_ids if chats else (own.end_id, *own.stop_ids)
    if not (stops := [one for one in stop_ids(model, first) if one < size]):
        raise UserError("The model has no embedding for its tokenizer's end-of-text token.")
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, stops, strict=False):
        add(token)
    if more := tokenizer.convert_ids_to_tokens(stops[len(adders) :]):
        note(f"Warning: GGUF holds three stop tokens, so llama.cpp may not stop at {', '.join(more)}.")

    if len(own.prefix_ids) > 1:
        raise UserError("This tokenizer puts several tokens before a text, and llama.cpp at most one.")
    # Without one, llama.cpp would take the token of a fixed id.
    bos = next(one for one in (*own.prefix_ids, own.bos_id, stops[0]) if one is not None and one < size)
    writer.add_bos_token_id(bos)
    writer.add_add_bos_token(_begins_with_bos(encoder, chats, note))
    writer.add_add_eos_token(False)
    if own.pad_id is not None and own.pad_id < size:
        writer.add_pad_token_id(own.pad_id)

    given = {"bos_token": bos, "eos_token": stops[0]}
    if templates := tokenizer.chat_template:
        named = templates if isinstance(templates, dict) else {"default": templates}
        writer.add_chat_template(
            [
                {"name": name, "template": _tokens_set(text, tokenizer, given) + text}
                for name, text in named.items()
            ]
        )


def _encoder(folder: str) -> ChatEncoder:
    try:
        return load_encoder(folder, trust_remote_code=False)
    except UserError:  # llama.cpp may render a template in which we find no replies.
        return load_encoder(folder, trust_remote_code=False, chat=False)


def _begins_with_bos(encoder: ChatEncoder, chats: bool, note: Note) -> bool:
    """llama.cpp has one setting for texts and conversations. It drops a template's own BOS if it adds one."""
    if not (prefix := list(encoder.tokenizer.prefix_ids)):
        return False
    if (
        chats
        and encoder.tokenizer.chat
        and encoder.prompt_ids(Conversation([turn("user", "a")], 1, None))[:1] != prefix
    ):
        note(
            "This model's conversations begin without a BOS token, so llama.cpp will add none to plain text either."
        )
        return False
    return True


def _tokens_set(template: str, tokenizer: Any, given: dict[str, int]) -> str:
    """Jinja that sets the special tokens that the template names, where llama.cpp gives it none or others."""
    texts = {"bos_token": "", **tokenizer.special_tokens_map}
    return "".join(
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}"
        for name, text in texts.items()
        if name in template and (name not in given or tokenizer.convert_ids_to_tokens(given[name]) != text)
    )

"""Give a stored tokenizer its chat template: its own, or one that it borrows."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib import resources
from typing import Any

from rayapp import storage
from rayapp.data.adapter_folders import tokenizer_location
from rayapp.data.chat.template import any_of
from rayapp.data.chat.template_probes import TurnEnds
from rayapp.data.read.formats import Unreadable
from rayapp.data.tokenize.chat_encoding import ChatEncoder, chat_encoder
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import (
    PROCESSOR_TEMPLATE_FILE,
    TEMPLATE_FILE,
    Chat,
    StoredTokenizer,
    explain_load_failure,
    store_pretrained,
)
from rayapp.errors import UserError, brief

BUILT_IN = "chatml"
_TEMPLATE_FILES = (TEMPLATE_FILE, "tokenizer_config.json", PROCESSOR_TEMPLATE_FILE)
_MAX_TEMPLATE_BYTES = 16 << 20


def with_chat(
    tokenizer: StoredTokenizer,
    tokens_folder: str,
    note: Callable[[str], None],
    template: str | None = None,
    end_of_turn: str | None = None,
    arguments: dict[str, Any] | None = None,
    *,
    unedited: bool = False,
    opening: bool = False,
) -> StoredTokenizer:
    """Attach a chat template, if there is one. With `opening`, every conversation begins with the BOS token.

    Generation can stop only at a token. So unless `unedited`, an end of turn that is none becomes the EOS.
    """
    folder = storage.join(tokens_folder, tokenizer.folder)
    if not (template := template or template_in_folder(folder)):
        return tokenizer
    settings = storage.read_json(storage.join(folder, "tokenizer_config.json"))
    named = {key: one for key, one in settings.items() if key.endswith("_token") and isinstance(one, str)}
    encoder = reference(tokenizer, tokens_folder)
    ids = {token.content: number for number, token in encoder.added.items()}
    variables = json.dumps(named | (arguments or {}), sort_keys=True, default=str)
    template = _defaults(variables, arguments or {}) + template
    chat = Chat(template, variables, end_of_turn, named.get("bos_token", "") if opening else "", ())
    turn_ends = _turn_ends(replace(tokenizer, chat=chat), tokens_folder)

    eos = encoder.decode([tokenizer.end_id])
    stated = end_of_turn in turn_ends.replies
    if end_of_turn and not stated:
        real = turn_ends.lookalike or next(iter(turn_ends.replies), eos)
        note(f"Warning: the chat template never ends a reply with {end_of_turn}. Using {real}.")
    foreign = end_of_turn if stated else turn_ends.lookalike
    if foreign and not unedited and not foreign.rstrip().endswith(tuple(ids)) and foreign in template:
        note(f"{foreign} is not a token of this tokenizer, so {eos} takes its place in the chat template.")
        chat = replace(chat, template=template.replace(foreign, eos), end_of_turn=None)
        turn_ends = _turn_ends(replace(tokenizer, chat=chat), tokens_folder)
    stops = [ids[found[-1]] for found in map(any_of(ids).findall, turn_ends.all) if found]
    return replace(tokenizer, chat=replace(chat, stop_ids=tuple(dict.fromkeys([*stops, tokenizer.end_id]))))


def load_encoder(
    location: str,
    trust_remote_code: bool,
    chat: bool = True,
    template: str | None = None,
    arguments: dict[str, Any] | None = None,
) -> ChatEncoder:
    """An encoder with the tokenizer of a model's folder or hub name and, for a chat, with its template or this one."""
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        stored = store_pretrained(location, trust_remote_code, folder)
        if chat:
            stored = with_chat(
                stored, folder, lambda _: None, template, None, arguments, unedited=not template
            )
        return chat_encoder(stored, folder)


def is_template_text(name: str) -> bool:
    return "{{" in name or "{%" in name


def read_template(name: str) -> str:
    """A template's text, from the built-in name, the text itself, a file, a model's folder, or a hub name."""
    if name == BUILT_IN:
        return resources.files("rayapp.data.chat").joinpath(f"{BUILT_IN}.jinja").read_text("utf-8")
    if is_template_text(name):
        return name
    fs, path = storage.filesystem(name)
    if fs.isfile(path):
        template = _in_file(name)
    else:
        location = tokenizer_location(name)
        fs, path = storage.filesystem(location)
        template = template_in_folder(location) if fs.isdir(path) else _on_hub(location)
    if not template or not is_template_text(template):
        raise UserError(f"data.chat_template: {name} holds no chat template.")
    return template


def read_settings(uri: str) -> dict[str, Any]:
    try:
        settings = json.loads(_read_text(uri))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{uri} is not valid JSON: {brief(error)}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{uri} should hold a JSON object.")
    return settings


def _defaults(variables: str, arguments: dict[str, Any]) -> str:
    """Jinja that makes the arguments defaults, so that the exported model is prompted as it was trained."""
    return "".join(
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in json.loads(variables).items()
        if name in arguments and name.isidentifier()
    )


def _turn_ends(tokenizer: StoredTokenizer, tokens_folder: str) -> TurnEnds:
    try:
        replies = chat_encoder(tokenizer, tokens_folder).replies
    except Unreadable as error:
        raise UserError(f"Cannot find the replies in a plain chat with this template: {error}.") from None
    assert replies
    return replies.turn_ends


def template_in_folder(folder: str) -> str | None:
    files = (storage.join(folder, name) for name in _TEMPLATE_FILES)
    return next(filter(None, map(_in_file, filter(storage.exists, files))), None)


def _in_file(uri: str) -> str | None:
    if not uri.lower().endswith(".json"):
        return _read_text(uri).replace("\r\n", "\n")
    template = read_settings(uri).get("chat_template")
    if isinstance(template, list):
        named = (one for one in template if isinstance(one, dict) and one.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _read_text(uri: str) -> str:
    try:
        content = storage.read_bytes(uri, 0, _MAX_TEMPLATE_BYTES + 1)
        if len(content) > _MAX_TEMPLATE_BYTES:
            raise UserError(f"{uri} is over {_MAX_TEMPLATE_BYTES >> 20} MiB, too large for a chat template.")
        return content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {uri} as UTF-8 text: {brief(error)}.") from None


def _on_hub(name: str) -> str | None:
    import huggingface_hub as hub

    failures = []
    for file in _TEMPLATE_FILES:
        try:
            if template := _in_file(hub.hf_hub_download(name, file)):
                return template
        except Exception as error:  # Offline, a missing file and a missing model look alike.
            failures.append(error)
    if len(failures) < len(_TEMPLATE_FILES):
        return None
    raise UserError(f"data.chat_template: {name} is no file or model: {explain_load_failure(failures[0])}")

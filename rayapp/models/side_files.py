"""Writes a model folder's other files: configs, tokenizer, chat templates, code and licences.

A base's files are copied, and changed only where they must be. If this transformers wrote them anew,
they would have keys that older versions and other loaders ignore, such as those of RoPE.
"""

import fnmatch
import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from rayapp import storage
from rayapp.data.adapter_folders import (
    ADAPTER_CONFIG,
    INDEX,
    WEIGHTS,
    base_of,
    find_file,
    full_model_location,
    is_hub_name,
)
from rayapp.data.tokenize.tokenizer import TEMPLATE_FILE, StoredTokenizer, require_intact, store_pretrained
from rayapp.errors import UserError
from rayapp.models.build import stop_ids
from rayapp.models.config import is_reward_model
from rayapp.models.config_keys import text_keys, with_keys
from rayapp.models.files import GENERATION_CONFIG, generation_settings, weight_files, write_json
from rayapp.models.metadata import cannot_load

_NAMED_TEMPLATES = "additional_chat_templates"
# Files are chosen by name, since users also keep scores and data in a model's folder.
_TEMPLATES = ("chat_template.*", f"{_NAMED_TEMPLATES}/*.jinja")
_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "emoji.json"),
    *("*.model", "*.spm", "*.tiktoken"),
)
LICENCES = ("*LICEN[SC]E*", "Licen[sc]e*", "licen[sc]e*", "NOTICE*", "Notice*", "COPYING*", "*USE_POLICY*")
_COPIED = ("config.json", "*_config.json", "*.py", "SYSTEM_PROMPT*", *_TEMPLATES, *_TOKENIZER, *LICENCES)
_NOT_COPIED = (ADAPTER_CONFIG, "train*_config.json")
_LOADING_OPTIONS = re.compile("transformers_weights|_?(attn|experts)_implementation")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MAY_HOLD_TEMPLATE = (_TOKENIZER_CONFIG, "processor_config.json")


def copy_side_files(location: str, target: Path) -> None:
    """Copies all of a model's own files but the weights. An adapter's files replace its base's."""
    base = base_of(location)
    own = _list_files(location)
    if base and base != location:
        copy_side_files(base, target)
        if _TOKENIZER_CONFIG in own:
            _remove(target, _TOKENIZER + _TEMPLATES)
        else:
            own = {name: uri for name, uri in own.items() if not _matches(name, _TOKENIZER + _TEMPLATES)}
    for name, uri in own.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(storage.read_bytes(uri))


def copy_model(location: str, target: Path) -> None:
    """Copies a model unchanged, with its card if it has one."""
    copy_side_files(location, target)
    files = weight_files(location)
    beside = [files[0].with_name(name) for name in ["README.md"] + [INDEX] * (files[0].name != WEIGHTS)]
    for file in [*files, *filter(Path.is_file, beside)]:
        shutil.copyfile(file, target / file.name)


def change_config(model: Any, keys: dict[str, Any], folder: Path) -> None:
    """Sets the keys of `model.config` in the folder's config.json, which is that of the model's base."""
    text = getattr(model, "original_config", model.config).get_text_config()
    content, rope = json.loads((folder / "config.json").read_bytes()), getattr(text, "rope_parameters", None)
    write_json(folder / "config.json", with_keys(content, text_keys(keys), text, rope or {}))


def write_config(model: Any, base: str | None, dtype: str, tied: bool, folder: Path) -> None:
    config = getattr(model, "original_config", model.config)
    own, stored = (
        json.loads(config.to_json_string()),
        base and find_file(full_model_location(base), "config.json"),
    )
    content = storage.read_json(stored) if stored else _with_older_rope_keys(own)
    if ("text_config" in content) != ("text_config" in own) and config.model_type != content["model_type"]:
        content = own  # The language model of a multimodal one.
    content["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    content = {key: value for key, value in content.items() if not _LOADING_OPTIONS.fullmatch(key)}
    text, text_config = content.get("text_config") or content, config.get_text_config()
    text |= {key: size for key, size in vars(text_config).items() if key.startswith("vocab_size")}
    for part in filter(None, (content, *(content.get(key) for key in config.sub_configs))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part or part is content})
    if not tied and getattr(config, "tie_word_embeddings", False):  # Other loaders would drop the head.
        content["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if is_reward_model(config):
        content.pop("num_labels", None)
        content |= {"id2label": config.id2label, "label2id": config.label2id}
    write_json(folder / "config.json", content)


def write_stop_tokens(model: Any, base: str | None, tokenizer: StoredTokenizer | None, folder: Path) -> None:
    """Writes generation_config.json. Call it after `write_config`."""
    if is_reward_model(model.config):
        (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        # transformers scores the last token that is not the pad id, and would skip a final stop token.
        if tokenizer and model.config.get_text_config().pad_token_id in tokenizer.stop_ids:
            content = json.loads((folder / "config.json").read_bytes())
            content["pad_token_id"] = (content.get("text_config") or content)["pad_token_id"] = None
            write_json(folder / "config.json", content)
        return
    settings = _loadable(_sampling_settings(base) if base else model.generation_config.to_diff_dict())
    if tokenizer and (tokenizer.chat or tokenizer.end_id not in stop_ids(model, ())):
        settings["eos_token_id"] = list(stop_ids(model, tokenizer.stop_ids))
        settings.pop("_from_model_config", None)  # Or loading would take the config's id instead.
    write_json(folder / GENERATION_CONFIG, settings)


def write_tokenizer(tokenizer: StoredTokenizer, tokens_folder: str, base: str | None, folder: Path) -> None:
    """Writes the run's tokenizer over the base's files, keeping those that the run has not changed."""
    require_intact(tokenizer, tokens_folder)
    uri = storage.join(tokens_folder, tokenizer.folder)
    names = {name for name in storage.list_names(uri) if _matches(name, ("[!.]*.*",))} - {storage.MANIFEST}
    stored = {name: storage.read_bytes(storage.join(uri, name)) for name in names}
    original = _stored_tokenizer_files(base, tokenizer.trust_remote_code) if base else {}
    template = tokenizer.chat.template if tokenizer.chat else stored.get(TEMPLATE_FILE, b"").decode()
    if any(original.get(name) != stored[name] for name in names - {_TOKENIZER_CONFIG, TEMPLATE_FILE}):
        _remove(folder, _TOKENIZER + _TEMPLATES)
    for name in names - {TEMPLATE_FILE} - {file.name for file in folder.iterdir()}:
        (folder / name).write_bytes(stored[name])
    settings = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    before, after = json.loads(original.get(_TOKENIZER_CONFIG, "{}")), json.loads(stored[_TOKENIZER_CONFIG])
    changed = {key: value for key, value in after.items() if value != before.get(key)}
    if settings | changed != settings:
        write_json(folder / _TOKENIZER_CONFIG, settings | changed)
    if template and template.encode() != original.get(TEMPLATE_FILE):
        _replace_template(template, folder)
    elif template and not settings.get("chat_template"):  # With this file, transformers would ignore those.
        (folder / TEMPLATE_FILE).write_bytes(template.encode())


def _sampling_settings(base: str) -> dict[str, Any]:
    """The base's generation settings. Older folders keep them in config.json."""
    if settings := generation_settings(base):
        return settings
    config = storage.read_json(str(find_file(full_model_location(base), "config.json")))
    known = (config.get("text_config") or {}) | config
    public = (key for key in GenerationConfig().to_dict() if not key.startswith("_"))
    return {key: known[key] for key in public if known.get(key) is not None}


def _loadable(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings for which transformers would refuse to load the model."""
    kept: dict[str, Any] = {}
    for key in [*settings, *settings]:  # One may be valid only with a later one.
        with suppress(ValueError, TypeError):
            GenerationConfig(**kept | {key: settings[key]})
            kept[key] = settings[key]
    return kept


def _replace_template(template: str, folder: Path) -> None:
    """Writes the chat template to every place where some loader looks for it."""
    _remove(folder, _TEMPLATES)
    shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
    (folder / TEMPLATE_FILE).write_bytes(template.encode())
    for path in filter(Path.exists, (folder / name for name in _MAY_HOLD_TEMPLATE)):
        if "chat_template" in (content := json.loads(path.read_bytes())):
            write_json(path, content | {"chat_template": template})


def _stored_tokenizer_files(base: str, trust_remote_code: bool) -> dict[str, bytes]:
    """The base's tokenizer files as a run would store them. Empty if it has no tokenizer."""
    with tempfile.TemporaryDirectory(prefix="rayapp-") as scratch, suppress(UserError):
        folder = Path(scratch, store_pretrained(base, trust_remote_code, scratch).folder)
        return {file.name: file.read_bytes() for file in folder.glob("*.*")}
    return {}


def _with_older_rope_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Adds the RoPE keys of transformers 4, which would otherwise use the default base and no scaling."""
    rope = dict(content.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return content
    scaling = {"rope_scaling": dict(rope)} if rope.get("rope_type", "default") != "default" else {}
    return content | {"rope_theta": rope["rope_theta"]} | scaling


def _list_files(location: str) -> dict[str, str]:
    """Maps the name of each file to copy to its path or URI."""
    if is_hub_name(location):
        return _download(location)
    storage.local_copy(location, weights=False)  # Verifies their checksums.
    templates = storage.file_sizes(storage.join(location, _NAMED_TEMPLATES))
    names = *storage.file_sizes(location), *(f"{_NAMED_TEMPLATES}/{name}" for name in templates)
    return {name: storage.join(location, name) for name in filter(_is_copied, names)}


def _download(repository: str) -> dict[str, str]:
    import huggingface_hub as hub

    try:
        names = filter(_is_copied, hub.list_repo_files(repository))
        return {name: hub.hf_hub_download(repository, name) for name in names}
    except Exception as error:  # Offline, the cache has at least what loading the model has brought.
        if not (known := find_file(repository, "config.json") or find_file(repository, ADAPTER_CONFIG)):
            raise cannot_load(repository, error) from None
        return _list_files(str(Path(known).parent))


def _is_copied(name: str) -> bool:
    in_place = "/" not in name.removeprefix(f"{_NAMED_TEMPLATES}/")
    return in_place and _matches(name, _COPIED) and not _matches(name, _NOT_COPIED)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for file in {file for pattern in patterns for file in folder.glob(pattern)}:
        file.unlink()

"""The files of a model in a folder, a store or the hub, as local paths."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import cached_file

from rayapp import storage
from rayapp.data.tokenizer import explain_load_failure, load_pretrained
from rayapp.errors import UserError
from rayapp.models.access import INDEX, WEIGHTS, require_weights

# By name, since users keep scores and data in a model's folder too.
_COMPANIONS = (
    *("config.json", "*_config.json", "tokenizer*.json", "tekken.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "emoji.json"),
    *("*.model", "*.spm", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("*.py", "LICEN[SC]E*", "Licen[sc]e*", "licen[sc]e*", "NOTICE*", "Notice*"),
)


def weight_files(location: str) -> list[Path]:
    require_weights(location)
    folder = storage.local_copy(location)
    try:
        if whole := cached_file(folder, WEIGHTS, _raise_exceptions_for_missing_entries=False):
            return [Path(whole)]
        names = set(json.loads(Path(cached_file(folder, INDEX)).read_bytes())["weight_map"].values())
        return [Path(cached_file(folder, Path(name).name)) for name in sorted(names)]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load the model {location}: {explain_load_failure(error)}") from None


def copy_companions(location: str, trust_remote_code: bool, target: Path) -> None:
    """The config, the tokenizer, any code and the licence."""
    folder = storage.local_copy(location, weights=False)
    if not Path(folder).is_dir():  # Loading them brings them from the hub.
        load_pretrained(folder, trust_remote_code)
        with suppress(OSError):
            GenerationConfig.from_pretrained(folder)
    source = Path(cached_file(folder, "config.json")).parent
    for file in filter(Path.is_file, {file for pattern in _COMPANIONS for file in source.glob(pattern)}):
        (copy := target / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def copy_model(location: str, trust_remote_code: bool, target: Path) -> None:
    """With its card, if it has one."""
    copy_companions(location, trust_remote_code, target)
    files = weight_files(location)
    beside = [files[0].with_name(name) for name in ["README.md"] + [INDEX] * (files[0].name != WEIGHTS)]
    for file in [*files, *filter(Path.is_file, beside)]:
        shutil.copyfile(file, target / file.name)

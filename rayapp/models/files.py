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

_COMPANIONS = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")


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
    for file in Path(cached_file(folder, "config.json")).parent.iterdir():
        wanted = file.suffix in _COMPANIONS or file.name.upper().startswith(("LICENSE", "NOTICE"))
        if wanted and file.is_file() and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)


def copy_model(location: str, trust_remote_code: bool, target: Path) -> None:
    """With its card, if it has one."""
    copy_companions(location, trust_remote_code, target)
    files = weight_files(location)
    beside = [files[0].with_name(name) for name in ["README.md"] + [INDEX] * (files[0].name != WEIGHTS)]
    for file in [*files, *filter(Path.is_file, beside)]:
        shutil.copyfile(file, target / file.name)

"""Loading a stored model. Every weight comes from its files, or that is an error."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationConfig, PreTrainedModel

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, base_of
from rayapp.data.tokenize.tokenizer import explain_load_failure
from rayapp.errors import Damaged, UserError
from rayapp.models.access import adapter_shapes, stored_headers
from rayapp.models.build import all_blocks, model_class
from rayapp.models.config import from_pretrained, is_quantized, is_reward_model
from rayapp.models.files import generation_settings, stored_types
from rayapp.models.kernels import hub_kernels_allowed
from rayapp.models.sharded_loading import converting_before_sharding, excuse_empty_shards, skip_initializing
from rayapp.models.stored_names import missing_message, require_floats, shape_message, unused_message
from rayapp.models.transplanting import grow_vocabulary, resize_vocabulary
from rayapp.recipe import Model

Note = Callable[[str], None]
TakeBlock = Callable[[torch.nn.Module], None]


def on_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def load_pretrained(
    name: str,
    trust_remote_code: bool,
    take_block: TakeBlock = lambda block: None,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    prepare: Callable[[Any], None] | None = None,
    tensors: dict[str, Any] | None = None,
    new_head: bool = False,
    note: Note = on_stderr,
    complete: bool = True,
) -> Any:
    """From safetensors only: the older .bin files are pickles. An adapter is merged into its base.

    `prepare` gets the model before it has weights, and `tensors` stand in for its files. A reward model's head may be missing if it is to be
    a `new_head`, and anything may if it need not be `complete`.
    """
    config = config or from_pretrained(Model(pretrained=name, trust_remote_code=trust_remote_code))
    base = base_of(name)
    if base is None:
        model, missing, unused = _read(name, trust_remote_code, take_block, config, dtype, prepare, tensors)
        _account_for(name, model, missing if complete else set(), unused, new_head, note)
        return model
    if is_quantized(config):
        raise UserError(f"The adapter {name} cannot be merged into {base}, which is quantized.")
    from rayapp.models.adapters import merge_adapter

    if base == name:
        note(
            f"Warning: {name} holds a model and an adapter, which is applied. If it is merged already, remove {ADAPTER_CONFIG}."
        )
    own = copy.deepcopy(config)
    brings_head = any(key.endswith(".score.weight") for key in adapter_shapes(name))
    with _without_adapter(base) if base == name else nullcontext(base) as plain:
        stored = from_pretrained(Model(pretrained=plain, trust_remote_code=trust_remote_code))
        own.get_text_config().vocab_size = stored.get_text_config().vocab_size
        model = load_pretrained(
            plain, trust_remote_code, config=own, dtype=dtype, new_head=new_head or brings_head, note=note
        )
    if (size := config.get_text_config().vocab_size) < own.get_text_config().vocab_size:
        resize_vocabulary(model, size)
    grow_vocabulary(model, size)
    model = merge_adapter(model, name)
    if model.can_generate():
        model.generation_config = special_ids(name, config)
    return model


def stored_weights(
    name: str, trust_remote_code: bool, config: Any, new_head: bool
) -> dict[str, torch.Tensor]:
    """Each in the type of its file, from which it is then mapped without taking memory."""

    def keep_types(model: Any) -> None:
        types = stored_types(model, name)
        for key, weight in model.named_parameters():
            weight.data = weight.data.to(types.get(key, weight.dtype))

    return load_pretrained(
        name, trust_remote_code, config=config, prepare=keep_types, new_head=new_head, note=lambda _: None
    ).state_dict()


def special_ids(location: str, config: Any) -> GenerationConfig:
    """The rest of what a folder stores is not for rayapp's sampling, and transformers refuses some of it."""
    settings = generation_settings(location) or GenerationConfig.from_model_config(config).to_dict()
    return GenerationConfig(**{key: settings.get(key) for key in ("bos_token_id", "eos_token_id")})


def _read(
    name: str,
    trust_remote_code: bool,
    take_block: TakeBlock,
    config: Any,
    dtype: torch.dtype,
    prepare: Callable[[Any], None] | None,
    tensors: dict[str, Any] | None,
) -> tuple[Any, set[str], set[str]]:
    """With the names of the weights that are missing, and of those that are unused."""
    read_weights = PreTrainedModel._load_pretrained_model

    def take_blocks_first(model: Any, _: None, files: list[str], *arguments: Any, **options: Any) -> Any:
        if prepare:
            prepare(model)
        for block in all_blocks(model):
            take_block(block)
        header = stored_headers(files)
        if not (tensors or is_quantized(config)):
            require_floats(model, header)
        with converting_before_sharding(model, header):
            report, offloaded = read_weights(model, tensors, files, *arguments, **options)
        excuse_empty_shards(model, report)
        skip_initializing(model)
        for key in sorted(report.conversion_errors):
            raise ValueError(f"the parts of {key} in its files are incomplete, or do not fit together.")
        return report, offloaded

    # transformers has no hook for sharding a model our way before it reads the weights.
    with (
        patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(take_blocks_first)),
        hub_kernels_allowed(trust_remote_code),
    ):
        try:
            model, report = model_class(config).from_pretrained(
                storage.local_copy(name),
                config=config,
                generation_config=special_ids(name, config),
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # Its own error points to a log that is switched off.
                use_safetensors=True,
                use_kernels=False,
                trust_remote_code=trust_remote_code,
            )
        except Damaged:
            raise
        except Exception as error:
            raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None
    missing = set(report["missing_keys"])
    for key, found, needed in sorted(report["mismatched_keys"]):
        if key != "score.weight":  # A classifier's head is none for a reward.
            raise UserError(shape_message(name, key, found, needed))
        missing.add(key)
    return model, missing, set(report["unexpected_keys"])


def _account_for(
    name: str, model: Any, missing: set[str], unused: set[str], new_head: bool, note: Note
) -> None:
    if new_head and is_reward_model(model.config):
        if "score.weight" in missing:  # It begins with no preference, on every worker.
            torch.nn.init.zeros_(model.score.weight)
        missing = {key for key in missing if key.startswith(f"{model.base_model_prefix}.")}
        unused = {key for key in unused if not key.endswith(("lm_head.weight", "embed_out.weight"))}
    if missing:
        raise UserError(missing_message(name, model, missing, unused))
    if unused:
        note(unused_message(name, model, unused))


@contextmanager
def _without_adapter(location: str) -> Iterator[str]:
    """Of a folder that holds both a model and an adapter."""
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        for file in Path(storage.local_copy(location)).absolute().iterdir():
            if file.name not in (ADAPTER_CONFIG, storage.MANIFEST):
                Path(folder, file.name).symlink_to(file)
        yield folder

"""Loads a stored model, sharded or not. A weight that its files lack is an error."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig, PreTrainedModel

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, base_of
from rayapp.errors import Damaged, UserError
from rayapp.models import key_mapping
from rayapp.models.build import all_blocks, grow_vocabulary, model_class, resize_vocabulary
from rayapp.models.config import from_pretrained, is_quantized, is_reward_model
from rayapp.models.files import generation_settings, stored_types
from rayapp.models.kernels import hub_kernels_allowed
from rayapp.models.metadata import adapter_shapes, cannot_load, stored_headers
from rayapp.models.patching import environment_flag, patched
from rayapp.models.state_dict import is_sharded
from rayapp.recipe import Model

Note = Callable[[str], None]
TakeBlock = Callable[[torch.nn.Module], None]
"""Gets each block as the model is built, so that it can be sharded before the next takes memory."""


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
    strict: bool = True,
) -> Any:
    """Loads safetensors only, since .bin files are pickles. An adapter is merged into its base.

    `prepare` gets the model before its weights are read, and `tensors` replace its files.
    A reward head may be missing if `new_head`, and any weight may be unless `strict`.
    """
    config = config or from_pretrained(Model(pretrained=name, trust_remote_code=trust_remote_code))
    if base_of(name):
        return _load_adapter(name, trust_remote_code, config, dtype, new_head, note)
    read_weights = PreTrainedModel._load_pretrained_model

    def shard_then_read(model: Any, _: None, files: list[str], *arguments: Any, **options: Any) -> Any:
        if prepare:
            prepare(model)
        for block in all_blocks(model):
            take_block(block)
        header = stored_headers(files)
        if not (tensors or is_quantized(config)):
            key_mapping.require_floats(model, header)
        with _convert_before_sharding(model, header):
            report, offloaded = read_weights(model, tensors, files, *arguments, **options)
        _fill_empty_shards(model, report)
        _skip_initialization(model)
        for key in sorted(report.conversion_errors):
            raise ValueError(f"the parts of {key} in its files are incomplete, or do not fit together.")
        return report, offloaded

    # transformers has no hook for sharding a model our way before it reads the weights.
    with (
        patched("transformers.PreTrainedModel._load_pretrained_model", staticmethod(shard_then_read)),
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
            raise cannot_load(name, error) from None
    _check_report(name, model, report, new_head, strict, note)
    return model


def _load_adapter(
    name: str, trust_remote_code: bool, config: Any, dtype: torch.dtype, new_head: bool, note: Note
) -> Any:
    base = str(base_of(name))
    if is_quantized(config):
        raise UserError(f"The adapter {name} cannot be merged into {base}, which is quantized.")
    from rayapp.models.adapters import merge_adapter

    if base == name:
        note(
            f"Warning: {name} holds a model and an adapter, which is applied. If it is merged already, remove {ADAPTER_CONFIG}."
        )
    own = copy.deepcopy(config)
    new_head |= any(key.endswith(".score.weight") for key in adapter_shapes(name))
    with _hide_adapter(base) if base == name else nullcontext(base) as plain:
        stored = from_pretrained(Model(pretrained=plain, trust_remote_code=trust_remote_code))
        own.get_text_config().vocab_size = stored.get_text_config().vocab_size
        model = load_pretrained(
            plain, trust_remote_code, config=own, dtype=dtype, new_head=new_head, note=note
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
    """The state dict with each weight in its stored dtype, so that it is memory-mapped and not copied."""

    def keep_types(model: Any) -> None:
        types = stored_types(model, name)
        for key, weight in model.named_parameters():
            weight.data = weight.data.to(types.get(key, weight.dtype))

    return load_pretrained(
        name, trust_remote_code, config=config, prepare=keep_types, new_head=new_head, note=lambda _: None
    ).state_dict()


def special_ids(location: str, config: Any) -> GenerationConfig:
    """A generation config with only the BOS and EOS ids. transformers refuses some other stored settings."""
    settings = generation_settings(location) or GenerationConfig.from_model_config(config).to_dict()
    return GenerationConfig(**{key: settings.get(key) for key in ("bos_token_id", "eos_token_id")})


def _check_report(name: str, model: Any, report: Any, new_head: bool, strict: bool, note: Note) -> None:
    """Refuses missing and misshapen weights, and warns of unused ones."""
    missing, unused = set(report["missing_keys"]), set(report["unexpected_keys"])
    for key, found, needed in sorted(report["mismatched_keys"]):
        if key != "score.weight":  # A classifier's head with several labels counts as missing.
            raise UserError(key_mapping.shape_message(name, key, found, needed))
        missing.add(key)
    if new_head and is_reward_model(model.config):
        if strict and "score.weight" in missing:  # Zeros prefer nothing, and are equal on every worker.
            torch.nn.init.zeros_(model.score.weight)
        missing = {key for key in missing if key.startswith(f"{model.base_model_prefix}.")}
        unused = {key for key in unused if not key.endswith(("lm_head.weight", "embed_out.weight"))}
    if strict and missing:
        raise UserError(key_mapping.missing_message(name, model, missing, unused))
    if unused:
        note(key_mapping.unused_message(name, model, unused))


@contextmanager
def _hide_adapter(location: str) -> Iterator[str]:
    """Yields a view of a folder that holds both a model and an adapter, without the adapter's config."""
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        for file in Path(storage.local_copy(location)).absolute().iterdir():
            if file.name not in (ADAPTER_CONFIG, storage.MANIFEST):
                Path(folder, file.name).symlink_to(file)
        yield folder


@contextmanager
def _convert_before_sharding(model: Any, keys: Iterable[str]) -> Iterator[None]:
    """transformers would shard a stored tensor first, then split, join or transpose the shard as if whole."""
    sharded = {name: one for name, one in model.named_parameters() if is_sharded(one)}
    places = key_mapping.map_keys(model, keys).values() if sharded else ()
    names = {name for one in places if one.converted and not one.one_expert for name in one.names}
    waiting = {}
    for name in names & sharded.keys():
        owner, _, own_name = name.rpartition(".")
        waiting[model.get_submodule(owner), own_name] = weight = sharded[name]
        whole = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        model.get_submodule(owner).register_parameter(own_name, torch.nn.Parameter(whole))

    def shard(module: Any, name: str, whole: Any) -> Any:
        if (target := waiting.pop((module, name), None)) is None:
            return None
        from torch.distributed.tensor import distribute_tensor

        own = distribute_tensor(whole.data, target.device_mesh, target.placements, src_data_rank=None)
        return _loaded_parameter(own)

    one_at_a_time = environment_flag("HF_DEACTIVATE_ASYNC_LOAD") if waiting else nullcontext()
    with register_module_parameter_registration_hook(shard), one_at_a_time:
        yield


def _fill_empty_shards(model: Any, report: Any) -> None:
    """With more workers than experts, some hold none, which transformers takes for a failure to stack them."""
    for name, weight in list(model.named_parameters()):
        if weight.is_meta and is_sharded(weight) and not weight.to_local().numel():
            owner, _, own_name = name.rpartition(".")
            empty = torch.empty_like(weight, device=weight.device_mesh.device_type)
            model.get_submodule(owner).register_parameter(own_name, _loaded_parameter(empty))
            report.conversion_errors.pop(name, None)
            report.missing_keys.discard(name)


def _skip_initialization(model: Any) -> None:
    """Some architectures initialize even loaded weights, in ways that fail on sharded ones."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        loaded = own and all(is_sharded(weight) and not weight.is_meta for weight in own)
        if loaded and not any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            module._is_hf_initialized = True


def _loaded_parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(tensor)
    weight._is_hf_initialized = True  # type: ignore[attr-defined]
    return weight

"""Loads a model for inference and moves it to its devices. Int8 weights stay int8."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from rayapp import storage
from rayapp.data.adapter_folders import base_of
from rayapp.errors import TooFewGpus
from rayapp.models import build, files, int8, int8_layers
from rayapp.models.config import from_pretrained, is_quantized
from rayapp.models.pretrained import Note, load_pretrained, on_stderr
from rayapp.recipe import Model

# The share of a GPU's memory for weights. The rest is for the KV cache and the activations.
_WEIGHTS_SHARE = 0.8


def load_on_cpu(
    location: str, trust_remote_code: bool, dtype: torch.dtype = torch.float32, note: Note = on_stderr
) -> Any:
    build.silence_transformers()
    config = from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
    prepare, tensors = None, None
    if is_quantized(config) and hasattr(config, int8.FORMAT_KEY) and not base_of(location):
        storage.require_format(getattr(config, int8.FORMAT_KEY), int8.FORMAT, location)
        # If it stayed in the config, transformers would dequantize the weights.
        settings = vars(config).pop("quantization_config")
        tensors = dict(files.read_tensors(files.weight_files(location)))
        prepare = functools.partial(int8_layers.insert_int8_layers, settings=settings, tensors=tensors)
    return load_pretrained(
        location, trust_remote_code, config=config, dtype=dtype, prepare=prepare, tensors=tensors, note=note
    )


def to_devices(model: Any, devices: Sequence[str], memory_limit: float | None) -> Any:
    """Moves the model to its devices. Several GPUs each get some of its layers."""
    if devices[0] == "cpu":
        if model.dtype == torch.float32:
            int8_layers.pack_for_cpu(model)
        return model
    numbers = [torch.device(name).index for name in devices]
    share = _WEIGHTS_SHARE * (memory_limit or 1)
    max_memory = {number: int(share * torch.cuda.mem_get_info(number)[0]) for number in numbers}
    if (needed := -(-model.get_memory_footprint() // min(max_memory.values()))) > len(devices):
        raise TooFewGpus(needed)
    if len(devices) == 1:
        return model.to(devices[0])
    import accelerate

    unsplit = list({type(block).__name__ for block in build.all_blocks(model)})
    balanced = accelerate.utils.get_balanced_memory(model, max_memory, unsplit)
    device_map = accelerate.infer_auto_device_map(model, balanced, unsplit)
    if not set(device_map.values()) <= set(numbers):
        raise TooFewGpus(len(devices) + 1)
    return accelerate.dispatch_model(model, device_map)

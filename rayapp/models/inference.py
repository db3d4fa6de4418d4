"""Loading a model to run it. Int8 weights stay int8."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from rayapp import storage
from rayapp.data.adapter_folders import base_of
from rayapp.errors import TooFewGpus
from rayapp.models import build, files, int8
from rayapp.models.config import from_pretrained, is_quantized
from rayapp.models.int8_experts import with_float_experts
from rayapp.models.pretrained import Note, load_pretrained, on_stderr
from rayapp.recipe import Model

# The rest is for the cache and the activations.
_WEIGHTS_SHARE = 0.8


def load_on_cpu(
    location: str, trust_remote_code: bool, dtype: torch.dtype = torch.float32, note: Note = on_stderr
) -> Any:
    build.silence_transformers()
    config = from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
    prepare, tensors = None, None
    if is_quantized(config) and hasattr(config, int8.FORMAT_KEY) and not base_of(location):
        storage.require_format(getattr(config, int8.FORMAT_KEY), int8.FORMAT, location)
        # Left in the config, it would have transformers turn the weights back into floats.
        prepare = functools.partial(int8.make_room, ignored=vars(config).pop("quantization_config")["ignore"])
        tensors = with_float_experts(
            dict(files.read_tensors(files.weight_files(location))), "llama4" in config.model_type
        )
    return load_pretrained(
        location, trust_remote_code, config=config, dtype=dtype, prepare=prepare, tensors=tensors, note=note
    )


def place(model: Any, devices: Sequence[str], memory_limit: float | None) -> Any:
    """Several GPUs each get some of its layers."""
    if devices[0] == "cpu":
        if model.dtype == torch.float32:
            int8.pack_for_cpu(model)
        return model
    numbers = [torch.device(name).index for name in devices]
    share = _WEIGHTS_SHARE * (memory_limit or 1)
    room = {number: int(share * torch.cuda.mem_get_info(number)[0]) for number in numbers}
    if (needed := -(-model.get_memory_footprint() // min(room.values()))) > len(devices):
        raise TooFewGpus(needed)
    if len(devices) == 1:
        return model.to(devices[0])
    import accelerate

    unsplit = list({type(block).__name__ for block in build.all_blocks(model)})
    shares = accelerate.utils.get_balanced_memory(model, room, unsplit)
    places = accelerate.infer_auto_device_map(model, shares, unsplit)
    if not set(places.values()) <= set(numbers):
        raise TooFewGpus(len(devices) + 1)
    return accelerate.dispatch_model(model, places)

"""Converting a model's files to int8, one tensor at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rayapp.errors import UserError, brief
from rayapp.models import int8
from rayapp.models.access import INDEX, WEIGHTS
from rayapp.models.build import linear_layers
from rayapp.recipe.section import suggestion

FILE_BYTES = 1 << 30
# The routers of experts, and a layer of Mamba whose weight is read without calling it.
_NO_PROJECTIONS = ("gate", "router", "shared_expert_gate", "dt_proj")
# Weights that the model rescales in place.
_RESCALED = {"rwkv": ("attention.output", "feed_forward.value")}


class Sizes(NamedTuple):
    layers: int
    layer_weights: int
    layer_bytes: int
    """As int8, with their scales."""


def layers_to_quantize(outline: Any, skip: Sequence[str]) -> dict[str, torch.nn.Module]:
    """`skip` holds whole parts of names, such as down_proj, mlp or layers.0."""
    linear = {name: one for name, one in outline.named_modules() if isinstance(one, int8.LINEAR)}
    for part in skip:
        if part != "lm_head" and not any(_has(name, [part]) for name in linear):
            known = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"There is no layer {part!r} to skip, only {', '.join(known)}.{suggestion(part, known)}"
            )
    return {
        name: one
        for name, one in linear_layers(outline).items()
        if (type(one) in int8.LINEAR or type(one).__name__ == "FalconLinear")  # Others may do more.
        and not _has(name, [*skip, *_NO_PROJECTIONS, *_RESCALED.get(outline.config.model_type, ())])
    }


def _has(name: str, parts: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


def convert(
    files: Sequence[Path],
    outline: Any,
    layers: dict[str, torch.nn.Module],
    folder: Path,
    advance: Callable[[int], None],
) -> Sizes:
    """Into a folder that has the model's config. `advance` hears how many layers are done."""
    done: set[str] = set()
    stored: list[int] = []

    def converted() -> Iterator[tuple[str, Tensor]]:
        for key, tensor in _tensors(files):
            stored.append(tensor.numel())
            names = (
                f"{prefix}{key.removesuffix('.weight')}" for prefix in ("", f"{outline.base_model_prefix}.")
            )
            if name := next((one for one in names if one in layers), None):
                if tensor.shape != layers[name].weight.shape or not tensor.isfinite().all():
                    raise UserError(
                        f"{key} is damaged: it has the wrong shape, or values that are no numbers."
                    )
                tensor, scale = int8.quantize_weight(tensor, int8.inputs_axis(layers[name]))
                yield f"{key}_scale", scale
                done.add(name)
                advance(len(done))
            yield key, tensor

    _write(converted(), folder)
    if not done:
        raise UserError(f"This {type(outline).__name__} has no linear layer left to quantize.")
    if (missing := layers.keys() - done) and sum(stored) < outline.num_parameters():
        raise UserError(f"This is not a whole {type(outline).__name__}: it lacks {min(missing)}.weight.")
    config = folder / "config.json"
    content = json.loads(config.read_bytes()) | int8.config_entries(outline, done)
    config.write_text(json.dumps(content, indent=2) + "\n")
    shapes: list[Any] = [(layers[name].weight.shape, int8.inputs_axis(layers[name])) for name in done]
    weights = sum(shape.numel() for shape, _ in shapes)
    return Sizes(len(done), weights, weights + 4 * sum(shape[1 - axis] for shape, axis in shapes))


def _tensors(files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.offset_keys())
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {brief(error)}.") from None


def _write(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    held: dict[str, Tensor] = {}
    written: list[list[str]] = []
    total = 0

    def flush() -> None:
        safetensors.torch.save_file(held, folder / str(len(written)), {"format": "pt"})
        written.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and sum(one.nbytes for one in held.values()) + tensor.nbytes > FILE_BYTES:
            flush()
        held[key], total = tensor, total + tensor.nbytes
    flush()
    count = len(written)
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = WEIGHTS if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

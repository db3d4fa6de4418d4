"""Writes a model as one GGUF file, the format of llama.cpp and Ollama."""

import json
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from rayapp.data.adapter_folders import base_of
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.errors import UserError
from rayapp.models.files import stored_types
from rayapp.models.gguf_architecture import (
    ARCHITECTURES,
    USE_CONVERTER,
    add_settings,
    require_supported,
    tensors_of,
)
from rayapp.models.gguf_prompting import add_prompting
from rayapp.models.gguf_vocabulary import add_vocabulary
from rayapp.models.pretrained import Note

_TYPES = {
    "float32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def stored_dtype(model: Any, location: str) -> str:
    """The type of most of its stored tensors. A merged adapter's is float32."""
    types = Counter(() if base_of(location) else stored_types(model, location).values())
    return str(max(types, key=types.__getitem__, default="float32")).removeprefix("torch.")


def write_gguf(
    model: Any,
    folder: Path,
    file: Path,
    *,
    name: str,
    dtype: str,
    chats: bool,
    note: Note,
) -> None:
    """`folder` has the model's tokenizer."""
    require_supported(model.config, name)
    tokenizer = load_pretrained(str(folder), trust_remote_code=False)
    definition = _definition(tokenizer)
    with closing(
        gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]])
    ) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(name)
        writer.add_file_type(_TYPES[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_settings(writer, model, note)
        add_vocabulary(writer, definition, model.config.vocab_size, note)
        add_prompting(writer, model, tokenizer, str(folder), chats, note)
        _write_tensors(writer, model, _TYPES[dtype][0], note)


def _definition(tokenizer: Any) -> dict[str, Any]:
    if not (tokenizer.is_fast and tokenizer.encode("a", add_special_tokens=False)):
        raise UserError(
            f"GGUF holds the tokenizer too, and this model has no tokenizer.json. {USE_CONVERTER}"
        )
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _write_tensors(writer: gguf.GGUFWriter, model: Any, wanted: Type, note: Note) -> None:
    """The header lists every tensor. Their values follow one at a time."""
    types = {}
    for name, tensor in tensors_of(model):
        types[name] = kind = _type_of(name, tensor, wanted)
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, kind)
    if wanted == Type.Q8_0 and (count := Counter(types.values())[Type.F16]):
        note(f"{count:,} matrices are in float16, as their rows make no whole blocks of 32 weights.")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors_of(model):
        if not tensor.isfinite().all():
            raise UserError(f"{name} is damaged: it has values that are no numbers.")
        # Q8_0 holds its scales in float16.
        limit = {Type.F16: 1, Type.Q8_0: 127}.get(types[name], np.inf) * float(np.finfo(np.float16).max)
        if tensor.abs().max() > limit:
            raise UserError(f"{name} has values too large for {types[name].name}. Use --dtype bfloat16.")
        writer.write_tensor_data(gguf.quantize(tensor.contiguous().numpy(), types[name]))


def _type_of(name: str, tensor: Tensor, wanted: Type) -> Type:
    """llama.cpp adds and scales only by float32."""
    if tensor.ndim == 1 or name == "position_embd.weight":
        return Type.F32
    return Type.F16 if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted

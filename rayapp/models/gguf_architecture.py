"""Describes a model as llama.cpp computes it: its architecture, its settings and its tensors."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rayapp.errors import UserError
from rayapp.models.config import context_length, is_quantized, require_language_model
from rayapp.models.pretrained import Note

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
USE_CONVERTER = (
    "Export it without --format, and give that folder to llama.cpp's own converter: "
    "`python convert_hf_to_gguf.py FOLDER`, from https://github.com/ggml-org/llama.cpp."
)
# What llama.cpp takes for granted. A file with another value would compute something else, or not load.
_SILU = {"hidden_act": ("silu", "swish")}
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": _SILU,
    "mistral": _SILU,
    "qwen2": _SILU,
    "qwen3": _SILU | {"attention_bias": (False,)},
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
}


def require_supported(config: Any, name: str) -> None:
    require_language_model(config, name)
    if is_quantized(config):
        raise UserError(f"{name} is quantized. Export its float original, with --dtype q8_0 for 8 bits.")
    own_code = any(key.startswith("AutoModel") for key in getattr(config, "auto_map", None) or ())
    if config.model_type not in ARCHITECTURES or own_code:
        raise UserError(
            f"rayapp writes GGUF for Llama, Mistral, Qwen 2, Qwen 3 and GPT-2, and {name} is a "
            f"{config.model_type}{' with code of its own' * own_code}. {USE_CONVERTER}"
        )
    for key, value in _unsupported_settings(config):
        raise UserError(
            f"llama.cpp cannot run {name} as it is: its {config.model_type} has no {key}={value!r}."
        )


def _unsupported_settings(config: Any) -> Iterator[tuple[str, Any]]:
    allowed, values = dict(_FIXED[config.model_type]), config.to_dict()
    if config.model_type != "gpt2":
        values |= config.rope_parameters | {"head_dim": _head_size(config)}
        is_llama = ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA
        allowed["rope_type"] = ("default", "linear", "yarn", *["llama3"] * is_llama)
        allowed["partial_rotary_factor"] = (1,)
    if config.model_type == "qwen2":
        allowed["head_dim"] = (config.hidden_size / config.num_attention_heads,)
    if values.get("rope_type") == "yarn":
        allowed |= {"beta_fast": (32,), "beta_slow": (1,), "truncate": (True,), "mscale_all_dim": (0,)}
        allowed["attention_factor"] = (0.1 * math.log(_yarn_factor(config)) + 1,)
    yield from ((key, values[key]) for key in allowed if values.get(key) not in (None, *allowed[key]))


def add_settings(writer: gguf.GGUFWriter, model: Any, note: Note) -> None:
    config, context = model.config, context_length(model.config)[1]
    assert context
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_context_length(context)
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    slides = config.model_type == "mistral" or "sliding_attention" in getattr(config, "layer_types", ())
    if slides and (window := config.sliding_window or context) < context:
        note(f"Warning: llama.cpp has no sliding window for this model, so its context is {window:,} tokens.")
        context = window
    writer.add_context_length(context)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(_yarn_factor(config))
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def tensors_of(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor under llama.cpp's name, with a row for each output. A tied head is left out."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        tensor, layer = weight.detach(), key.rpartition(".")[0]
        if isinstance(model.get_submodule(layer), Conv1D):
            tensor = tensor.t()
        if architecture == gguf.MODEL_ARCH.LLAMA and layer.endswith(("q_proj", "k_proj")):
            # transformers rotates the two halves of a head against each other, and this architecture neighbours.
            tensor = tensor.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        assert name, key
        yield name, tensor
    if config.model_type != "gpt2" and config.rope_parameters["rope_type"] == "llama3":
        exponents = torch.arange(0, _head_size(config), 2) / _head_size(config)
        unscaled = config.rope_parameters["rope_theta"] ** -exponents
        yield "rope_freqs.weight", unscaled / model.base_model.rotary_emb.inv_freq


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _yarn_factor(config: Any) -> float:
    rope = config.rope_parameters
    return rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]

"""Tiny random models of current families, each with what sets its published config apart."""

import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

from tests.chats import EOS, make_tokenizer, read_template

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = SMALL_TOWER | {"image_size": 16, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TIED = {"tie_word_embeddings": True}


def rope(kind, theta=1e4, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def stretched(kind, factor, **more):
    return rope(kind, factor=factor, original_max_position_embeddings=int(512 / factor), **more)


class Family(NamedTuple):
    model_type: str
    template: str | None
    """Among the published ones that TRL ships. Otherwise it gets ChatML."""
    eos: str
    text: dict
    wrapper: dict | None = None
    """Of a model with a vision tower."""


END = "<|im_end|>"
FAMILIES = {
    "llama3": Family(
        "llama",
        "llama3_2",
        "<|eot_id|>",
        TIED | stretched("llama3", 32.0, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "llama4": Family(
        "llama4",
        None,
        END,
        {"num_local_experts": 4, "intermediate_size_mlp": 64, "attention_chunk_size": 12, "floor_scale": 8}
        | {"no_rope_layers": [1, 0], "interleave_moe_layer_step": 2},
        {
            "vision_config": TOWER
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
    "mistral3": Family(
        "mistral3",
        "mistral_medium_3_5",
        "</s>",
        {"model_type": "ministral3"} | stretched("yarn", 16.0, llama_4_scaling_beta=0.1),
        {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8}},
    ),
    "mixtral": Family("mixtral", "mistral", "</s>", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2.5": Family(
        "qwen2", "qwen2_5", END, TIED | stretched("yarn", 16.0) | {"max_position_embeddings": 32}
    ),
    "qwen3": Family("qwen3", "qwen3", END, TIED | {"head_dim": 16}),
    "qwen3_moe": Family("qwen3_moe", "qwen3_instruct_2507", END, EXPERTS | {"num_experts": 4}),
    "qwen3.5": Family(
        "qwen3_5",
        "qwen3_5_think",
        END,
        LINEAR_ATTENTION
        | {"head_dim": 32}
        | rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.25),
        {"vision_config": QWEN_TOWER},
    ),
    "qwen2.5_vl": Family(
        "qwen2_5_vl",
        "qwen2_5_vl",
        END,
        rope("default", mrope_section=[2, 1, 1]),
        {"vision_config": QWEN_TOWER | {"fullatt_block_indexes": [0]}},
    ),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe",
        "qwen3_vl",
        END,
        EXPERTS | {"num_experts": 4} | rope("default", mrope_section=[2, 1, 1], mrope_interleaved=True),
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    ),
    "gemma2": Family("gemma2", "gemma", "<eos>", MIXED | {"final_logit_softcapping": 3.0}),
    "gemma3": Family("gemma3", "gemma3", "<eos>", MIXED, {"vision_config": TOWER, "mm_tokens_per_image": 4}),
    "gemma4": Family(
        "gemma4_text",
        "gemma4",
        "<eos>",
        {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "sliding_window": 12}
        | {"num_kv_shared_layers": 2, "global_head_dim": 16, "final_logit_softcapping": 30.0}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 448},
    ),
    "phi3.5": Family(
        "phi3",
        "phi3_5",
        EOS,
        {"original_max_position_embeddings": 32}
        | stretched("longrope", 16.0, short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.5, 3.0, 6.0, 9.0]),
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        "deepseekv3",
        "<｜end▁of▁sentence｜>",
        EXPERTS
        | {
            "num_hidden_layers": 3,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        }
        | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
        | {"v_head_dim": 8, "num_key_value_heads": 4}
        | stretched("yarn", 16.0, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4.5": Family(
        "glm4_moe",
        "glm4moe",
        EOS,
        EXPERTS | {"n_routed_experts": 4, "attention_bias": True, "use_qk_norm": True},
    ),
    "gpt_oss": Family(
        "gpt_oss",
        "gptoss",
        "<|return|>",
        MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2} | stretched("yarn", 32.0, truncate=False),
    ),
    "olmo3": Family("olmo3", "olmo3_instruct", EOS, MIXED),
    "command_r": Family("cohere2", "cohere", "<|END_OF_TURN_TOKEN|>", MIXED | {"logit_scale": 0.25}),
    "lfm2": Family("lfm2", "lfm2", END, {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "nemotron_h": Family(
        "nemotron_h",
        "nemotron_3_nano",
        END,
        EXPERTS
        | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"], "n_routed_experts": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
        | {"moe_shared_expert_intermediate_size": 16, "use_mamba_kernels": False},
    ),
    "mamba2": Family(
        "mamba2",
        None,
        END,
        {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    ),
}
_MARKERS = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<｜[^｜]+｜>|</?s>|<sop>|<(?:start|end)_of_turn>|\[/?(?:INST|SYSTEM_PROMPT|gMASK)\]"
)


def template_of(family):
    if not family.template:
        return read_template("chatml")
    package = Path(importlib.util.find_spec("trl").origin).parent  # Importing it takes long.
    return (package / "chat_templates" / f"{family.template}.jinja").read_text("utf-8")


def class_of(name):
    import transformers

    return (
        transformers.AutoModelForImageTextToText
        if FAMILIES[name].wrapper
        else transformers.AutoModelForCausalLM
    )


def make_family(folder, name, dtype="bfloat16"):
    """As published: in bfloat16, with a padded vocabulary, sampling settings, and a processor if it has a tower."""
    import torch
    from transformers import AutoConfig

    family, folder = FAMILIES[name], Path(folder)
    template = template_of(family)
    special = sorted({family.eos, "<bos>", *_MARKERS.findall(template)} - {EOS})
    tokenizer = make_tokenizer(folder, template, special, family.eos)
    tokenizer.bos_token = "<bos>"
    tokenizer.save_pretrained(folder)
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    text = SHAPE | ids | {"vocab_size": 448} | family.text
    settings = {"text_config": text, **family.wrapper} if family.wrapper else text
    torch.manual_seed(0)
    model = class_of(name).from_config(AutoConfig.for_model(family.model_type, **settings))
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    model.save_pretrained(folder)
    sampling = {"eos_token_id": tokenizer.eos_token_id, "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    if family.wrapper:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return str(folder)

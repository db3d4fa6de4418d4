"""The vision and audio towers of a multimodal model, and their projectors. Text never reaches them."""

from typing import Any

import torch

_TOWER_CONFIGS = ("vision_config", "audio_config")


def tower_modules(model: Any) -> set[torch.nn.Module]:
    """The vision and audio towers and their projectors, with all their submodules."""
    config = model.config
    if "text_config" not in config.sub_configs:
        own = [getattr(config, key) for key in _TOWER_CONFIGS if key in config.sub_configs]
        towers = (
            one for one in model.modules() if any(vars(one).get("config") is part for part in own if part)
        )
        return {module for tower in towers for module in tower.modules()}
    parts = model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None)
    language = {module for part in parts if part is not None for module in part.modules()}
    return {module for module in model.modules() if language.isdisjoint(module.modules())}


def freeze_towers(model: Any) -> None:
    shared = set(model.get_input_embeddings().parameters())
    for module in tower_modules(model):
        for weight in set(module.parameters(recurse=False)) - shared:
            weight.requires_grad_(False)

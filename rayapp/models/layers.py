"""Settings that may differ from layer to layer. Needs neither torch nor transformers."""

from typing import Any


def layer_configs(config: Any) -> list[Any]:
    """One, unless the layers differ, as Gemma 4's do. The whole config then refuses to give those keys."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text]

"""An architecture at other widths, with its proportions kept."""

import math
import re
from typing import Any

from rayapp.errors import UserError
from rayapp.models.config import config_of
from rayapp.recipe import Model

_FEED_FORWARD = re.compile(r"\w*intermediate_size\w*|n_inner|ffn_dim|ffn_hidden_size|d_ff")
_MULTIPLE = 8


class Resizer:
    def __init__(self, model: Model, scale_depth: bool) -> None:
        self._config, self._given = config_of(model), model.architecture or {}
        self._scale_depth = scale_depth
        sizes = "hidden_size", "num_hidden_layers", "num_attention_heads"
        for name in sizes:
            if not isinstance(getattr(self._config, name, None), int):
                raise UserError(f"A {self._config.model_type} model cannot be resized: it has no {name}.")
        self.width, self._layers, self._heads = (getattr(self._config, name) for name in sizes)
        self.width_key = self._key("hidden_size")
        for key, value in self._given.items() if scale_depth else ():
            if isinstance(value, list) and len(value) == self._layers:
                raise UserError(
                    f"model.architecture.{key} has a value for each layer. Remove it, or set scaling.scale_depth=false."
                )

    def nearest_width(self, width: float) -> int:
        """A whole number of the recipe's heads, unless that is too coarse."""
        head = math.lcm(self.width // self._heads, _MULTIPLE)
        unit = head if width >= 4 * head else _MULTIPLE
        return unit * max(1, round(width / unit))

    def resized(self, width: int) -> dict[str, Any]:
        """The keys of the architecture that follow the width."""
        if width == self.width:
            return {self.width_key: width}
        ratio, stated = width / self.width, self._config.to_dict()
        # Rotary embeddings need heads of an even size.
        heads = _nearest_divisor(width // 2, self._heads * ratio)
        keys = {"hidden_size": width, "num_attention_heads": heads}
        if self._scale_depth:
            keys["num_hidden_layers"] = max(1, round(self._layers * ratio))
        if groups := stated.get("num_key_value_heads"):
            keys["num_key_value_heads"] = _nearest_divisor(heads, groups * heads / self._heads)
        for key, size in stated.items():
            if _FEED_FORWARD.fullmatch(key) and isinstance(size, int) and size > 0:
                keys[key] = _MULTIPLE * max(1, round(size * ratio / _MULTIPLE))
        return {self._key(name): value for name, value in keys.items()}

    def _key(self, name: str) -> str:
        """Families have names of their own, such as GPT-2's n_embd, and a recipe may use either."""
        return name if name in self._given else self._config.attribute_map.get(name, name)


def _nearest_divisor(number: int, wanted: float) -> int:
    divisors = (one for one in range(1, number + 1) if number % one == 0)
    return min(divisors, key=lambda one: abs(math.log(one / wanted)))

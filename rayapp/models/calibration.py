"""Measures the inputs of a model's linear layers on a calibration text, for GPTQ."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.models.build import require_embedded
from rayapp.models.int8 import weight_shape

HESSIAN_BYTES = 4 << 30


class Calibration:
    """The Hessians of a large model outweigh it, so each pass over the text measures as many as fit."""

    def __init__(self, model: Any, rows: Sequence[np.ndarray], layers: Sequence[str]) -> None:
        """`layers` are in the order in which they will be asked for."""
        require_embedded(model, max(int(row.max()) for row in rows), str)
        self._model, self._rows, self._waiting = model.eval(), rows, list(layers)
        self._measured: dict[str, Tensor] = {}

    def hessian(self, layer: str) -> Tensor | None:
        """The sum of the outer products of the layer's inputs. None if the text never reaches it."""
        if layer in self._waiting:
            self._measure(self._take_through(layer))
        hessian = self._measured.pop(layer, None)
        if hessian is not None and not hessian.isfinite().all():
            raise UserError(f"On the calibration text, {layer} gets inputs that are no numbers.")
        return hessian

    def _take_through(self, layer: str) -> list[str]:
        """That layer, and as many of the next as fit."""
        others = [name for name in self._waiting if name != layer]
        sizes = [4 * weight_shape(self._model.get_submodule(name))[1] ** 2 for name in (layer, *others)]
        count = int((np.cumsum(sizes)[1:] <= HESSIAN_BYTES).sum())
        self._waiting = others[count:]
        return [layer, *others[:count]]

    @torch.no_grad()
    def _measure(self, layers: list[str]) -> None:
        def add(name: str, _: Any, arguments: tuple[Tensor, ...]) -> None:
            inputs = arguments[0].reshape(-1, arguments[0].shape[-1]).float()
            if name not in self._measured:
                self._measured[name] = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
            self._measured[name].addmm_(inputs.T, inputs)

        hooks = [
            self._model.get_submodule(name).register_forward_pre_hook(functools.partial(add, name))
            for name in layers
        ]
        for row in self._rows:
            self._model.base_model(input_ids=torch.tensor(row, dtype=torch.long)[None], use_cache=False)
        for hook in hooks:
            hook.remove()

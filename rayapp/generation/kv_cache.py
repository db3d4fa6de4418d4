"""A KV cache that rows join and leave, and that a step writes in place.

R: rows, H: heads, T: columns, D: a head's width.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

from rayapp.models.autocast import in_compute_type

# The buffers are copied once in so many steps.
_SPARE_COLUMNS = 32


class SlotLayer(DynamicLayer):
    """One layer's keys and values, as views of larger buffers. All rows end at the same column.

    To the model it is a left-padded batch, so the model's own masks, windows and kernels apply.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, like: Any, slots: int) -> None:
        """`slots` is the most rows that it will hold."""
        super().__init__()
        self._buffers = [in_compute_type(one[:0, :, :0]).clone() for one in (like.keys, like.values)]
        self._slots, self._end, self.device, self.is_initialized = slots, 0, like.keys.device, True
        self._show(0, 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        rows, width, new = len(self.keys), self.keys.shape[2], key_states.shape[2]
        if self._end + new > self._buffers[0].shape[2]:
            # The last, long rows must not widen the slots of all that have finished.
            self._reallocate(min(self._slots, 2 * rows), width, new)
        for buffer_RHTD, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer_RHTD[:rows, :, self._end : self._end + new] = states
        self._end += new
        self._show(rows, width + new)
        return self.keys, self.values

    def join(self, other: Any, rows_R: Tensor) -> None:
        """Append these rows of another layer."""
        before, own_width = len(self.keys), other.keys.shape[2]
        after, width = before + len(rows_R), max(self.keys.shape[2], own_width)
        if after > len(self._buffers[0]) or width > self._end:
            self._reallocate(self._slots, width, 0)
        for buffer_RHTD, states in zip(self._buffers, (other.keys, other.values), strict=True):
            shown_RHTD = buffer_RHTD[:after, :, self._end - width : self._end]
            shown_RHTD[before:, :, width - own_width :] = states[rows_R.to(self.device)]
            # The new padding holds what earlier rows left, and a mask does not hide a NaN.
            shown_RHTD[before:, :, : width - own_width].zero_()
            shown_RHTD[:before, :, : width - self.keys.shape[2]].zero_()
        self._show(after, width)

    def shrink(self, moves: list[tuple[int, int]], rows: int, width: int) -> None:
        """Copy each move's first row over its second, and keep the first `rows` and the last `width` columns."""
        for buffer_RHTD in self._buffers:
            shown_RHTD = buffer_RHTD[:, :, self._end - width : self._end]
            for source, target in moves:
                shown_RHTD[target] = shown_RHTD[source]
        self._show(rows, width)

    def _reallocate(self, slots: int, width: int, new: int) -> None:
        for number, old in enumerate((self.keys, self.values)):
            buffer_RHTD = old.new_empty(slots, old.shape[1], width + new + _SPARE_COLUMNS, old.shape[3])
            buffer_RHTD[: len(old), :, width - old.shape[2] : width] = old
            self._buffers[number] = buffer_RHTD
        self._end = width

    def _show(self, rows: int, width: int) -> None:
        self.keys, self.values = (one[:rows, :, self._end - width : self._end] for one in self._buffers)

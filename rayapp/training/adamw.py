"""AdamW, with its moments in float32 or in 8 bits (Dettmers et al., 2022). K: blocks, V: values in a block."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rayapp.models.state_dict import local
from rayapp.recipe import Train
from rayapp.training.optimizer_state import beside, placed_like, zeros_for

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256  # That of bitsandbytes' kernel.
_BLOCKS_AT_ONCE = 1 << 14

State = dict[Tensor, dict[str, Tensor]]


class AdamW:
    def __init__(self, weights: list[Any], train: Train, offload: bool) -> None:
        self._train, self._offload = train, offload
        # Made now, not at the first step, so that a checkpoint can be loaded into it.
        self._state: State = {weight: self._new_state(weight) for weight in weights}

    def state(self, blank: bool = False) -> State:
        return {
            weight: {"step": state["step"]}
            | {key: placed_like(weight, self._moment(state, key, blank)) for key in _MOMENTS}
            for weight, state in self._state.items()
        }

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        reached = [weight for weight in self._state if weight.grad is not None]
        self._update(
            [weight for weight in reached if weight.ndim >= 2], learning_rate, self._train.weight_decay
        )
        self._update([weight for weight in reached if weight.ndim < 2], learning_rate, 0.0)

    def _moment(self, state: dict[str, Tensor], key: str, blank: bool) -> Tensor:
        return state[key]

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {key: zeros_for(weight, self._offload) for key in _MOMENTS}
        return {"step": torch.zeros((), device=weight.device)} | moments

    def _update(self, weights: list[Any], learning_rate: float, weight_decay: float) -> None:
        """Calls the function, since torch's AdamW class imports the compiler, which takes seconds."""
        for some in [[weight] for weight in weights] if self._offload else filter(None, [weights]):
            with beside(
                some[0], *(self._state[weight][key] for weight in some for key in _MOMENTS)
            ) as moments:
                adamw(
                    [local(weight) for weight in some],
                    [local(weight.grad) for weight in some],
                    exp_avgs=moments[0::2],
                    exp_avg_sqs=moments[1::2],
                    max_exp_avg_sqs=[],
                    state_steps=[self._state[weight]["step"] for weight in some],
                    fused=True,
                    amsgrad=False,
                    beta1=self._train.betas[0],
                    beta2=self._train.betas[1],
                    lr=learning_rate,
                    weight_decay=weight_decay,
                    eps=self._train.adam_epsilon,
                    maximize=False,
                )


class AdamW8bit(AdamW):
    """Its blocks are of a worker's own part of a weight. So checkpoints hold float32 moments, which any layout can read."""

    def __init__(self, weights: list[Any], train: Train, offload: bool, device: torch.device) -> None:
        from bitsandbytes.functional import create_dynamic_map

        super().__init__(weights, train, offload)
        self._codes = {key: create_dynamic_map(signed=key == "exp_avg").to(device) for key in _MOMENTS}
        # With both ends in the code, a block's largest value is exact, and loading gives the same bytes again.
        self._codes["exp_avg"][0] = -1

    def loaded(self, moment_of: Callable[[Tensor, str], Tensor]) -> None:
        """Takes the moments that `state` returned, once a checkpoint has filled them."""
        for weight, own in self._state.items():
            for key, code in self._codes.items():
                midpoints = (code[1:] + code[:-1]) / 2
                for values, codes, scales_K in _pieces(local(moment_of(weight, key)), own, key):
                    values_KV = _in_blocks(values.to(code.device))
                    largest_K1 = values_KV.abs().amax(1, keepdim=True)
                    nearest_KV = torch.bucketize((values_KV / largest_K1).nan_to_num_(), midpoints)
                    codes.copy_(nearest_KV.flatten()[: len(codes)])
                    scales_K.copy_(largest_K1[:, 0])

    def _moment(self, state: dict[str, Tensor], key: str, blank: bool) -> Tensor:
        if blank:  # Unlike torch's zeros, NumPy's take no memory until they are written.
            return torch.from_numpy(np.zeros(state[key].shape, np.float32))
        code, whole = self._codes[key], torch.empty(state[key].shape)
        for values, codes, scales_K in _pieces(whole, state, key):
            values_KV = _in_blocks(code[codes.to(code.device).int()]) * scales_K.to(code.device)[:, None]
            values.copy_(values_KV.flatten()[: len(values)])
        return whole

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        blocks = -(-local(weight).numel() // _BLOCK)
        codes = {key: zeros_for(weight, self._offload, dtype=torch.uint8) for key in _MOMENTS}
        scales = {f"{key}_scale": zeros_for(weight, self._offload, [blocks]) for key in _MOMENTS}
        return {"step": torch.zeros(())} | codes | scales

    def _update(self, weights: list[Any], learning_rate: float, weight_decay: float) -> None:
        for weight in weights:
            state = self._state[weight]
            step = int(state["step"].add_(1))
            if not local(weight).numel():
                continue
            kept = (state[f"{key}{part}"] for part in ("", "_scale") for key in _MOMENTS)
            with beside(weight, *kept) as (first, second, first_scales, second_scales):
                torch.ops.bitsandbytes.optimizer_update_8bit_blockwise(
                    "adam",
                    local(weight.grad).contiguous(),
                    local(weight),
                    first,
                    second,
                    *self._train.betas,
                    beta3=0.0,
                    alpha=0.0,
                    eps=self._train.adam_epsilon,
                    step=step,
                    lr=learning_rate,
                    qmap1=self._codes["exp_avg"],
                    qmap2=self._codes["exp_avg_sq"],
                    absmax1=first_scales,
                    absmax2=second_scales,
                    weight_decay=weight_decay,
                    gnorm_scale=1.0,
                )


def _pieces(values: Tensor, state: dict[str, Tensor], key: str) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Views of a moment's values, codes and scales, small enough to convert on a full device."""
    flat = (one.view(-1).split(_BLOCK * _BLOCKS_AT_ONCE) for one in (values, state[key]))
    return list(zip(*flat, state[f"{key}_scale"].split(_BLOCKS_AT_ONCE), strict=True))


def _in_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)

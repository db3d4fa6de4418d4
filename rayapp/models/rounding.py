"""Rounds a weight to integers and scales. O: outputs, I: inputs, G: groups of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

# GPTQ's own settings: the share of the mean diagonal that is added to it, and the columns of a lazy update.
_DAMPING, _BLOCK = 0.01, 128


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None
    """The number of neighbouring inputs that share a scale. None gives each output channel one scale."""

    @property
    def offset(self) -> int:
        """The integers run from -offset to offset - 1."""
        return 1 << (self.bits - 1)


def quantize_weight(
    weight_OI: Tensor, scheme: Scheme, hessian_II: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns int8 integers and their scales. Without a Hessian, no weight moves by over half a scale."""
    weight_OI = weight_OI.float()
    scale_OG = _scales(weight_OI, scheme)
    scale_OI = scale_OG.float().repeat_interleave(scheme.group_size or weight_OI.shape[1], 1)
    if hessian_II is None:
        return _nearest(weight_OI, scale_OI, scheme).to(torch.int8), scale_OG
    return _gptq(weight_OI, scale_OI, scheme, hessian_II).to(torch.int8), scale_OG


def scaled(integers_OI: Tensor, scale_OG: Tensor) -> Tensor:
    """The weight that the integers stand for, in the type of the scales."""
    return (integers_OI.unflatten(1, (scale_OG.shape[1], -1)) * scale_OG[:, :, None]).flatten(1)


def _scales(weight_OI: Tensor, scheme: Scheme) -> Tensor:
    if scheme.group_size:
        low, high = weight_OI.unflatten(1, (-1, scheme.group_size)).aminmax(dim=2)
        # vLLM holds scales in 16 bits. Rounding them first lets the integers make up for that.
        scale_OG = torch.maximum(high / (scheme.offset - 1), low / -scheme.offset).bfloat16()
    else:
        scale_OG = weight_OI.abs().amax(1, keepdim=True) / (scheme.offset - 1)
    return scale_OG.masked_fill_(scale_OG == 0, 1)


def _nearest(weight: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    return (weight / scale).round_().clamp_(-scheme.offset, scheme.offset - 1)


def _gptq(weight_OI: Tensor, scale_OI: Tensor, scheme: Scheme, hessian_II: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): rounds one input's weights at a time, and has the rest make up for the error.

    The largest inputs go first. The scales are fixed beforehand, so that no loader needs to know that order.
    """
    order_I = hessian_II.diagonal().argsort(descending=True, stable=True)
    weight_IO, scale_IO = weight_OI.T[order_I].contiguous(), scale_OI.T[order_I].contiguous()
    damped_II = hessian_II[order_I][:, order_I].double()
    damped_II.diagonal().add_(_DAMPING * damped_II.diagonal().mean() or 1)
    # The upper Cholesky factor of the inverse, from one factorization of the reversed matrix.
    factor_II = torch.linalg.cholesky(damped_II.flip(0, 1)).flip(0, 1)
    identity_II = torch.eye(len(order_I), dtype=torch.float64)
    factor_II = torch.linalg.solve_triangular(factor_II, identity_II, upper=True)
    shares_II = (factor_II / factor_II.diagonal()[:, None]).float()
    integers_IO = torch.empty_like(weight_IO)
    for start in range(0, len(order_I), _BLOCK):
        end = min(start + _BLOCK, len(order_I))
        for row in range(start, end):
            integers_IO[row] = _nearest(weight_IO[row], scale_IO[row], scheme)
            error_O = weight_IO[row].addcmul_(integers_IO[row], scale_IO[row], value=-1)
            weight_IO[row + 1 : end].addr_(shares_II[row, row + 1 : end], error_O, alpha=-1)
        weight_IO[end:].addmm_(shares_II[start:end, end:].T, weight_IO[start:end], alpha=-1)
    return integers_IO[order_I.argsort()].T.contiguous()

"""The output layer fused with its cross-entropy, computed a chunk of positions at a time.

N: trained positions, C: positions in a chunk, H: hidden width, V: vocabulary.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CPU_CHUNK_POSITIONS = 256
_GPU_CHUNK_LOGITS = 1 << 30


def chunk_positions(device_type: str, vocab_size: int) -> int:
    """Small enough for a CPU's caches. On a GPU, large enough that accumulating the gradient is cheap."""
    if device_type == "cpu":
        return _CPU_CHUNK_POSITIONS
    return min(16384, 1 << (_GPU_CHUNK_LOGITS // vocab_size).bit_length() - 1)


@dataclass(frozen=True)
class LogitTransform:
    """cap * tanh(scale * logit / cap), or scale * logit without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return self.cap * torch.tanh(logits * (self.scale / self.cap)) if self.cap else logits * self.scale

    def divided_by(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def chunk_loss(
    logits_CV: Tensor, targets_C: Tensor, transform: LogitTransform, want_gradient: bool
) -> Tensor:
    """Each position's loss. Overwrites the logits, with their gradient if that is wanted."""
    work_CV = logits_CV.float()
    slope: Tensor | float = transform.scale
    if transform.cap:
        work_CV.mul_(transform.scale / transform.cap).tanh_()
        slope = (1 - work_CV.square()) * transform.scale
        work_CV.mul_(transform.cap)
    elif transform.scale != 1:
        work_CV.mul_(transform.scale)
    torch.log_softmax(work_CV, 1, out=work_CV)
    picked_C1 = work_CV.gather(1, targets_C[:, None])
    if want_gradient:
        work_CV.exp_().scatter_(1, targets_C[:, None], picked_C1.expm1())
        if transform.cap or transform.scale != 1:
            work_CV.mul_(slope)
        if logits_CV.dtype != torch.float32:
            logits_CV.copy_(work_CV)
    return -picked_C1[:, 0]


def chunk_loss_to_compile(
    logits_CV: Tensor, targets_C: Tensor, transform: LogitTransform, want_gradient: bool
) -> Tensor:
    """`chunk_loss` without gathers and scatters, so that it becomes one kernel and no float32 copy is made."""
    scores_CV = transform(logits_CV.float())
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == targets_C[:, None]
    picked_C = torch.where(is_target_CV, scores_CV, 0).sum(1)
    largest_C1 = scores_CV.amax(1, keepdim=True)
    normaliser_C1 = (scores_CV - largest_C1).exp().sum(1, keepdim=True).log() + largest_C1
    if want_gradient:
        slope = transform.scale * (1 - (scores_CV / transform.cap).square() if transform.cap else 1)
        logits_CV.copy_(((scores_CV - normaliser_C1).exp() - is_target_CV.float()) * slope)
    return normaliser_C1[:, 0] - picked_C


class FusedHead:
    def __init__(self, layer: torch.nn.Linear, transform: LogitTransform) -> None:
        self.layer, self.transform = layer, transform
        self.chunk_loss: Callable[..., Tensor] = chunk_loss
        self.chunk_positions = chunk_positions(layer.weight.device.type, layer.out_features)

    def loss(self, hidden_NH: Tensor, targets_N: Tensor, dtype: torch.dtype) -> Tensor:
        """The loss summed over positions. Matrix products run in `dtype`, the softmax and sums in float32."""
        chunks = _Chunks(self.chunk_loss, self.chunk_positions, self.transform, dtype, targets_N)
        return _Loss.apply(hidden_NH, self.layer.weight, self.layer.bias, chunks, torch.is_grad_enabled())

    def log_probs(
        self, hidden_NH: Tensor, targets_N: Tensor, dtype: torch.dtype, temperature: float
    ) -> Tensor:
        transform = self.transform.divided_by(temperature)
        chunks = _Chunks(self.chunk_loss, self.chunk_positions, transform, dtype, targets_N)
        return _LogProbs.apply(hidden_NH, self.layer.weight, self.layer.bias, chunks)


@dataclass(frozen=True)
class _Chunks:
    chunk_loss: Callable[..., Tensor]
    size: int
    transform: LogitTransform
    dtype: torch.dtype
    targets_N: Tensor

    def losses(
        self,
        inputs: Sequence[Any],
        gradients: Sequence[Tensor | None] = (None,) * 3,
        weights_N: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Yields each chunk's losses, and adds the gradients of their weighted sum to `gradients`.

        `inputs` and `gradients` each hold the hidden states, the layer's weight and its bias.
        """
        hidden_NH, weight_VH, bias_V = inputs[0].to(self.dtype), inputs[1].to(self.dtype), inputs[2]
        d_hidden_NH, d_weight_VH, d_bias_V = gradients
        wanted = any(one is not None for one in gradients)
        buffer_CV = hidden_NH.new_empty(min(self.size, len(hidden_NH)), len(weight_VH))
        for start in range(0, len(hidden_NH), self.size):
            chunk = slice(start, start + self.size)
            hidden_CH = hidden_NH[chunk]
            logits_CV = torch.mm(hidden_CH, weight_VH.T, out=buffer_CV[: len(hidden_CH)])
            if bias_V is not None:
                logits_CV += bias_V
            yield self.chunk_loss(logits_CV, self.targets_N[chunk], self.transform, wanted)
            d_logits_CV = logits_CV if weights_N is None else logits_CV.mul_(weights_N[chunk, None])
            if d_hidden_NH is not None:
                d_hidden_NH[chunk] = d_logits_CV @ weight_VH
            if d_weight_VH is not None and d_weight_VH.dtype == self.dtype:
                d_weight_VH.addmm_(d_logits_CV.T, hidden_CH)
            elif d_weight_VH is not None:
                d_weight_VH += d_logits_CV.T @ hidden_CH
            if d_bias_V is not None:
                d_bias_V += d_logits_CV.sum(0, dtype=torch.float32)


def _zeros_for(inputs: Sequence[Any], needed: Sequence[bool]) -> list[Tensor | None]:
    """The layer's gradients are sums over chunks, and so float32 even if FSDP has gathered it in bfloat16."""
    dtypes = inputs[0].dtype, torch.float32, torch.float32
    return [
        torch.zeros_like(one, dtype=dtype) if wanted else None
        for one, dtype, wanted in zip(inputs, dtypes, needed, strict=False)
    ]


class _Loss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that none are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden_NH: Tensor, weight_VH: Tensor, bias_V: Any, chunks: _Chunks, training: bool
    ) -> Tensor:
        inputs = hidden_NH, weight_VH, bias_V
        ctx.gradients = _zeros_for(inputs, [training and needed for needed in ctx.needs_input_grad])
        total = hidden_NH.new_zeros((), dtype=torch.float32)
        for losses_C in chunks.losses(inputs, ctx.gradients):
            total += losses_C.sum()
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not kept: autograd then takes the weight's gradient without copying it.
        gradients = ctx.gradients
        del ctx.gradients
        return *(None if one is None else one.mul_(d_total) for one in gradients), None, None


class _LogProbs(torch.autograd.Function):
    """Each position's weight is known only in the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden_NH: Tensor, weight_VH: Tensor, bias_V: Any, chunks: _Chunks) -> Tensor:
        ctx.save_for_backward(hidden_NH, weight_VH, bias_V)
        ctx.chunks = chunks
        none = hidden_NH.new_zeros(0, dtype=torch.float32)
        return -torch.cat([none, *chunks.losses((hidden_NH, weight_VH, bias_V))])

    @staticmethod
    def backward(ctx: Any, d_log_probs_N: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _zeros_for(ctx.saved_tensors, ctx.needs_input_grad)
        deque(ctx.chunks.losses(ctx.saved_tensors, gradients, -d_log_probs_N), maxlen=0)
        return *gradients, None

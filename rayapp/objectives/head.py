"""The output layer fused with its cross-entropy, computed a chunk of positions at a time.

N: trained positions, C: positions in a chunk, H: hidden width, V: vocabulary.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU_CHUNK_POSITIONS = 256
_GPU_CHUNK_LOGITS = 1 << 30

ChunkLoss = Callable[..., tuple[Tensor, Tensor | None]]
ChunkScore = Callable[[Tensor, slice, bool], tuple[Tensor, Tensor | None]]
"""Takes a chunk's logits, its positions, and whether to overwrite the logits with the gradient of their loss.

Returns each position's loss, and optionally a second value for each.
"""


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


class CrossEntropy(NamedTuple):
    total: Tensor
    """Summed over positions. Its gradient includes that of the z-loss, and its value does not."""
    losses_N: Tensor
    """Each position's, without a gradient."""
    z_losses_N: Tensor
    """The weight times each position's squared log-partition (Chowdhery et al., 2022). Empty at a weight of 0."""


def unfused_loss(logits_NV: Tensor, targets_N: Tensor, z_weight: float) -> CrossEntropy:
    """`FusedHead.loss` from whole logits."""
    log_probs_NV = logits_NV.log_softmax(1)
    total = torch.nn.functional.nll_loss(log_probs_NV, targets_N, reduction="sum")
    losses_N = -log_probs_NV.detach().gather(1, targets_N[:, None])[:, 0]
    if not z_weight:
        return CrossEntropy(total, losses_N, losses_N[:0])
    z_losses_N = z_weight * logits_NV.logsumexp(1).square()
    return CrossEntropy(total + (z_losses_N - z_losses_N.detach()).sum(), losses_N, z_losses_N.detach())


def chunk_loss(
    logits_CV: Tensor,
    targets_C: Tensor,
    transform: LogitTransform,
    want_gradient: bool,
    z_weight: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Each position's cross-entropy and any z-loss. Overwrites the logits, with the gradient of both if wanted."""
    work_CV = logits_CV.float()
    slope: Tensor | float = transform.scale
    if transform.cap:
        work_CV.mul_(transform.scale / transform.cap).tanh_()
        slope = (1 - work_CV.square()) * transform.scale
        work_CV.mul_(transform.cap)
    elif transform.scale != 1:
        work_CV.mul_(transform.scale)
    score_C1 = work_CV.gather(1, targets_C[:, None]) if z_weight else None
    torch.log_softmax(work_CV, 1, out=work_CV)
    picked_C1 = work_CV.gather(1, targets_C[:, None])
    normaliser_C1 = None if score_C1 is None else score_C1 - picked_C1
    if want_gradient:
        work_CV.exp_()
        at_target_C1 = picked_C1.expm1()
        if normaliser_C1 is not None:  # The gradient of the log-partition is the softmax.
            factor_C1 = 2 * z_weight * normaliser_C1
            work_CV.mul_(1 + factor_C1)
            at_target_C1 += factor_C1 * picked_C1.exp()
        work_CV.scatter_(1, targets_C[:, None], at_target_C1)
        if transform.cap or transform.scale != 1:
            work_CV.mul_(slope)
        if logits_CV.dtype != torch.float32:
            logits_CV.copy_(work_CV)
    return -picked_C1[:, 0], None if normaliser_C1 is None else z_weight * normaliser_C1[:, 0].square()


def chunk_loss_to_compile(
    logits_CV: Tensor,
    targets_C: Tensor,
    transform: LogitTransform,
    want_gradient: bool,
    z_weight: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_loss` without gathers and scatters, so that it becomes one kernel and no float32 copy is made."""
    scores_CV = transform(logits_CV.float())
    is_target_CV = torch.arange(logits_CV.shape[1], device=logits_CV.device) == targets_C[:, None]
    picked_C = torch.where(is_target_CV, scores_CV, 0).sum(1)
    largest_C1 = scores_CV.amax(1, keepdim=True)
    normaliser_C1 = (scores_CV - largest_C1).exp().sum(1, keepdim=True).log() + largest_C1
    if want_gradient:
        slope = transform.scale * (1 - (scores_CV / transform.cap).square() if transform.cap else 1)
        softmax_CV = (scores_CV - normaliser_C1).exp()
        if z_weight:
            softmax_CV = softmax_CV * (1 + 2 * z_weight * normaliser_C1)
        logits_CV.copy_((softmax_CV - is_target_CV.float()) * slope)
    return normaliser_C1[:, 0] - picked_C, z_weight * normaliser_C1[:, 0].square() if z_weight else None


class FusedHead:
    def __init__(self, layer: torch.nn.Linear, transform: LogitTransform) -> None:
        self.layer, self.transform = layer, transform
        self.chunk_loss: ChunkLoss = chunk_loss
        self.chunk_positions = chunk_positions(layer.weight.device.type, layer.out_features)

    def loss(
        self, hidden_NH: Tensor, targets_N: Tensor, dtype: torch.dtype, z_weight: float = 0.0
    ) -> CrossEntropy:
        """Matrix products run in `dtype`, the softmax and sums in float32."""
        score = self._cross_entropy(targets_N, self.transform, z_weight)
        return CrossEntropy(*self.summed(hidden_NH, score, self.chunk_positions, dtype))

    def summed(
        self, hidden_NH: Tensor, score: ChunkScore, size: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss of chunks of `size` positions, and without a gradient all that `score` returned."""
        inputs = hidden_NH, self.layer.weight, self.layer.bias
        return _Loss.apply(*inputs, _Chunks(score, size, dtype), torch.is_grad_enabled())

    def log_probs(
        self, hidden_NH: Tensor, targets_N: Tensor, dtype: torch.dtype, temperature: float
    ) -> Tensor:
        score = self._cross_entropy(targets_N, self.transform.divided_by(temperature), 0.0)
        chunks = _Chunks(score, self.chunk_positions, dtype)
        return _LogProbs.apply(hidden_NH, self.layer.weight, self.layer.bias, chunks)

    def _cross_entropy(self, targets_N: Tensor, transform: LogitTransform, z_weight: float) -> ChunkScore:
        loss = self.chunk_loss
        return lambda logits_CV, chunk, wanted: loss(logits_CV, targets_N[chunk], transform, wanted, z_weight)


@dataclass(frozen=True)
class _Chunks:
    score: ChunkScore
    size: int
    dtype: torch.dtype

    def losses(
        self,
        inputs: Sequence[Any],
        gradients: Sequence[Tensor | None] = (None,) * 3,
        weights_N: Tensor | None = None,
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yields each chunk's scores, and adds the gradients of the losses' weighted sum to `gradients`.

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
            yield self.score(logits_CV, chunk, wanted)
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
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = hidden_NH, weight_VH, bias_V
        ctx.gradients = _zeros_for(inputs, [training and needed for needed in ctx.needs_input_grad])
        total = hidden_NH.new_zeros((), dtype=torch.float32)
        losses, others = [total.new_zeros(0)], [total.new_zeros(0)]
        for losses_C, others_C in chunks.losses(inputs, ctx.gradients):
            total += losses_C.sum()
            losses.append(losses_C)
            if others_C is not None:
                others.append(others_C)
        losses_N, others_N = torch.cat(losses), torch.cat(others)
        ctx.mark_non_differentiable(losses_N, others_N)
        ctx.set_materialize_grads(False)
        return total, losses_N, others_N

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, *_: None) -> tuple[Tensor | None, ...]:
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
        return -torch.cat(
            [none, *(losses_C for losses_C, _ in chunks.losses((hidden_NH, weight_VH, bias_V)))]
        )

    @staticmethod
    def backward(ctx: Any, d_log_probs_N: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _zeros_for(ctx.saved_tensors, ctx.needs_input_grad)
        deque(ctx.chunks.losses(ctx.saved_tensors, gradients, -d_log_probs_N), maxlen=0)
        return *gradients, None

"""The divergence of a student's predictions from a teacher's, with both output layers run a chunk at a time.

N: trained positions, C: positions in a chunk, H: a model's hidden width, V: vocabulary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rayapp.objectives.head import FusedHead, LogitTransform
from rayapp.recipe.objective_settings import Distill

# A chunk needs several float32 copies of its logits, where the cross-entropy needs none.
_SMALLER_CHUNK, _ENOUGH_POSITIONS = 8, 256


class Predictions(NamedTuple):
    """A teacher's logits, as the factors that they are computed from."""

    hidden_NH: Tensor
    weight_VH: Tensor
    bias_V: Tensor | None
    transform: LogitTransform

    def log_probs(self, chunk: slice, width: int, temperature: float) -> Tensor:
        """Over `width` tokens, since models may pad one vocabulary to different sizes."""
        bias_V = None if self.bias_V is None else self.bias_V[:width]
        logits_CV = torch.nn.functional.linear(self.hidden_NH[chunk], self.weight_VH[:width], bias_V)
        logits_CV = self.transform.divided_by(temperature)(logits_CV.float())
        if missing := width - logits_CV.shape[1]:
            # As unlikely as the least likely token. At a probability of 0 the reverse KL would be infinite.
            logits_CV = torch.cat([logits_CV, logits_CV.amin(1, keepdim=True).expand(-1, missing)], 1)
        return logits_CV.log_softmax(1)


class Distillation(NamedTuple):
    total: Tensor
    """The sum of `losses_N`, with a gradient. The others have none."""
    losses_N: Tensor
    divergences_N: Tensor
    cross_entropies_N: Tensor


def distillation_loss(
    head: FusedHead,
    hidden_NH: Tensor,
    teacher: Predictions,
    targets_N: Tensor,
    weights_N: Tensor,
    settings: Distill,
) -> Distillation:
    """Each position's divergence, plus its weight times its target's cross-entropy."""
    temperature, transform = settings.temperature, head.transform

    def score(logits_CV: Tensor, chunk: slice, want_gradient: bool) -> tuple[Tensor, Tensor]:
        targets_C1, weights_C1 = targets_N[chunk, None], weights_N[chunk, None]
        scores_CV = transform(logits_CV.float())
        student_CV = scores_CV.log_softmax(1)
        picked_C1 = student_CV.gather(1, targets_C1)
        divergences_C, gradient_CV = _divergence(
            student_CV if temperature == 1 else (scores_CV / temperature).log_softmax(1),
            teacher.log_probs(chunk, logits_CV.shape[1], temperature),
            settings.beta,
        )
        if want_gradient:
            gradient_CV /= temperature
            if settings.cross_entropy_weight:
                softmax_CV = student_CV.exp_().scatter_(1, targets_C1, picked_C1.expm1())
                gradient_CV.addcmul_(softmax_CV, weights_C1)
            if transform.cap:
                gradient_CV *= 1 - scores_CV.div_(transform.cap).square_()
            logits_CV.copy_(gradient_CV.mul_(transform.scale))
        return divergences_C - (weights_C1 * picked_C1)[:, 0], -picked_C1[:, 0]

    size = max(head.chunk_positions // _SMALLER_CHUNK, min(head.chunk_positions, _ENOUGH_POSITIONS))
    total, losses_N, cross_entropies_N = head.summed(hidden_NH, score, size, teacher.weight_VH.dtype)
    return Distillation(total, losses_N, losses_N - weights_N * cross_entropies_N, cross_entropies_N)


def _divergence(student_CV: Tensor, teacher_CV: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The generalized Jensen-Shannon divergence (Agarwal et al., 2024), and its gradient by the student's logits.

    It takes log-probabilities, and overwrites the teacher's.
    """
    if beta == 0:
        probs_CV = teacher_CV.exp()
        return teacher_CV.sub_(student_CV).mul_(probs_CV).sum(1), student_CV.exp().sub_(probs_CV)
    if beta == 1:
        other_CV, weight, teachers_part_C = teacher_CV, 1.0, student_CV.new_zeros(())
    else:
        other_CV = torch.logaddexp(student_CV + math.log1p(-beta), teacher_CV + math.log(beta))
        weight, teachers_part_C = 1 - beta, beta * (teacher_CV - other_CV).mul_(teacher_CV.exp_()).sum(1)
    probs_CV = student_CV.exp()
    terms_CV = other_CV.sub_(student_CV).mul_(probs_CV).mul_(-weight)
    students_part_C = terms_CV.sum(1)
    # What passes through the mixture cancels, since each distribution sums to 1.
    return students_part_C + teachers_part_C, terms_CV.addcmul_(probs_CV, students_part_C[:, None], value=-1)

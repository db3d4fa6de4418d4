"""Direct preference optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rayapp.objectives.log_probs import Pairs
from rayapp.recipe.objective_settings import Dpo


def dpo(pairs: Pairs, settings: Dpo) -> tuple[Tensor, Tensor, Tensor]:
    chosen, rejected = pairs.chosen - pairs.reference_chosen, pairs.rejected - pairs.reference_rejected
    chosen_reward, rejected_reward = settings.beta * chosen, settings.beta * rejected
    if settings.loss == "ipo":
        margin = chosen / pairs.chosen_length - rejected / pairs.rejected_length
        loss = (margin - 1 / (2 * settings.beta)).square()
    else:
        margin, flipped = chosen_reward - rejected_reward, settings.label_smoothing
        loss = -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)
    return loss, chosen_reward, rejected_reward

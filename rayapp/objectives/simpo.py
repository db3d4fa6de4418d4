"""Simple preference optimization (Meng et al., 2024): the reward is a reply's mean log-probability."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rayapp.objectives.log_probs import Pairs
from rayapp.recipe.objective_settings import Simpo


def simpo(pairs: Pairs, settings: Simpo) -> tuple[Tensor, Tensor, Tensor]:
    chosen = settings.beta * pairs.chosen / pairs.chosen_length
    rejected = settings.beta * pairs.rejected / pairs.rejected_length
    return -logsigmoid(chosen - rejected - settings.gamma), chosen, rejected

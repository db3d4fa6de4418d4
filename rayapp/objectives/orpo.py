"""Odds-ratio preference optimization (Hong et al., 2024): SFT on the chosen reply, plus a preference term."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rayapp.objectives.log_probs import Pairs
from rayapp.recipe.objective_settings import Orpo


def orpo(pairs: Pairs, settings: Orpo) -> tuple[Tensor, Tensor, Tensor]:
    chosen, rejected = pairs.chosen / pairs.chosen_length, pairs.rejected / pairs.rejected_length
    loss = -chosen - settings.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
    return loss, settings.beta * chosen, settings.beta * rejected


def _log_odds(log_prob: Tensor) -> Tensor:
    # A reply that the model is sure of has a log-probability of exactly 0 in float32.
    return log_prob - (-log_prob.clamp(max=-1e-9).expm1()).log()

"""An objective of your own: SimPO (Meng et al., 2024). From the root of the repository:

rayapp train configs/dpo.yaml train.objective=jobs.my_losses:simpo train.objective_settings.gamma=1
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

import rayapp


class SimpoSettings(rayapp.Settings):
    beta: float = 2.0
    gamma: float = 0.5


@rayapp.objective("pairs", settings=SimpoSettings, learning_rate=1e-6)
def simpo(pairs: rayapp.Pairs, settings: SimpoSettings) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each pair's loss, and the rewards of its two sides for the metrics."""
    chosen = settings.beta * pairs.chosen / pairs.chosen_length
    rejected = settings.beta * pairs.rejected / pairs.rejected_length
    return -logsigmoid(chosen - rejected - settings.gamma), chosen, rejected

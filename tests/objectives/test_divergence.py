"""The chunked divergence, beside autograd through TRL's loss on whole logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rayapp.objectives.divergence import Predictions, distillation_loss
from rayapp.objectives.head import FusedHead, LogitTransform
from rayapp.recipe.objective_settings import Distill

POSITIONS, VOCABULARY, CHUNK = 50, 40, 8
PLAIN = LogitTransform()


def models(own=PLAIN, theirs=PLAIN, teacher_vocabulary=VOCABULARY, spread=2.0):
    torch.manual_seed(0)
    head, layer = FusedHead(torch.nn.Linear(6, VOCABULARY), own), torch.nn.Linear(9, teacher_vocabulary)
    head.chunk_positions = CHUNK
    teacher = Predictions(
        spread * torch.randn(POSITIONS, 9), layer.weight.detach(), layer.bias.detach(), theirs
    )
    hidden = (spread * torch.randn(POSITIONS, 6)).requires_grad_()
    return head, hidden, teacher, torch.randint(VOCABULARY - 8, (POSITIONS,))


def logits_of(teacher):
    return teacher.transform(teacher.hidden_NH @ teacher.weight_VH.T + teacher.bias_V)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("temperature", "weight", "own", "theirs"),
    [
        (1, 0, PLAIN, PLAIN),
        (1, 0.5, LogitTransform(0.5), LogitTransform(1, 2)),
        (2.5, 0.5, LogitTransform(1.5, 3), LogitTransform(2)),
    ],
)
def test_loss_and_gradients_are_those_of_whole_logits(beta, temperature, weight, own, theirs):
    from trl.experimental.gkd import GKDTrainer

    head, hidden, teacher, targets = models(own, theirs)
    weights, inputs = weight * (torch.arange(POSITIONS) % 2), [hidden, *head.layer.parameters()]
    settings = Distill(beta=beta, temperature=temperature, cross_entropy_weight=weight)
    found = distillation_loss(head, hidden, teacher, targets, weights, settings)

    logits = own(head.layer(hidden))
    divergences = GKDTrainer.generalized_jsd_loss(
        logits, logits_of(teacher), None, beta, temperature, "none"
    ).sum(1)
    cross_entropies = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    losses = divergences + weights * cross_entropies
    torch.testing.assert_close(tuple(found), (losses.sum(), losses, divergences, cross_entropies))
    torch.testing.assert_close(*(torch.autograd.grad(one, inputs) for one in (found.total, losses.sum())))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_no_tensor_holds_more_than_a_chunk_of_logits(beta):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            sizes.extend(one.numel() for one in tree_leaves(output) if isinstance(one, torch.Tensor))
            return output

    head, hidden, teacher, targets = models()
    with Sizes():
        settings = Distill(beta=beta, temperature=2, cross_entropy_weight=1)
        distillation_loss(head, hidden, teacher, targets, torch.ones(POSITIONS), settings).total.backward()
    assert CHUNK * VOCABULARY <= max(sizes) <= teacher.hidden_NH.numel() < POSITIONS * VOCABULARY / 4


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("rows", [VOCABULARY - 8, VOCABULARY + 8])
def test_vocabularies_may_be_padded_to_other_sizes(rows, beta):
    head, hidden, teacher, targets = models(teacher_vocabulary=rows)
    found = distillation_loss(head, hidden, teacher, targets, torch.zeros(POSITIONS), Distill(beta=beta))
    found.total.backward()
    assert (found.divergences_N > 0).all() and hidden.grad.isfinite().all()
    if rows < VOCABULARY:  # The student learns not to use its padding.
        assert (head.layer.bias.grad[rows:] > 0).all()
    else:
        cut = teacher._replace(weight_VH=teacher.weight_VH[:VOCABULARY], bias_V=teacher.bias_V[:VOCABULARY])
        alike = distillation_loss(head, hidden, cut, targets, torch.zeros(POSITIONS), Distill(beta=beta))
        assert found.total == alike.total


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_probabilities_that_round_to_zero_leave_the_loss_finite(beta):
    head, hidden, teacher, targets = models(spread=300)
    settings = Distill(beta=beta, temperature=0.01)
    found = distillation_loss(head, hidden, teacher, targets, torch.zeros(POSITIONS), settings)
    found.total.backward()
    assert found.total.isfinite() and hidden.grad.isfinite().all() and (found.divergences_N >= -1e-6).all()

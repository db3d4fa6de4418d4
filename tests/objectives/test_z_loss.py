import pytest
import torch

from rayapp.objectives import head
from tests.objectives.test_next_token import MODELS, batch_of, examined, loss_and_gradients, model_of

WEIGHT = 0.05


def by_autograd(model, batch):
    """The summed cross-entropy, the mean z-loss, and the gradients of the two sums."""
    ids, trained = torch.from_numpy(batch.input_ids_BT), torch.from_numpy(batch.trained_BT)
    logits = model(input_ids=ids).logits[:, :-1][trained[:, 1:]]
    loss = torch.nn.functional.cross_entropy(logits, ids[trained], reduction="sum")
    z_losses = WEIGHT * logits.logsumexp(1).square()
    return loss.detach(), z_losses.mean().item(), loss_and_gradients(model, loss + z_losses.sum())[1]


@pytest.mark.parametrize("way", ["fused", "to compile", "own logits"])
@pytest.mark.parametrize("name", ["llama", "capped", "scaled", "biased"])
def test_the_gradients_include_the_z_loss_and_the_loss_does_not(name, way):
    model, batch = model_of(MODELS[name]), batch_of()
    objective = examined(model)
    objective.head.chunk_positions = 16
    if way == "to compile":
        objective.head.chunk_loss = head.chunk_loss_to_compile
    if way == "own logits":
        objective.head = None
    plain = objective(batch).detach()
    objective.use_z_loss(WEIGHT)
    loss, gradients = loss_and_gradients(model, objective(batch))
    expected_loss, z_loss, expected = by_autograd(model, batch)
    assert loss == plain
    torch.testing.assert_close((loss, gradients), (expected_loss, expected), rtol=1e-4, atol=1e-4)
    assert objective.metrics.means(objective.metrics.drain()) == {"z_loss": pytest.approx(z_loss, rel=1e-5)}


@pytest.mark.parametrize("fused", [True, False])
def test_a_padding_batch_and_validation_have_no_z_loss(fused):
    model = model_of(MODELS["llama"])
    objective = examined(model)
    objective.head = objective.head if fused else None
    objective.use_z_loss(WEIGHT)
    loss, gradients = loss_and_gradients(model, objective(batch_of().part(5, 6)))
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())
    objective.infer(lambda: objective(batch_of()))
    assert objective.metrics.means(objective.metrics.drain()) == {}

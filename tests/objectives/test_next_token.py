import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayapp import UserError
from rayapp.data.order.batches import Batch
from rayapp.objectives import head
from rayapp.objectives.next_token import NextToken
from rayapp.recipe.data import Resets
from tests.helpers import GPT2, LLAMA

SMALL = LLAMA | {"num_key_value_heads": 2, "pad_token_id": None}
MODELS = {
    "llama": LLAMA,
    "gpt2": GPT2 | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "capped": SMALL | {"model_type": "gemma2", "head_dim": 16, "final_logit_softcapping": 1.5},
    "scaled": SMALL | {"model_type": "cohere", "logit_scale": 0.3},
    "divided": SMALL | {"model_type": "granite", "logits_scaling": 7.0},
    "biased": SMALL | {"model_type": "phi"},
    "balanced experts": SMALL
    | {"model_type": "mixtral", "num_local_experts": 3, "output_router_logits": True},
}


def examined(model, dtype=torch.float32, isolate_documents=False):
    objective = NextToken(model, dtype)
    objective.check_model(Resets(isolate_documents, isolate_documents))
    return objective


def model_of(settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **settings, vocab_size=101, initializer_range=0.2, bos_token_id=0, eos_token_id=0
    )
    return AutoModelForCausalLM.from_config(config)


def batch_of(rows=3, length=20):
    rng = np.random.default_rng(0)
    trained = rng.random((rows, length)) < 0.7
    trained[:, 0] = False
    return Batch(0, rng.integers(101, size=(rows, length)), trained, np.full(rows, length))


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: weight.grad.clone() for name, weight in model.named_parameters()}


def stock(model, batch):
    ids = torch.from_numpy(batch.input_ids_BT)
    labels = ids.masked_fill(~torch.from_numpy(batch.trained_BT), -100)
    return loss_and_gradients(model, model(input_ids=ids, labels=labels).loss)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK_POSITIONS", 16)


@pytest.mark.parametrize("name", MODELS)
def test_the_fused_head_gives_the_stock_loss_and_gradients(name):
    model, batch = model_of(MODELS[name]), batch_of()
    objective = examined(model)
    assert objective.head is not None
    fused = loss_and_gradients(model, objective(batch) / batch.loss_terms)
    torch.testing.assert_close(fused, stock(model, batch), rtol=1e-5, atol=2e-6)


def test_logits_never_exist_for_all_positions():
    objective, sizes = examined(model_of(LLAMA)), []
    objective.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel() // 101))
    objective.head.chunk_loss = lambda logits, *rest: (
        sizes.append(len(logits)) or head.chunk_loss(logits, *rest)
    )
    objective(batch_of()).backward()
    assert max(sizes) == 16
    assert sum(sizes) == 1 + batch_of().loss_terms


def test_a_head_that_cannot_be_fused_falls_back_to_the_models_logits():
    model, batch = model_of(LLAMA), batch_of()
    model.register_forward_hook(lambda _, __, output: output.logits.clamp_(max=3) is None or None)
    objective = examined(model)
    assert objective.head is None
    logits = model(input_ids=torch.from_numpy(batch.input_ids_BT)).logits[:, :-1][batch.trained_BT[:, 1:]]
    expected = torch.nn.functional.cross_entropy(
        logits, torch.from_numpy(batch.input_ids_BT[batch.trained_BT])
    )
    torch.testing.assert_close(objective(batch) / batch.loss_terms, expected)


@pytest.mark.parametrize("name", ["llama", "capped"])
def test_bfloat16_stays_close(name):
    model, batch = model_of(MODELS[name]), batch_of()
    loss, gradients = loss_and_gradients(model, examined(model, torch.bfloat16)(batch) / batch.loss_terms)
    exact_loss, exact = stock(model, batch)
    assert 0 < abs(loss - exact_loss) < 0.02
    assert all((gradients[key] - exact[key]).norm() < 0.1 * exact[key].norm() for key in exact)


def test_a_padding_batch_reaches_every_weight_with_zero():
    model = model_of(LLAMA)
    loss, gradients = loss_and_gradients(model, examined(model)(batch_of().part(5, 6)))
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_isolated_documents_score_as_they_would_alone(name):
    objective, ids = examined(model_of(MODELS[name]), isolate_documents=True), batch_of(1).input_ids_BT

    def loss(ids, positions):
        return objective(Batch(0, ids, positions > 0, np.array([ids.size]), positions))

    packed = loss(ids, np.r_[0:8, 0:12][None])
    torch.testing.assert_close(
        packed, loss(ids[:, :8], np.r_[0:8][None]) + loss(ids[:, 8:], np.r_[0:12][None])
    )


def test_a_model_that_leaks_between_documents_is_refused():
    with pytest.raises(UserError, match="cannot be kept apart"):
        examined(
            model_of({"model_type": "bloom", "hidden_size": 32, "n_layer": 2, "n_head": 2}),
            isolate_documents=True,
        )


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(UserError, match="sees later tokens"):
        examined(model_of(LLAMA | {"model_type": "bert"}))


@pytest.mark.parametrize(
    "transform", [head.LogitTransform(), head.LogitTransform(0.5), head.LogitTransform(2.0, 3.0)]
)
def test_the_softmax_that_is_compiled_agrees_with_the_plain_one(transform):
    torch.manual_seed(0)
    logits, targets = 4 * torch.randn(7, 50), torch.randint(50, (7,))
    gradients = logits.clone(), logits.clone()
    functions = head.chunk_loss, head.chunk_loss_to_compile
    losses = [
        function(one, targets, transform, True) for function, one in zip(functions, gradients, strict=True)
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*gradients)

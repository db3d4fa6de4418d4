import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayapp.models.build import hidden_matrices
from rayapp.recipe import Train
from rayapp.training.group import WorkerGroup
from rayapp.training.hardware import compute_dtype
from rayapp.training.muon import Muon, orthogonalise
from rayapp.training.optimizer import Optimizer
from tests.helpers import LLAMA


def test_orthogonalising_keeps_directions_and_evens_out_their_sizes():
    matrices = (
        torch.randn(3, 16, 40, generator=torch.Generator().manual_seed(0))
        * torch.logspace(0, -1, 16)[:, None]
    )
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(matrices) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert sizes.min() > 0.6
    assert sizes.max() < 1.25
    torch.testing.assert_close(inner, torch.diag_embed(sizes), atol=1e-3, rtol=0)


def test_muon_follows_torchs_own_up_to_its_bfloat16():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(16, 40), (40, 16), (16, 16)]]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    muon = Muon(ours, 0.1, torch.float32, WorkerGroup())
    stock = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        muon.step(0.01)
        stock.step()
    for mine, other, before in zip(ours, theirs, start, strict=True):
        assert (mine - other).norm() < 0.04 * (other - before).norm()


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA, vocab_size=50))
    state = Optimizer(
        model, hidden_matrices(model), Train(optimizer="muon"), torch.float32, WorkerGroup()
    ).state()
    assert sum(name.endswith("proj.weight.momentum") for name in state) == 14
    assert sum(name.endswith("momentum") for name in state) == 14
    assert {"lm_head.weight.exp_avg", "model.embed_tokens.weight.exp_avg", "model.norm.weight.exp_avg"} < {
        name.removeprefix("optimizer.") for name in state
    }


@pytest.mark.parametrize(("limit", "expected"), [(1.0, 1.0), (9.0, 2.5), (None, 2.5)])
def test_clipping(limit, expected):
    layer = torch.nn.Linear(1, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    assert (
        Optimizer(layer, [], Train(max_grad_norm=limit), torch.float32, WorkerGroup()).scale_and_clip(0.5)
        == 2.5
    )
    assert torch.hypot(layer.weight.grad, layer.bias.grad).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("features", "dtype"), [({"amx_bf16": True}, torch.bfloat16), ({"avx2": True}, torch.float32)]
)
def test_precision_follows_the_hardware(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert compute_dtype("auto", torch.device("cpu")) == dtype

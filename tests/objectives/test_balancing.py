"""Experts are balanced as their families do it, however a step is divided."""

import statistics

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import rayapp
from rayapp.data.order.batches import Batch
from rayapp.models.config import load_config
from rayapp.models.experts import routers, routing_biases
from rayapp.recipe import load_recipe
from rayapp.training.group import WorkerGroup
from rayapp.training.setup import set_up
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import GLM_MOE, GPT_OSS, LLAMA, MIXTRAL, metrics

ROWS, LENGTH = 4, 12
SMALL = {"vocab_size": 50, "initializer_range": 0.2, "pad_token_id": None}
FOUR = LLAMA | {"num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": MIXTRAL,
    "gpt_oss": GPT_OSS,
    "qwen3_moe": FOUR | {"model_type": "qwen3_moe", "moe_intermediate_size": 16},
    "olmoe": FOUR | {"model_type": "olmoe"},
    "granitemoe": MIXTRAL | {"model_type": "granitemoe"},
}


def trainer_of(architecture, micro_batch_size=ROWS, **train):
    content = {
        "model": {"architecture": architecture | SMALL},
        "data": {"sources": {"none": "none"}, "sequence_length": LENGTH},
        "train": {"batch_size": ROWS, "precision": "float32", "optimizer": "adamw", **train},
    }
    recipe = load_recipe(content)
    return set_up(recipe, load_config(recipe), None, WorkerGroup(), micro_batch_size, None, print).trainer


def batch_of(lengths=(LENGTH,) * ROWS):
    ids, lengths = np.random.default_rng(0).integers(50, size=(ROWS, LENGTH)), np.array(lengths)
    columns = np.arange(LENGTH)
    return Batch(0, ids, (columns > 0) & (columns < lengths[:, None]), lengths)


def second_gradients(trainer, batch):
    """The first step learns the loads, and leaves the weights as they are."""
    trainer.step(1, batch, 0.0, list)
    gradients = {}
    trainer._optimizer.step = lambda _: gradients.update(
        {name: weight.grad.clone() for name, weight in trainer.objective.model.named_parameters()}
    )
    totals = trainer.step(2, batch, 0.0, list)
    trainer.objective.zero_grad()
    return totals, gradients


@pytest.mark.parametrize(
    ("family", "micro_batch_size", "checkpointing"),
    [*((name, ROWS, False) for name in FAMILIES), ("mixtral", 1, True), ("gpt_oss", 3, "selective")],
)
def test_the_gradient_is_that_of_transformers_loss_on_the_whole_batch(
    family, micro_batch_size, checkpointing
):
    architecture, batch = FAMILIES[family] | {"router_aux_loss_coef": 0.5}, batch_of([12, 5, 9, 12])
    trainer = trainer_of(
        architecture, micro_batch_size, activation_checkpointing=checkpointing, max_grad_norm=1e9
    )
    totals, found = second_gradients(trainer, batch)

    model, ids = trainer_of(architecture).objective.model.eval(), torch.from_numpy(batch.input_ids_BT)
    real, logits = torch.arange(LENGTH) < torch.from_numpy(batch.lengths_B)[:, None], []
    for router in routers(model):
        router.module.register_forward_hook(lambda _, __, out, at=router.output: logits.append(out[at]))
    loss = model(input_ids=ids, labels=ids.masked_fill(~real, -100)).loss
    balancing = torch.stack([load_balancing_loss_func((one,), 4, 2, real) for one in logits])
    (loss + 0.5 * balancing.mean()).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)
    assert totals.loss == pytest.approx(loss.item(), abs=1e-5)
    loads = [one[real.flatten()].topk(2).indices.flatten().bincount(minlength=4).double() for one in logits]
    assert totals.metrics["expert_imbalance"] == pytest.approx(max(one.max() / one.mean() for one in loads))


def test_a_routing_bias_moves_once_a_step_against_the_load():
    trainer = trainer_of(GLM_MOE, micro_batch_size=1, expert_bias_rate=0.25, activation_checkpointing=True)
    model, batch, chosen = trainer.objective.model, batch_of(), []
    (router,), (bias,) = routers(model), routing_biases(model)
    with router.module.register_forward_hook(lambda _, __, output: chosen.append(output[2])):
        trainer.evaluate({"text": batch})
    assert not bias.any()
    counts = torch.cat(chosen).flatten().bincount(minlength=4)
    trainer.step(1, batch, 0.0, list)
    assert bias.tolist() == [0.25 * np.sign(2 * ROWS * LENGTH / 4 - count) for count in counts.tolist()]
    assert bias.any()


@pytest.mark.parametrize(
    ("architecture", "setting"),
    [(MIXTRAL, "train.expert_loss_weight=0.1"), (GLM_MOE, "train.expert_bias_rate=0.01")],
    ids=["loss", "bias"],
)
def test_balancing_lowers_the_imbalance(recipe, architecture, setting):
    def imbalance(name, *overrides):
        common = [f"name={name}", f"model.architecture={architecture}", "train.steps=40"]
        run = rayapp.train(recipe, [*common, "train.checkpoint_every=null", *overrides], local=True)
        return statistics.fmean(one for (one,) in metrics(run.folder, "expert_imbalance")[-10:])

    assert imbalance("balanced", setting) - 1 < (imbalance("free", "train.expert_balancing=none") - 1) / 2


@pytest.mark.parametrize(
    ("objective", "architecture", "overrides", "expected"),
    [
        ("sft", GLM_MOE, {}, "balanced by a routing bias"),
        ("sft", GLM_MOE, {"model.lora": True}, "not balanced"),
        ("dpo", MIXTRAL, {}, "not balanced"),
        ("dpo", MIXTRAL, {"train.expert_balancing": "loss"}, "balanced by an auxiliary loss"),
    ],
)
def test_what_post_training_balances(tmp_path, capsys, objective, architecture, overrides, expected):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "model", architecture), pairs(8), objective)
    run = rayapp.train(recipe, overrides, local=True)
    assert f"experts {expected}" in capsys.readouterr().out
    assert all(1 <= one <= 2 for (one,) in metrics(run.folder, "expert_imbalance"))


def test_a_token_counts_for_as_many_experts_as_its_layer_says():
    experts = {"ffn_hidden_size": 32, "hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 3}
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    shape = {"d_model": 32, "n_heads": 2, "n_layers": 1, "ffn_config": experts, "attn_config": attention}
    trainer = trainer_of(shape | {"model_type": "dbrx"})
    trainer.step(1, batch_of(), 0.0, list)
    assert trainer.objective.balancer.load.sum() == pytest.approx(3)


def test_a_bias_that_the_model_lacks_is_refused():
    with refused("routers have no bias"):
        trainer_of(MIXTRAL, expert_balancing="bias")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_experts_multiply_in_the_runs_precision(precision):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "grouped_mm" in func.name():
                seen.update(one.dtype for one in args[:2])
            return func(*args, **kwargs or {})

    trainer, seen = trainer_of(MIXTRAL, precision=precision), set()
    with Products():
        trainer.step(1, batch_of(), 0.0, list)
    assert seen == {getattr(torch, precision)}

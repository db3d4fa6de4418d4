"""QLoRA, moments in 8 bits, and products in float8, on one worker."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayapp
from rayapp.models.quantized_base import dequantized, quantize_layer
from rayapp.recipe import Train
from rayapp.training import float8
from rayapp.training.group import WorkerGroup
from rayapp.training.optimizer import Optimizer
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import GPT2, LLAMA, curve, metrics, python

CPU = torch.device("cpu")
# Its rows are no whole blocks.
ODD = LLAMA | {"hidden_size": 80, "intermediate_size": 96}


def losses(run):
    return [loss for (loss,) in metrics(run.folder, "loss")]


def drop_last_checkpoint(run):
    shutil.rmtree(max(Path(run.folder, "checkpoints").glob("step-*")))
    Path(run.folder, "summary.json").unlink()


@pytest.mark.parametrize(("kind", "error", "share"), [("nf4", 0.11, 9 / 32), ("int8", 0.01, 17 / 32)])
def test_a_quantized_layer_is_small_and_keeps_no_weight_for_its_backward_pass(kind, error, share):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(128, 48), torch.randn(3, 5, 128, requires_grad=True)
    original = layer.weight.detach().clone()
    quantize_layer(layer, kind, CPU, torch.float32)
    rounded = dequantized(layer.weight, kind, 128, torch.float32)
    assert layer.weight.nbytes == share * original.bfloat16().nbytes
    assert 0 < (rounded - original).norm() < error * original.norm()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: kept.append(one.nbytes) or one, lambda one: one
    ):
        found = layer(inputs)
    assert kept == [layer.weight.nbytes]
    expected = torch.nn.functional.linear(inputs, rounded, layer.bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), inputs) for one in (found, expected))
    )


@pytest.mark.parametrize(
    ("model", "kind", "layer"),
    [
        (ODD, "nf4", "model.layers.0.mlp.up_proj"),
        (GPT2 | {"n_positions": 96}, "int8", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_qlora_resumes_and_merges_into_the_original_weights(tmp_path, model, kind, layer, capsys):
    base = make_model(tmp_path / "base", model)
    recipe = chat_recipe(tmp_path, base, pairs(24))
    settings = {"model.lora": {"rank": 2, "alpha": 2}, "train.steps": 4, "train.checkpoint_every": 2}
    plain = rayapp.train(recipe, settings | {"name": "plain"}, local=True)
    run = rayapp.train(recipe, quantized := settings | {"model.quantization": kind}, local=True)
    counts = {
        line.partition(", 1 CPU")[0]
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("Training")
    }
    assert len(counts) == 1
    assert losses(run) == pytest.approx(losses(plain), rel=0.02) and losses(run) != losses(plain)

    original, merged = (load_file(f"{one}/model.safetensors") for one in (base, f"{run.folder}/model"))
    adapter = load_file(f"{run.folder}/adapter/adapter_model.safetensors")
    delta = (
        adapter[f"base_model.model.{layer}.lora_B.weight"]
        @ adapter[f"base_model.model.{layer}.lora_A.weight"]
    )
    assert delta.abs().max() > 1e-5
    change = merged[f"{layer}.weight"] - original[f"{layer}.weight"]
    torch.testing.assert_close(change, delta.T if "c_fc" in layer else delta, atol=1e-7, rtol=0)
    rayapp.export(f"{run.folder}@4", tmp_path / "step")
    torch.testing.assert_close(load_file(tmp_path / "step/model.safetensors"), merged)

    unbroken = curve(run.folder)
    drop_last_checkpoint(run)
    assert curve(rayapp.train(recipe, quantized, local=True).folder) == unbroken
    drop_last_checkpoint(run)
    make_model(tmp_path / "base", model, seed=1)
    with refused("no longer has the weights"):
        rayapp.train(recipe, quantized, local=True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_may_cast_its_activations_to_a_quantized_weights_type(
    tmp_path, chat_model, monkeypatch, precision
):
    """DeepSeek-V3.2's indexer does."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    recipe = chat_recipe(tmp_path, chat_model, pairs(8))
    settings = [
        "model.lora=true",
        "model.quantization=int8",
        "train.steps=1",
        f"train.precision={precision}",
        "export.dtype=float16",
    ]
    expected, forward = losses(rayapp.train(recipe, settings, local=True)), LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x.to(self.up_proj.weight.dtype)))
    assert losses(rayapp.train(recipe, [*settings, "name=casting"], local=True)) == pytest.approx(
        expected, abs=1e-3
    )


def test_moments_in_8_bits_learn_alike_and_resume_exactly(recipe):
    full = rayapp.train(recipe, ["name=full", "train.optimizer=adamw"], local=True)
    run = rayapp.train(recipe, ["train.optimizer=adamw8bit"], local=True)
    assert losses(run) == pytest.approx(losses(full), abs=0.02) and losses(run) != losses(full)
    unbroken = curve(run.folder)
    drop_last_checkpoint(run)
    assert curve(rayapp.train(recipe, ["train.optimizer=adamw8bit"], local=True).folder) == unbroken
    branch = ["name=branch", "train.optimizer=adamw8bit", "train.init_from=full@8"]
    assert losses(rayapp.train(recipe, branch, local=True)) == pytest.approx(losses(full), abs=2e-3)


def test_moments_in_8_bits_take_a_quarter_of_the_memory():
    def held(name):
        optimizer = Optimizer(
            torch.nn.Linear(512, 512), [], Train(optimizer=name), torch.float32, WorkerGroup()
        )
        states = (state for updater in optimizer._updaters for state in updater._state.values())
        return sum(tensor.nbytes for state in states for tensor in state.values())

    assert held("adamw8bit") / held("adamw") == pytest.approx(0.25, abs=0.01)


def test_float8_learns_like_bfloat16_and_rounds_more(recipe, capsys):
    runs = {
        name: losses(
            rayapp.train(
                recipe,
                [f"name={name}", f"train.precision={name}", "train.steps=6", "data.sequence_length=31"],
                local=True,
            )
        )
        for name in ("float32", "bfloat16", "float8")
    }
    gaps = {
        name: max(abs(one - exact) for one, exact in zip(found, runs["float32"], strict=True))
        for name, found in runs.items()
    }
    assert gaps["bfloat16"] < gaps["float8"] < 0.02
    assert "products in float8 (emulated)" in capsys.readouterr().out


def test_in_float8_a_policy_begins_equal_to_its_reference(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(8), "dpo")
    run = rayapp.train(recipe, ["train.precision=float8", "train.steps=1"], local=True)
    assert metrics(run.folder)[0]["margin"] == pytest.approx(0, abs=1e-3)


def test_float8_is_refused_where_it_would_do_nothing(recipe, monkeypatch):
    with refused("multiples of 16, and this model has none"):
        rayapp.train(recipe, ["train.precision=float8", "model.architecture.hidden_size=24"], local=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with refused("A100 has no float8"):
        float8.require_float8(torch.device("cuda"))


def test_a_missing_extra_is_named(recipe, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with refused(r"adamw8bit needs bitsandbytes: install rayapp with its \[bitsandbytes\] extra"):
        rayapp.train(recipe, ["train.optimizer=adamw8bit"], local=True)


def test_torchao_prints_nothing_when_transformers_imports_it():
    done = python("-c", "import rayapp, torchao.quantization, torchao.prototype.mx_formats")
    assert (done.returncode, done.stderr) == (0, "")

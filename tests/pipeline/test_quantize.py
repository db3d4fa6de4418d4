import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from rayapp.models import quantizing
from rayapp.models.inference import load_on_cpu, to_devices
from rayapp.models.int8 import Int8Layer, inputs_axis, quantize_weight
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.families import class_of, make_family
from tests.helpers import GPT2, LLAMA, MIXTRAL, sentences

IDS = torch.arange(5, 25)[None]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
ARCHITECTURES = {
    "llama": (LLAMA, 14),
    "gpt2": (GPT2, 8),
    "qwen2": (LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1, "tie_word_embeddings": True}, 14),
    "gpt_neox": (LLAMA | {"model_type": "gpt_neox"}, 8),
    "falcon": (SMALL | {"model_type": "falcon", "num_attention_heads": 2}, 8),
    "rwkv": (SMALL | {"model_type": "rwkv"}, 10),
    "mamba": (SMALL | {"model_type": "mamba", "state_size": 4}, 6),
}


def test_the_rounding():
    weight = torch.tensor(
        [[0.5, -1.27, 0.004, 0.906], [0.02, -0.011, 0, 0.005], [0] * 4, [127, 0.5, 1.5, -2.5]]
    )
    integers, scales = quantize_weight(weight, inputs_axis=1)
    assert integers.tolist() == [[50, -127, 0, 91], [127, -70, 0, 32], [0] * 4, [127, 0, 2, -2]]
    assert scales[:, 0].tolist() == pytest.approx([0.01, 0.00015748, 1, 1], rel=1e-5)
    assert quantize_weight(weight.T, inputs_axis=0)[0].T.equal(integers)
    half_precision = torch.randn(9, 99, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert quantize_weight(half_precision, 1)[0].equal(quantize_weight(half_precision.float(), 1)[0])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_computes_what_the_rounded_weights_would(tmp_path, name):
    architecture, layers = ARCHITECTURES[name]
    source = make_model(tmp_path / "float", architecture)
    expected = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    for key, bias in expected.named_parameters():
        if key.endswith("bias"):
            bias.normal_(0, 0.1)
    expected.save_pretrained(source)
    made = rayapp.quantize(source, tmp_path / "int8")
    model = load_on_cpu(made.folder, False)
    quantized = {key: one for key, one in model.named_modules() if isinstance(one, Int8Layer)}
    assert made.layers == len(quantized) == layers
    for key, layer in quantized.items():
        original = expected.get_submodule(key)
        assert layer.weight.dtype == torch.int8
        assert (layer.weight.abs().amax(inputs_axis(original)) == 127).all()
        rounded = layer.weight * layer.weight_scale
        assert ((rounded - original.weight).abs() <= layer.weight_scale * 0.5001).all()
        original.weight.copy_(rounded)
    assert made.layers_size == sum(one.weight.nbytes + one.weight_scale.nbytes for one in quantized.values())
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
        before = model.get_memory_footprint()
        to_devices(model, ["cpu"], None)
        for ids in (IDS, IDS[:, :1], IDS[:, :3], IDS.repeat(9, 1)):  # Few rows take another kernel than many.
            torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(one, Int8Layer) for one in model.modules())
    assert model.get_memory_footprint() < before + made.layers_size / 3
    assert rayapp.generate(made.folder, "the", max_new_tokens=8, chat=False)


def test_transformers_loads_a_llama_of_several_files(chat_model, tmp_path, monkeypatch):
    source = make_model(tmp_path / "float")
    Path(source, "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(chat_model).save_pretrained(source, max_shard_size="30KB")
    monkeypatch.setattr(quantizing, "FILE_BYTES", 50_000)
    made = rayapp.quantize(source, tmp_path / "int8", skip=["down_proj", "layers.0.self_attn", "lm_head"])
    assert made.layers == 8 and len(list(Path(made.folder).glob("*.safetensors"))) > 1
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(made.folder)(IDS).logits
        torch.testing.assert_close(theirs, load_on_cpu(made.folder, False)(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "skip, layers",
    [([], 8 + 2 * 4 * 3), (["down_proj"], 8 + 2 * 4 * 2), (["up_proj"], 8 + 2 * 4), (["experts"], 8)],
)
def test_transformers_loads_experts_whether_or_not_they_are_quantized(tmp_path, skip, layers):
    source = make_model(tmp_path / "float", MIXTRAL | {"num_local_experts": 4, "intermediate_size": 36})
    made = rayapp.quantize(source, tmp_path / "int8", skip=skip)
    assert made.layers == layers
    theirs, report = AutoModelForCausalLM.from_pretrained(made.folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(theirs(IDS).logits, load_on_cpu(made.folder, False)(IDS).logits)


def test_transformers_loads_a_llama4_with_some_experts_in_float(tmp_path):
    made = rayapp.quantize(make_family(tmp_path / "float", "llama4"), tmp_path / "int8", skip=["down_proj"])
    theirs = class_of("llama4").from_pretrained(made.folder, dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(theirs(IDS).logits, load_on_cpu(made.folder, False)(IDS).logits)


def test_the_command_reports_sizes_and_perplexity(chat_model, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(sentences(80)))
    flags = [
        "--output",
        str(tmp_path / "int8"),
        "-s",
        str(tmp_path / "a.txt"),
        "--skip=q_proj,k_proj",
        "--local",
    ]
    printed = CliRunner().invoke(app, ["quantize", chat_model, *flags], catch_exceptions=False).stdout
    assert "10 quantized layers" in printed
    _, before, after, *_ = next(
        line for line in printed.splitlines() if line.startswith("perplexity")
    ).split()
    assert before != after and float(after) == pytest.approx(float(before), rel=0.01)


def test_mistakes_leave_everything_as_it_was(chat_model, tmp_path):
    source, output = make_model(tmp_path / "float"), tmp_path / "int8"
    rayapp.quantize(chat_model, output)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.json").write_text("mine")
    tensors = safetensors.torch.load_file(f"{chat_model}/model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, f"{source}/model.safetensors")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for model, target, options, message in (
        (chat_model, output, {}, "exists. Choose another folder, or give --overwrite"),
        (chat_model, tmp_path / "notes", {"overwrite": True}, "is no model's folder"),
        (source, source, {"overwrite": True}, "would replace"),
        (source, output, {"overwrite": True}, "up_proj.weight is damaged"),
        (chat_model, tmp_path / "new", {"skip": ["down_prj"]}, "Did you mean 'down_proj'"),
        (chat_model, tmp_path / "new", {"skip": ["mlp", "self_attn"]}, "no linear layer left"),
        (chat_model, tmp_path / "new", {"text": "none.txt"}, "matches no file"),
        (output, tmp_path / "new", {}, "quantized already"),
    ):
        with refused(message):
            rayapp.quantize(model, target, **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    assert rayapp.quantize(chat_model, output, skip=["mlp"], overwrite=True).layers == 8
    with refused("cannot be trained"):
        rayapp.train(chat_recipe(tmp_path, str(output), pairs(4)), local=True)
    config = json.loads((output / "config.json").read_text())
    (output / "config.json").write_text(json.dumps(config | {"rayapp_int8_format": 3}))
    with refused("Upgrade rayapp"):
        rayapp.generate(output, "a")


def test_a_model_that_lacks_a_weight_is_refused(tmp_path):
    file = Path(make_model(tmp_path / "float"), "model.safetensors")
    tensors = {
        key: one.clone() for key, one in safetensors.torch.load_file(file).items() if "0.mlp.up" not in key
    }
    safetensors.torch.save_file(tensors, file)
    with refused("lacks model.layers.0.mlp.up_proj.weight"):
        rayapp.quantize(file.parent, tmp_path / "int8")
    assert not (tmp_path / "int8").exists()


def test_to_and_from_a_bucket(chat_model, s3):
    made = rayapp.quantize(chat_model, f"{s3.new_bucket()}/int8")
    assert rayapp.generate(made.folder, "the", max_new_tokens=8)
    with refused("exists"):
        rayapp.quantize(chat_model, made.folder)
    assert rayapp.quantize(chat_model, made.folder, skip=["mlp"], overwrite=True).layers == 8

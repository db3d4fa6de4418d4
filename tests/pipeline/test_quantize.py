import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from rayapp.models import calibration, quantizing
from rayapp.models.inference import load_on_cpu, to_devices
from rayapp.models.int8_layers import Int8Layer
from rayapp.models.rounding import Scheme, quantize_weight, scaled
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.families import class_of, make_family
from tests.helpers import GPT2, LLAMA, MIXTRAL, sentences

IDS = torch.arange(5, 25)[None]
CHANNELS = Scheme(8, None)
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
    integers, scales = quantize_weight(weight, CHANNELS)
    assert integers.tolist() == [[50, -127, 0, 91], [127, -70, 0, 32], [0] * 4, [127, 0, 2, -2]]
    assert scales[:, 0].tolist() == pytest.approx([0.01, 0.00015748, 1, 1], rel=1e-5)
    half_precision = torch.randn(9, 99, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert quantize_weight(half_precision, CHANNELS)[0].equal(
        quantize_weight(half_precision.float(), CHANNELS)[0]
    )
    integers, scales = quantize_weight(torch.tensor([[-4.0, 1.2, 0.875, -0.3, 0, 0]]), Scheme(4, 2))
    assert integers.tolist() == [[-8, 2, 7, -2, 0, 0]] and scales.tolist() == [[0.5, 0.125, 1]]


def test_gptq_is_the_papers_column_by_column_update():
    torch.manual_seed(0)
    inputs = torch.randn(400, 160) @ torch.randn(160, 160) * torch.rand(160)
    inputs[:, 7] = 0  # An input that the text never uses leaves the Hessian singular.
    weight, hessian, scheme = torch.randn(6, 160), inputs.T @ inputs, Scheme(4, 32)
    integers, scales = quantize_weight(weight, scheme, hessian)
    left, expected = weight.double(), torch.zeros(6, 160)
    inverse = (hessian.double() + 0.01 * hessian.diag().mean() * torch.eye(160)).inverse()
    for column in hessian.diag().argsort(descending=True):
        scale = scales[:, column // 32].double()
        expected[:, column] = (left[:, column] / scale).round().clamp(-8, 7)
        share = inverse[column] / inverse[column, column]
        left -= (left[:, column] - expected[:, column] * scale).outer(share)
        inverse -= inverse[:, column].outer(share)
    assert integers.equal(expected.to(torch.int8))
    assert quantize_weight(weight, scheme, 0 * hessian)[0].equal(quantize_weight(weight, scheme)[0])


@pytest.mark.parametrize(
    "name, options",
    [(name, {}) for name in ARCHITECTURES]
    + [("gpt2", {"bits": 4}), ("gpt2", {"group_size": 0}), ("odd", {"bits": 4}), ("odd", {})],
    ids=str,
)
def test_it_computes_what_the_rounded_weights_would(tmp_path, name, options):
    architecture, layers = ARCHITECTURES.get(name, (LLAMA | {"intermediate_size": 37}, 14))
    source = make_model(tmp_path / "float", architecture)
    expected = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    for key, bias in expected.named_parameters():
        if key.endswith("bias"):
            bias.normal_(0, 0.1)
    expected.save_pretrained(source)
    made = rayapp.quantize(source, tmp_path / "int8", **options)
    model = load_on_cpu(made.folder, False)
    quantized = {key: one for key, one in model.named_modules() if isinstance(one, Int8Layer)}
    assert made.layers == len(quantized) == layers
    for key, layer in quantized.items():
        original = expected.get_submodule(key)
        weight = original.weight.T if isinstance(original, Conv1D) else original.weight
        integers, bits = layer.integers(), options.get("bits", 8)
        size = layer.inputs if name == "odd" or "group_size" in options else 32
        assert layer.weight.nbytes == len(weight) * -(-layer.inputs * bits // 32) * 4
        assert (integers.float().abs().view(-1, size).amax(1) >= 2 ** (bits - 1) - 1).all()
        rounded = scaled(integers, layer.weight_scale)
        assert ((rounded - weight).abs() <= layer.weight_scale.repeat_interleave(size, 1) * 0.5001).all()
        weight.copy_(rounded)
    stored = safetensors.torch.load_file(f"{made.folder}/model.safetensors")
    assert made.layers_size == sum(
        one.nbytes for key, one in stored.items() if ".weight_" in key or one.dtype == torch.int32
    )
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
        if name == "gpt2":  # It must not go on with random weights.
            with pytest.raises(RuntimeError, match="mismatched"):
                AutoModelForCausalLM.from_pretrained(made.folder)
        else:
            theirs = AutoModelForCausalLM.from_pretrained(made.folder)
            torch.testing.assert_close(theirs(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
        before = model.get_memory_footprint()
        to_devices(model, ["cpu"], None)
        for ids in (IDS, IDS[:, :1], IDS[:, :3], IDS.repeat(9, 1)):  # Few rows take another kernel than many.
            torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(one, Int8Layer) for one in model.modules())
    assert model.get_memory_footprint() < before + made.layers_size / 3
    assert rayapp.generate(made.folder, "the", max_new_tokens=8, chat=False)


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"group_size": 0}], ids=str)
def test_transformers_loads_a_llama_of_several_files(chat_model, tmp_path, monkeypatch, options):
    source = make_model(tmp_path / "float")
    Path(source, "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(chat_model).save_pretrained(source, max_shard_size="30KB")
    monkeypatch.setattr(quantizing, "FILE_BYTES", 50_000)
    made = rayapp.quantize(
        source, tmp_path / "int8", skip=["down_proj", "layers.0.self_attn", "lm_head"], **options
    )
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


@pytest.mark.parametrize("bits", [8, 4])
def test_the_files_hold_what_vllm_asks_for(tmp_path, bits):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization import QuantizationConfig

    source = make_model(tmp_path / "float", MIXTRAL)
    original = safetensors.torch.load_file(f"{source}/model.safetensors")
    # Layers for predicting several tokens, which only other loaders use.
    extra = {"mtp.fc.weight": torch.ones(4, 4), "mtp.mlp.experts.gate_up_proj": torch.ones(2, 4, 4)}
    safetensors.torch.save_file(original | extra, f"{source}/model.safetensors")
    folder = Path(rayapp.quantize(source, tmp_path / "small", bits=bits, skip=["layers.1.self_attn"]).folder)
    config = QuantizationConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])
    (group,), stored = (
        config.config_groups.values(),
        safetensors.torch.load_file(folder / "model.safetensors"),
    )
    assert (config.format, group.format, group.targets) == ("pack-quantized", "pack-quantized", ["Linear"])
    assert (group.weights.num_bits, group.weights.group_size, group.input_activations) == (bits, 32, None)
    # vLLM takes any layer that is not ignored for a packed one. A router of zeros would raise no error.
    routers = {f"model.layers.{number}.block_sparse_moe.gate" for number in (0, 1)}
    skipped = {"model.layers.1.self_attn.q_proj", "mtp.fc", "mtp.mlp.experts.0.up_proj"}
    assert routers | skipped <= set(config.ignore)
    for key, weight in ((key, one) for key, one in original.items() if one.ndim == 2):
        assert (key.removesuffix(".weight") in config.ignore) == (key in stored)
        if key not in stored:
            packed, scale, shape = (stored[f"{key}_{part}"] for part in ("packed", "scale", "shape"))
            assert packed.shape == (len(weight), weight.shape[1] * bits // 32) and shape.dtype == torch.int64
            assert scale.half().float().equal(scale.float()) and scale.bfloat16().float().equal(scale.float())
            steps = weight / scale.float().repeat_interleave(32, 1)
            assert (unpack_from_int32(packed, bits, shape) - steps).abs().max() <= 0.5001
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
        torch.testing.assert_close(theirs, load_on_cpu(str(folder), False)(IDS).logits)


def test_it_warns_of_what_vllm_would_not_load(chat_model, tmp_path, capsys):
    rayapp.quantize(chat_model, tmp_path / "whole", skip=["layers.0", "down_proj"])
    assert "vLLM" not in "".join(capsys.readouterr())
    rayapp.quantize(chat_model, tmp_path / "part", skip=["k_proj"], group_size=16)
    printed = "".join(capsys.readouterr())
    assert "q_proj, k_proj, v_proj only if all or none" in printed and "groups of 32, 64 or 128" in printed


@pytest.mark.parametrize("architecture", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_calibration_brings_other_text_closer_however_many_passes_it_takes(
    tmp_path, monkeypatch, architecture
):
    source, text = make_model(tmp_path / "float", architecture), tmp_path / "a.txt"
    text.write_text("\n".join(sentences(100)))
    plain = rayapp.quantize(source, tmp_path / "plain", bits=4).folder
    options = {"bits": 4, "calibration": text, "calibration_tokens": 1500}
    calibrated = rayapp.quantize(source, tmp_path / "gptq", **options).folder
    ids = AutoTokenizer.from_pretrained(source)(
        " ".join(sentences(30, seed=1)), return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        exact, *found = (
            load_on_cpu(one, False)(ids[:, :256].view(4, 64)).logits for one in (source, plain, calibrated)
        )
    assert (found[1] - exact).square().mean() < 0.8 * (found[0] - exact).square().mean()
    monkeypatch.setattr(calibration, "HESSIAN_BYTES", 20_000)
    flags = ["--bits=4", f"--calibration={text}", "--calibration-tokens=1500", f"--output={tmp_path}/again"]
    assert CliRunner().invoke(app, ["quantize", source, *flags], catch_exceptions=False).exit_code == 0
    assert len({Path(one, "model.safetensors").read_bytes() for one in (calibrated, tmp_path / "again")}) == 1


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
        (chat_model, tmp_path / "new", {"calibration": "none.txt"}, "matches no file"),
        (chat_model, tmp_path / "new", {"bits": 3}, "bits"),
        (chat_model, tmp_path / "new", {"group_size": 48}, "no whole groups of 48"),
        (output, tmp_path / "new", {}, "quantized already"),
    ):
        with refused(message):
            rayapp.quantize(model, target, **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    assert rayapp.quantize(chat_model, output, skip=["mlp"], overwrite=True).layers == 8
    with refused("cannot be trained"):
        rayapp.train(chat_recipe(tmp_path, str(output), pairs(4)), local=True)
    config = json.loads((output / "config.json").read_text())
    (output / "config.json").write_text(json.dumps(config | {"rayapp_int8_format": 4}))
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

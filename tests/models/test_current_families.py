"""Each family through pretraining, SFT with LoRA under FSDP, export and int8, against transformers."""

import datetime
import json
import types
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import rayapp
from rayapp.models import inference
from rayapp.models.build import expert_stacks
from rayapp.models.int8_layers import Int8Layer
from rayapp.models.rounding import scaled
from tests.chats import assistant, chat_recipe, user, write_records
from tests.families import FAMILIES, class_of, make_family
from tests.helpers import ROOT, WORDS, metrics

SYSTEM = {"role": "system", "content": "the"}  # Or Mistral's template writes a long one.
CHATS = [[user(" ".join(WORDS[:size])), assistant(" ".join(WORDS[size : 3 * size]))] for size in (1, 2, 4, 7)]
STORED_AS_STACKS = ("qwen3_vl_moe", "gpt_oss")
IDS = torch.arange(40, 90)[None]


def load(name, folder):
    model, report = class_of(name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids, use_cache=False).logits


def passages(rows):
    """Their ids, and which are trained."""
    for row in rows:
        sizes = [one.tokens for one in row.passages] or [len(row.input_ids)]
        yield from zip(*(torch.tensor(one).split(sizes) for one in (row.input_ids, row.trained)), strict=True)


def loss_alone(model, rows):
    """The mean over the trained tokens, with each passage run by itself."""
    losses = [
        cross_entropy(logits(model, ids[None])[0, :-1], ids[1:], reduction="none")[trained[1:]]
        for ids, trained in passages(rows)
    ]
    return torch.cat(losses).mean().item()


def require_complete(base, folder):
    """Returns the names of the stored weights that have changed."""
    before, after = (load_file(Path(one, "model.safetensors")) for one in (base, folder))
    assert after.keys() == before.keys()
    assert {file.name for file in Path(base).iterdir()} <= {file.name for file in Path(folder).iterdir()}
    old, new = (json.loads(Path(one, "config.json").read_bytes()) for one in (base, folder))
    assert new["architectures"] == old["architectures"]
    changed = {key for key in before if not torch.equal(before[key].float(), after[key].float())}
    assert not {key for key in changed if is_tower(key)}
    return changed


def is_tower(key):
    return any(part in key for part in ("vision", "visual", "projector"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_what_transformers_gives(tmp_path, monkeypatch, name):
    # The day that rayapp gives a template.
    fixed = types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", fixed)
    base = make_family(tmp_path / "base", name)
    chats = [[SYSTEM] * (name == "mistral3") + chat for chat in CHATS]
    recipe = chat_recipe(tmp_path, base, [{"messages": chat} for chat in chats])
    recipe["train"] |= {"steps": 2, "learning_rate": 1e-2, "warmup_steps": 0, "checkpoint_every": 1}
    recipe["train"] |= {"expert_balancing": "none", "micro_batch_size": 4}

    text = write_records(tmp_path / "text.jsonl", [{"text": " ".join(WORDS * 30)}])
    on_text = {"name": "text", "train.objective": "pretrain", "data.sources.chats.path": text}
    on_text |= {"data.sequence_length": 48, "train.batch_size": 2, "train.micro_batch_size": 2}
    run = rayapp.train(recipe, on_text, local=True).folder
    early = rayapp.export(run, tmp_path / "early", step=1)
    original = load(name, base)
    models = original, load(name, early)
    for step, ((loss,), model) in enumerate(zip(metrics(run, "loss"), models, strict=True), 1):
        rows = rayapp.peek(recipe, on_text, step=step, local=True).rows
        assert loss == pytest.approx(loss_alone(model, rows), abs=2e-5)
    assert require_complete(base, f"{run}/model")

    tuning = {"model.lora": True, "cluster.parallelism": "fsdp", "data.sequence_length": 512}
    run = rayapp.train(recipe, tuning, local=True).folder
    rows = rayapp.peek(recipe, tuning, local=True).rows
    tokenizer = AutoTokenizer.from_pretrained(f"{run}/model")
    rendered = [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]
    for ids, _ in passages(rows):  # Some get an end of turn, or lose what follows it.
        assert any(whole[: len(ids) - 1] == ids[:-1].tolist() for whole in rendered)
    assert metrics(run, "loss")[0][0] == pytest.approx(loss_alone(original, rows), abs=2e-5)
    changed, merged = require_complete(base, f"{run}/model"), load(name, f"{run}/model")
    if any("expert" in key for key in FAMILIES[name].text):
        assert any(".experts." in key for key in changed)
    expected = logits(merged)
    assert not torch.allclose(expected, logits(original), atol=1e-2)
    for adapted in (
        peft.PeftModel.from_pretrained(original, f"{run}/adapter"),
        class_of(name).from_pretrained(f"{run}/adapter", dtype=torch.float32),
        inference.load_on_cpu(f"{run}/adapter", False),
    ):
        torch.testing.assert_close(logits(adapted), expected, atol=1e-4, rtol=1e-4)

    small = rayapp.quantize(run, tmp_path / "int8").folder
    quantized = inference.load_on_cpu(small, False)
    layers = {key: one for key, one in quantized.named_modules() if isinstance(one, Int8Layer)}
    assert layers and not any(map(is_tower, layers))
    for key, layer in layers.items():
        weight, rounded = merged.get_submodule(key).weight.data, scaled(layer.integers(), layer.weight_scale)
        assert ((weight - rounded).abs() <= 0.51 * layer.weight_scale.amax(1, keepdim=True)).all()
        weight.copy_(rounded)
    for key in expert_stacks(merged):
        stack, rounded = merged.get_parameter(key).data, quantized.get_parameter(key)
        assert (
            (stack - rounded).abs() <= stack.abs().amax(1 if name == "llama4" else 2, keepdim=True) / 250
        ).all()
        assert torch.equal(stack, rounded) == (name in STORED_AS_STACKS)
        stack.copy_(rounded)
    expected = logits(merged)
    for model in (quantized, class_of(name).from_pretrained(small, dtype=torch.float32)):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


def test_the_manual_has_a_row_for_each_family():
    manual = (ROOT / "docs/models.md").read_text("utf-8")
    assert all(f"| `{family.model_type}` |" in manual for family in FAMILIES.values())

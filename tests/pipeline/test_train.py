import json
import shutil
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from rayapp import UserError
from tests.helpers import GPT2, LLAMA, curve, hub_model, metrics


def stock_loss(model, peeked):
    ids = torch.tensor([row.input_ids for row in peeked.rows])
    labels = ids.masked_fill(~torch.tensor([row.trained for row in peeked.rows]), -100)
    return model(input_ids=ids, labels=labels).loss.item()


def test_the_run_folder(unbroken):
    run = Path(unbroken.folder)
    lines, summary = metrics(run), json.loads((run / "summary.json").read_text())
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.3
    assert (summary["steps"], summary["tokens"]) == (12, 12 * 8 * 32)
    assert summary["validation_loss"] == pytest.approx(
        sum(summary["validation_loss_by_source"][name] for name in "ab") / 2
    )
    assert len(list((run / "checkpoints").iterdir())) == 3
    assert b"validation_by_source/a" in next((run / "tensorboard").iterdir()).read_bytes()
    assert rayapp.train(run / "recipe.yaml", local=True) == unbroken


@pytest.mark.parametrize(
    "architecture",
    [LLAMA, GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}],
    ids=["llama", "gpt2"],
)
def test_transformers_loads_the_model_that_was_trained(recipe, architecture):
    overrides = {
        "model.architecture": architecture,
        "train.warmup_steps": 0,
        "train.final_learning_rate_fraction": 1,
    }
    first = rayapp.train(recipe, overrides, local=True)
    model = AutoModelForCausalLM.from_pretrained(f"{first.folder}/model")
    tokenizer = AutoTokenizer.from_pretrained(f"{first.folder}/model")
    # Step 13's loss is taken with the weights that were exported after step 12.
    overrides["train.steps"] = 13
    rayapp.train(recipe, overrides, local=True)
    peeked = rayapp.peek(recipe, overrides, step=13)
    assert stock_loss(model, peeked) == pytest.approx(metrics(first.folder)[-1]["loss"], abs=1e-6)
    assert tokenizer.decode(peeked.rows[0].input_ids) == peeked.rows[0].text
    assert model.config.eos_token_id == model.generation_config.eos_token_id == tokenizer.eos_token_id


def test_validation_loss_is_the_models_loss_on_the_held_out_text(recipe, tmp_path):
    text = "the cat sees a dog"
    (tmp_path / "held.txt").write_text(text)
    result = rayapp.train(recipe, {"data.sources.b.validation": tmp_path / "held.txt"}, local=True)
    tokenizer = AutoTokenizer.from_pretrained(f"{result.folder}/model")
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    loss = AutoModelForCausalLM.from_pretrained(f"{result.folder}/model")(
        input_ids=ids, labels=ids
    ).loss.item()
    assert result.validation_loss_by_source["b"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("override", ["train.micro_batch_size=3", "train.activation_checkpointing=true"])
def test_ways_to_save_memory_change_no_loss(recipe, unbroken, override):
    losses = metrics(rayapp.train(recipe, [override], local=True).folder, "loss")
    assert [loss for (loss,) in losses] == pytest.approx(
        [line["loss"] for line in metrics(unbroken.folder)], abs=1e-5
    )


def test_compiled_blocks_and_head_give_the_same_losses(recipe, unbroken, monkeypatch):
    graphs, real = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # Needs no C++ compiler.

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=count, fullgraph=True)
    )
    result = rayapp.train(recipe, ["train.compile=true"], local=True)
    assert len(graphs) >= 2
    assert result.validation_loss == pytest.approx(unbroken.validation_loss, abs=1e-4)


def test_bfloat16_learns_alike(recipe, unbroken):
    loss = rayapp.train(recipe, ["train.precision=bfloat16"], local=True).validation_loss
    assert 0 < abs(loss - unbroken.validation_loss) < 0.03


@pytest.mark.parametrize(
    "architecture",
    [
        LLAMA
        | {
            "model_type": "qwen3_moe",
            "num_key_value_heads": 1,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
        LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1},
        LLAMA | {"model_type": "gpt_neox"},
        {
            "model_type": "opt",
            "hidden_size": 32,
            "ffn_dim": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
        {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 1},
    ],
    ids=lambda architecture: architecture["model_type"],
)
def test_other_architectures_learn_and_keep_their_tokenizer(recipe, unbroken, architecture):
    result = rayapp.train(recipe, {"model.architecture": architecture}, local=True)
    assert result.validation_loss < metrics(result.folder)[0]["loss"] - 0.2
    ours, plain = (AutoTokenizer.from_pretrained(f"{run.folder}/model") for run in (result, unbroken))
    assert ours.encode("125 the cat sees") == plain.encode("125 the cat sees")


def test_an_epoch_sees_every_row_once(recipe):
    overrides = [
        "train.steps=null",
        "train.epochs=1",
        "train.batch_size=50",
        "data.sources.a.weight=null",
        "data.sources.b.weight=null",
    ]
    result = rayapp.train(recipe, overrides, local=True)
    assert result.tokens == sum(source.tokens for source in rayapp.plan(recipe, overrides).sources.values())
    assert result.tokens % (50 * 32) != 0


def test_continuing_from_a_pretrained_model(recipe):
    folder = hub_model("distilbert/distilgpt2")
    overrides = {
        "model": {"pretrained": folder},
        "tokenizer": None,
        "train.steps": 2,
        "train.batch_size": 1,
        "train.eval_rows": 1,
    }
    result = rayapp.train(recipe, overrides, local=True)
    before, after = (
        load_file(f"{one}/model.safetensors")["transformer.wte.weight"]
        for one in (folder, f"{result.folder}/model")
    )
    assert 0 < (before - after).abs().max() < 1e-3
    shutil.rmtree(result.folder)


def test_everything_works_on_a_store_that_is_not_a_disk(recipe, tmp_path, unbroken):
    store = fsspec.filesystem("memory")
    store.pipe(f"{tmp_path}/a.jsonl", (tmp_path / "a.jsonl").read_bytes())
    overrides = {"storage": f"memory:/{tmp_path}/runs", "data.sources.a.path": f"memory:/{tmp_path}/*.jsonl"}
    result = rayapp.train(recipe, overrides, local=True)
    assert replace(result, folder=unbroken.folder) == unbroken
    store.get(f"{tmp_path}/runs/tiny/metrics.jsonl", str(tmp_path / "metrics.jsonl"))
    assert curve(tmp_path) == curve(unbroken.folder)
    assert rayapp.generate(result.folder, "the") == rayapp.generate(unbroken.folder, "the")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model.architecture.vocab_size": 100},
            "The tokenizer has 300 tokens, but the model's vocab_size is 100",
        ),
        ({"model.architecture": GPT2, "data.sequence_length": 65}, "the model's context is 64 tokens"),
        ({"model.architecture.hiden_size": 8}, "unknown key 'hiden_size'. Did you mean 'hidden_size'"),
        ({"model.architecture.model_type": "lama"}, "Did you mean 'llama'"),
        ({"model.architecture.num_attention_heads": 5}, "model.architecture: "),
        ({"model.architecture.num_key_value_heads": 3}, "cannot share 3 num_key_value_heads"),
        ({"model.architecture": GPT2 | {"n_head": 3}}, "cannot be divided among 3 attention heads"),
        ({"model.architecture.hidden_size": 1 << 20}, "does not fit 1 CPU worker"),
        ({"tokenizer": "./nowhere"}, "There is no folder ./nowhere"),
        ({"storage": "/dev/null/runs"}, "Cannot use the storage"),
        ({"train.learning_rate": 1e30}, "training diverged"),
    ],
)
def test_mistakes(recipe, overrides, message):
    with pytest.raises(UserError) as caught:
        rayapp.train(recipe, overrides, local=True)
    assert message in str(caught.value)


def test_a_models_own_code_runs_only_on_request(recipe, unbroken, tmp_path):
    folder = shutil.copytree(f"{unbroken.folder}/model", tmp_path / "custom")
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    custom = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | custom))
    overrides = {"model": {"pretrained": folder}, "tokenizer": None, "train.steps": 1}
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        rayapp.train(recipe, overrides, local=True)
    assert not (tmp_path / "ran").exists()
    result = rayapp.train(recipe, overrides | {"model.trust_remote_code": True}, local=True)
    assert (tmp_path / "ran").exists()
    assert result.validation_loss == pytest.approx(unbroken.validation_loss, abs=0.01)


def test_pickled_weights_are_not_loaded(unbroken, tmp_path):
    folder = shutil.copytree(f"{unbroken.folder}/model", tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        rayapp.generate(folder)

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import rayapp
from rayapp import languages
from rayapp.cli.commands import app
from rayapp.recipe import load_recipe
from tests.chats import make_model, refused
from tests.helpers import GPT2, LLAMA, curve, hub_model, sentences

STILL = ["train.steps=1", "train.learning_rate=1e-30"]


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(sentences(100)), "utf-8")
    source = {"path": str(tmp_path / "lines.txt"), "perturbation": "reverse_partial"}
    return {
        "storage": str(tmp_path / "runs"),
        "tokenizer": {"train": {"vocab_size": 300}},
        "model": {"architecture": GPT2},
        "data": {"sequence_length": 32, "sources": {"lines": source}},
        "train": {"steps": 4, "batch_size": 4, "precision": "float32", "checkpoint_every": 2},
    }


def trained(recipe, overrides=()):
    return AutoModelForCausalLM.from_pretrained(f"{rayapp.train(recipe, overrides, local=True).folder}/model")


def assert_resumes(recipe):
    run = Path(recipe["storage"], "run")
    whole = curve(run)
    shutil.rmtree(next(run.glob("checkpoints/step-00000004-*")))
    (run / "summary.json").unlink()
    rayapp.train(recipe, local=True)
    assert curve(run) == whole


def parenthesis_model(folder, **settings):
    config = AutoConfig.for_model(**GPT2 | {"vocab_size": 50, "n_positions": 16} | settings)
    (model := AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return model


def test_a_gpt2_without_positions(recipe, tmp_path):
    recipe["model"] |= {"position_embeddings": False, "architecture": GPT2 | {"n_layer": 1}}
    model = trained(recipe)
    assert_resumes(recipe)
    # With one layer and no positions, the order of the earlier tokens cannot matter.
    first, second = model(torch.tensor([[5, 6, 7, 8], [7, 5, 6, 8]])).logits[:, -1]
    torch.testing.assert_close(first, second)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "runs/run/model")
    assert model.config.vocab_size == len(tokenizer) == 301
    assert tokenizer.encode("a 🅁") == [*tokenizer.encode("a"), 300]

    early = rayapp.export(tmp_path / "runs/run", tmp_path / "early", step=2)
    further = trained(recipe | {"name": "further", "tokenizer": None, "model": {"pretrained": early}})
    assert further.config.vocab_size == 301 and not further.transformer.wpe.weight.any()
    with refused("only for an 'architecture' of the type gpt2"):
        load_recipe(recipe, {"model.architecture": LLAMA})


@pytest.mark.parametrize("tied", [True, False])
def test_markers_extend_a_pretrained_model(recipe, tmp_path, tied):
    base = make_model(tmp_path / "base", LLAMA | {"tie_word_embeddings": tied})
    recipe |= {"tokenizer": None, "model": {"pretrained": base}}
    known = len(AutoTokenizer.from_pretrained(base))
    before = AutoModelForCausalLM.from_pretrained(base)
    before.resize_token_embeddings(known)
    before.save_pretrained(base)
    after = trained(recipe | {"name": "still"}, STILL)
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(
            new, old if old.shape == new.shape else torch.cat([old, old.mean(0, True)])
        )
    assert after.lm_head.out_features == known + 1
    trained(recipe)
    assert_resumes(recipe)
    with refused("cannot grow by markers"):
        trained(recipe, ["name=adapted", "model.lora=true"])


def test_initial_weights_of_another_vocabulary(recipe, tmp_path):
    donor = parenthesis_model(tmp_path / "parens").transformer
    fresh = trained(recipe | {"name": "fresh"}, STILL).transformer
    recipe["model"]["initial_weights"] = str(tmp_path / "parens")
    model = trained(recipe, STILL).transformer
    torch.testing.assert_close(model.h.state_dict(), donor.h.state_dict())
    torch.testing.assert_close(model.wte.weight, fresh.wte.weight)
    torch.testing.assert_close(model.wpe.weight, torch.cat([donor.wpe.weight, fresh.wpe.weight[16:]]))

    same = parenthesis_model(tmp_path / "parens", vocab_size=301).transformer
    torch.testing.assert_close(
        trained(recipe | {"name": "same"}, STILL).transformer.wte.weight, same.wte.weight
    )
    for settings, message in (
        ({"n_embd": 16}, r"has the shape \[\d+(, \d+)?\]\.$"),
        ({"n_layer": 1}, "has 1 layers of 2 heads"),
    ):
        parenthesis_model(tmp_path / "parens", **settings)
        with refused(message):
            trained(recipe | {"name": "unlike"}, STILL)


def test_generated_configs_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpt2 = hub_model("openai-community/gpt2")
    for split, seed in ("10M", 0), ("dev", 1):
        Path("genre.txt").write_text("\n".join(sentences(30, seed)), "utf-8")
        languages.perturb(
            "reverse_full", split, "genre.txt", "babylm_data_perturbed", tokenizer=gpt2, local=True
        )
    said = (
        CliRunner().invoke(app, ["languages", "generate", "reverse_full", "10M", "41", "NEST", "-np"]).stdout
    )
    group = "babylm_reverse_full_10M_NEST_no_positional_encodings"
    train = f"conf/{group}/seed41/train_reverse_full_10M_NEST_no_positional_encodings_seed41.yaml"
    assert train in said and Path("babylm_models", group).is_dir()
    assert set(map(str, Path("conf").rglob("*.yaml"))) == {
        f"conf/{group}/gpt2-no-positional-encodings-small-reverse_full-NEST.yaml",
        f"conf/{group}/seed41/dataset_reverse_full_10M_seed41.yaml",
        train,
    }
    recipe = load_recipe(train)
    assert (recipe.seed, recipe.train.steps, recipe.train.batch_size, recipe.data.sequence_length) == (
        41,
        3000,
        512,
        1024,
    )
    assert recipe.model.architecture["vocab_size"] == 50258

    parenthesis_model("parenthesis_models/nested-parens0.49_vocab500-uniform/checkpoint-5000", n_embd=8)
    small = {
        f"model.architecture.{key}": value for key, value in {"n_layer": 2, "n_head": 2, "n_embd": 8}.items()
    }
    small |= {"tokenizer": gpt2, "data.sequence_length": 32, "train.steps": 2, "train.batch_size": 2}
    result = rayapp.train(train, small, local=True)
    assert result.folder == f"{tmp_path}/babylm_models/{group}/{group}_seed41/runs/{group}_seed41"
    assert result.validation_loss and "🅁" in "".join(row.text for row in rayapp.peek(train, small).rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hop", "10M", 0, "randinit"), "no language 'hop'"),
        (("hop_control", "1M", 0, "randinit"), "100M or 10M"),
        (("hop_control", "10M", 0, "nest"), "CROSS, NEST, RAND"),
    ],
)
def test_generate_refuses_a_value_outside_its_list(tmp_path, arguments, message):
    with refused(message):
        languages.generate(*arguments, conf=tmp_path / "conf", checkpoint_root=tmp_path / "models")
    assert not list(tmp_path.iterdir())


def test_inheriting(tmp_path):
    files = {
        "base/one.yaml": {"model": {"pretrained": "m"}, "seed": 1, "train": {"steps": 1, "batch_size": 2}},
        "two.yaml": {"data": {"sources": {"a": "a"}}, "seed": 2},
        "top.yaml": {"inherit": ["base/one.yaml", "two.yaml"], "train": {"steps": 3}},
        "circle.yaml": {"inherit": "circle.yaml"},
    }
    (tmp_path / "base").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(yaml.safe_dump(content))
    recipe = load_recipe(tmp_path / "top.yaml")
    assert (recipe.name, recipe.seed, recipe.train.steps, recipe.train.batch_size) == ("top", 2, 3, 2)
    with refused("in a circle"):
        load_recipe(tmp_path / "circle.yaml")

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

import rayapp
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.models import side_files
from rayapp.reporting.card import _without_secrets
from rayapp.storage import MANIFEST
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import python, sentences
from tests.squads import write_squad

SERVE = """
import json, sys
sys.modules["rayapp"] = None
import mlflow.pyfunc
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(["the old", "a"], params={"max_new_tokens": 5})))
"""


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def test_a_finished_run_with_its_card(unbroken, tmp_path):
    folder = Path(rayapp.export(unbroken.folder, tmp_path / "out"))
    originals = {file.name: file.read_bytes() for file in Path(unbroken.folder, "model").iterdir()}
    card = (folder / "README.md").read_text("utf-8")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == originals | {
        "README.md": card.encode()
    }
    share = rayapp.plan(f"{unbroken.folder}/recipe.yaml", local=True).sources["a"].share
    assert f"| {share:.1%} |" in card and f"| {unbroken.validation_loss_by_source['b']:.4f} |" in card
    recipe = yaml.safe_load(card.split("```yaml")[1].split("```")[0])
    assert recipe["train"]["steps"] == 12 and "storage" not in recipe


@pytest.mark.parametrize(
    ("objective", "lora"), [("sft", False), ("dpo", True), ("reward", True), ("reward", False)]
)
def test_a_checkpoint_gives_the_model_of_its_step(tmp_path, objective, lora):
    base = make_model(tmp_path / "base")
    recipe = chat_recipe(tmp_path, base, pairs(12), objective)
    recipe["data"]["sources"] = {"<b>|`x`": recipe["data"]["sources"]["chats"]}
    run = Path(
        rayapp.train(
            recipe, {"model.lora": lora, "train.steps": 4, "train.checkpoint_every": 2}, local=True
        ).folder
    )
    final = weights(shutil.move(run / "model", tmp_path / "final"))
    torch.testing.assert_close(weights(rayapp.export(run, tmp_path / "last")), final)
    earlier = weights(rayapp.export(run, tmp_path / "earlier", step=2))
    assert earlier.keys() == final.keys() and any(not earlier[key].equal(final[key]) for key in final)
    card = (tmp_path / "earlier/README.md").read_text()
    assert "after step 2 of 4" in card and r"| \<b\>\|\`x\` |" in card
    with refused("no checkpoint of step 3, only of 2, 4"):
        rayapp.export(run, tmp_path / "none", step=3)
    if lora:
        make_model(base, seed=1)
        with refused("no longer has the weights"):
            rayapp.export(run, tmp_path / "none", step=2)


def test_the_base_of_an_adapter_is_never_replaced(tmp_path):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "base"), pairs(8))
    run = rayapp.train(recipe, ["model.lora=true"], local=True).folder
    for command in (rayapp.export, rayapp.quantize):
        with refused("would replace"):
            command(run, tmp_path / "base", overwrite=True)


def test_only_the_models_own_files_are_copied(tmp_path):
    source = Path(make_model(tmp_path / "model"))
    (source / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tools.jinja", "LICENSE"):
        (source / name).write_text("x")
    own = {file.relative_to(source) for file in source.rglob("*")}
    (source / "private.json").write_text("{}")
    output = Path(rayapp.export(source, tmp_path / "out"))
    assert {file.relative_to(output) for file in output.rglob("*")} == own | {Path(MANIFEST)}


@pytest.mark.parametrize("url", ["s3://KEY:SECRET@b/x?.txt", "cache::HTTPS://u:SECRET@h/x?.txt?sig=SECRET"])
def test_a_card_has_no_secret_of_a_url(url):
    assert _without_secrets([url]) == [re.sub(r"\w+:SECRET@|\?sig.*", "", url)]


def test_an_unfinished_run_gives_its_newest_checkpoint(interrupted, tmp_path):
    assert "after step 8 of 12" in Path(rayapp.export(interrupted, tmp_path / "out"), "README.md").read_text()


def test_an_export_that_differs_is_not_kept(chat_model, tmp_path, monkeypatch):
    other, copy = make_model(tmp_path / "other", seed=1), side_files.copy_model
    kept = weights(rayapp.export(chat_model, tmp_path / "out"))
    with refused("exists"):
        rayapp.export(other, tmp_path / "out")
    monkeypatch.setattr(side_files, "copy_model", lambda _, *rest: copy(other, *rest))
    with refused("logits that are off"):
        rayapp.export(chat_model, tmp_path / "out", overwrite=True)
    torch.testing.assert_close(weights(tmp_path / "out"), kept)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]


def test_mlflow_serves_it_without_rayapp(chat_model, tmp_path):
    folder = rayapp.export(chat_model, tmp_path / "out", format="mlflow")
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and not list(tmp_path.rglob("*.pkl"))
    done = python("-c", SERVE, folder, cwd=tmp_path, MLFLOW_DISABLE_TELEMETRY="true")
    assert done.returncode == 0, done.stderr
    expected = [
        rayapp.generate(chat_model, text, max_new_tokens=5, temperature=0) for text in ("the old", "a")
    ]
    assert json.loads(done.stdout.splitlines()[-1]) == expected


def test_a_recipes_last_stages(recipe, tmp_path, capsys):
    (tmp_path / "test.txt").write_text("\n".join(sentences(60, seed=9)))
    squad = {"path": write_squad(tmp_path / "squad.json"), "max_new_tokens": 3}
    stages = {"quantize": True, "evaluate.squad": squad, "evaluate.perplexity": str(tmp_path / "test.txt")}

    def train(**more):
        result = rayapp.train(recipe, stages | more, local=True)
        return result, capsys.readouterr().out.count("Evaluating ")

    with refused("none.txt matches no file"):
        train(**{"evaluate.perplexity": "none.txt"})
    with refused("no layer 'downproj'"):
        train(quantize={"skip": "downproj"})
    with refused("a window has 32 tokens"):
        train(**{"evaluate.perplexity": {"path": str(tmp_path / "test.txt"), "stride": 64}})
    assert not list(tmp_path.glob("runs/tiny/checkpoints/*"))
    first, evaluations = train()
    run = Path(first.folder)
    alone = rayapp.eval_perplexity(
        [run, run / "quantized"], tmp_path / "test.txt", sequence_length=32, local=True
    )
    assert [one.scores for one in first.scores["perplexity"]] == [one.scores for one in alone]
    assert (evaluations, first.scores["squad"][1].scores["total"]) == (4, 10)
    card = Path(rayapp.export(run, tmp_path / "out"), "README.md").read_text()
    assert f"{alone[1].scores['perplexity']:.3f}" in card and "### SQuAD" in card

    capsys.readouterr()
    assert train() == (first, 0)
    assert train(**{"evaluate.perplexity": {"path": str(tmp_path / "test.txt"), "stride": 8}})[1] == 2
    assert train(quantize={"skip": "mlp"})[1] == 4
    for mistake, message in (
        ({"quantize": {"skip": "mpl"}}, "no layer"),
        ({"evaluate.squad": "none"}, "no file"),
    ):
        with refused(message):
            train(**mistake)
        assert (run / "quantized/config.json").exists() and (run / "scores/squad/scores.json").exists()
    assert rayapp.train(recipe, local=True).scores == {}


def test_a_longer_run_is_scored_again(recipe, tmp_path):
    (tmp_path / "test.txt").write_text("\n".join(sentences(20, seed=9)))
    flat = {"train.warmup_steps": 0, "train.final_learning_rate_fraction": 1}
    settings = flat | {"evaluate.perplexity": str(tmp_path / "test.txt")}
    short, long = (rayapp.train(recipe, settings | {"train.steps": steps}, local=True) for steps in (2, 12))
    assert long.scores["perplexity"][0].scores["loss"] < short.scores["perplexity"][0].scores["loss"]


@pytest.mark.parametrize("trained", [True, False])
def test_a_qwen_splits_text_as_it_did_in_training(recipe, chat_model, trained):
    changes = {"model.architecture.model_type": "qwen2", "model.architecture.num_key_value_heads": 1}
    changes |= {"train.steps": 1, "train.eval_rows": 2} | ({} if trained else {"tokenizer": str(chat_model)})
    model = f"{rayapp.train(recipe, changes, local=True).folder}/model"
    loaded = json.loads(load_pretrained(model, False).backend_tokenizer.to_str())
    saved = json.loads(Path(model, "tokenizer.json").read_text())
    assert [loaded[key] for key in ("normalizer", "pre_tokenizer")] == [None, saved["pre_tokenizer"]]

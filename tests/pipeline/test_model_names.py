"""RUN@STEP and RUN@best as models, and averages of checkpoints."""

import shutil
import string
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import rayapp
from rayapp import storage
from rayapp.cli.commands import app
from rayapp.pipeline.evaluating import examine
from rayapp.pipeline.scratch import scratch_scope
from rayapp.runs import model_names
from rayapp.runs.checkpoints import Checkpoints
from rayapp.training import restoring
from tests import tables
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import GLM_MOE, curve, make_project, metrics, rates

EVERY_TWO = {"train.steps": 6, "train.checkpoint_every": 2, "train.eval_every": 2}


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


def prune(run, step):
    shutil.rmtree(next(Path(run).glob(f"checkpoints/step-{step:08d}-*")))


def interrupt(run, step):
    prune(run, step)
    (Path(run) / "summary.json").unlink()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that learns one line by heart, and so is best at its first validation. Its steps are exported too."""
    folder = tmp_path_factory.mktemp("names")
    (folder / "one.txt").write_text("the e " * 400)
    (folder / "other.txt").write_text(string.ascii_uppercase * 10)
    source = {"path": str(folder / "one.txt"), "validation": str(folder / "other.txt")}
    overrides = EVERY_TWO | {
        "data.sources": {"a": source},
        "tokenizer.train.vocab_size": 257,
        "train.learning_rate": 0.05,
        "train.keep_best": True,
    }
    result = rayapp.train(make_project(folder), overrides, local=True)
    assert result.model_step == 2
    for step in (2, 4, 6):
        rayapp.export(result.folder, folder / f"step-{step}", step=step)
    return folder


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project"))
    return Path.cwd()


def tuning(project, base, objective="dpo"):
    recipe = chat_recipe(project, base, pairs(16), objective) | {"name": "tuned"}
    recipe["data"]["chat_template"] = "chatml"
    recipe["train"] |= {"steps": 4, "checkpoint_every": 2}
    return recipe


def test_every_command_takes_a_step(project, capsys):
    before = sorted(project.glob("runs/**/*"))
    models = ["runs/tiny@4", "step-4", "runs/tiny@best", "step-2", "runs/tiny/@6", "step-6"]
    scores = rayapp.eval_perplexity(models, "b.txt", local=True)
    assert "runs/tiny@best is step 2." in capsys.readouterr().out
    losses = [one.scores["loss"] for one in scores]
    assert losses[::2] == losses[1::2] and len(set(losses)) == 3 and scores[0].model == "runs/tiny@4"
    assert rayapp.generate("runs/tiny@4", "the", temperature=2) == rayapp.generate(
        "step-4", "the", temperature=2
    )
    assert_same_weights(rayapp.quantize("runs/tiny@4", "q").folder, rayapp.quantize("step-4", "r").folder)
    assert_same_weights(rayapp.export("runs/tiny@4", "e"), "step-4")
    assert sorted(project.glob("runs/**/*")) == before


def test_the_model_of_a_run_that_keeps_its_best_is_of_that_step(project):
    losses = {line["step"]: line.get("validation_loss") for line in metrics("runs/tiny")}
    best, last = (Path(f"step-{step}/README.md").read_text() for step in (2, 6))
    assert "after step 2 of 6, which had the best validation" in best and f"{losses[2]:.4f}" in best
    assert "after step 6 of 6." in last and f"{losses[6]:.4f}" in last
    assert Path(rayapp.export("runs/tiny", "plain"), "README.md").read_text() == best
    shutil.rmtree("runs/tiny/model")
    assert_same_weights(rayapp.export("runs/tiny", "again"), "step-2")


def test_names_that_lead_nowhere(project):
    for name, message in {
        "runs/tiny@3": "no checkpoint of step 3, only of 2, 4, 6",
        "runs/tny@4": "no folder runs/tny@4, and no run runs/tny",
        "step-4@4": "step-4 is no run",
        "runs/tiny@last": "followed by best or by digits alone.*2, 4, 6",
        str(min(Path("runs/tiny/checkpoints").iterdir())): "checkpoint's folder.*runs/tiny@2",
    }.items():
        with refused(message):
            rayapp.generate(name)
    with refused("in one way"):
        rayapp.export("runs/tiny@4", "out", step=2)
    with refused("would replace"):
        rayapp.export("runs/tiny@4", "runs/tiny/model", overwrite=True)
    interrupt("runs/tiny", 6)
    with refused("as in runs/tiny@4"):
        rayapp.generate("runs/tiny")


def test_a_best_step_that_was_pruned_is_not_replaced_by_another(project):
    overrides = {"train.keep_best": False}
    rayapp.train("runs/tiny", overrides, local=True)
    prune("runs/tiny", 2)
    with refused("best at step 2, of which it has no checkpoint.*4, 6.*keep_best"):
        rayapp.export("runs/tiny@best", "out")


def test_a_best_step_that_is_replaced_while_it_is_looked_up(project, monkeypatch):
    prune("runs/tiny", 2)
    answers = iter([2, 4, 4])
    monkeypatch.setattr(model_names, "best_step", lambda _: next(answers))
    (project / "runs/tiny/summary.json").unlink()
    assert_same_weights(rayapp.export("runs/tiny@best", "out"), "step-4")


def test_a_step_as_a_recipe_is_told_how_to_branch(project):
    with refused("names a model") as error:
        rayapp.train("runs/tiny@4", local=True)
    rayapp.train("runs/tiny", str(error.value).partition("add: ")[2].split(), local=True)
    with refused("only of 6. Its steps up to 4 are those of .*runs/tiny"):
        rayapp.export("runs/NAME", "out", average=[4, 6])


def test_a_step_as_the_base_of_a_ludwig_model_outlasts_its_run(project):
    config = tables.config_of(["note:text"], ["phrase:text"], model_type="llm", base_model="runs/tiny@4")
    config |= {"generation": {"max_new_tokens": 2}}
    data = tables.write_csv(project / "data.csv", tables.rows_of(12))
    run = tables.trained(project, config, data=data)
    shutil.rmtree("runs")
    (base,) = run.parent.glob("bases/tiny-4-*")
    assert_same_weights(base, "step-4")
    tables.ludwig("predict", "-m", run / "model", "--dataset", data, "-od", project / "predicted")
    assert list(project.glob("predicted/*"))


def test_a_folder_with_such_a_name_stays_a_folder(project):
    shutil.move("step-6", "runs/tiny@4")
    assert_same_weights(rayapp.export("runs/tiny@4", "out"), "runs/tiny@4")


def test_verify_reads_only_that_step(project):
    damaged = next(project.glob("runs/tiny/checkpoints/step-00000004-*/*.safetensors"))
    damaged.write_bytes(b"")
    assert rayapp.verify("runs/tiny@6").ok and rayapp.verify("runs/tiny@best").ok
    assert rayapp.verify("runs/tiny@4").problems == [f"{damaged} is damaged."]
    with refused(f"{damaged} is damaged"):
        rayapp.generate("runs/tiny@4")


@pytest.fixture
def pruning_while_read(monkeypatch):
    def arrange(run, step):
        def model_at(*arguments, real=restoring.model_at):
            Checkpoints(f"{run}/checkpoints", "all").remove_all(but=lambda other: other != step)
            return real(*arguments)

        monkeypatch.setattr(restoring, "model_at", model_at)

    return arrange


def test_a_checkpoint_on_a_disk_outlasts_pruning(project, pruning_while_read):
    pruning_while_read("runs/tiny", 4)
    assert_same_weights(rayapp.export("runs/tiny@4", "out"), "step-4")
    assert not list(project.glob("runs/tiny/checkpoints/step-00000004-*"))


def test_steps_in_a_bucket(project, s3, pruning_while_read):
    storage.upload_folder("runs", root := f"{s3.new_bucket()}/runs")
    with scratch_scope() as scratch:
        shared = scratch.for_all_nodes(examine(f"{root}/tiny@4", False).location)
        assert shared.startswith(root)
        assert_same_weights(storage.local_copy(shared), "step-4")
    assert not storage.file_sizes(shared)

    recipe = tuning(project, f"{root}/tiny@4", "sft") | {"storage": root}
    rayapp.train(recipe, ["model.lora=true"], local=True)
    pruning_while_read(f"{root}/tiny", 4)
    with refused("no checkpoint of step 4, only of 2, 6"):
        rayapp.export(f"{root}/tiny@4", "out")
    pruning_while_read(f"{root}/tiny", 0)
    assert rayapp.export(f"{root}/tuned@2", "out")


@pytest.mark.parametrize(("base", "step", "lora"), [("runs/tiny@4", 4, False), ("tiny@best", 2, True)])
def test_a_run_keeps_the_step_that_it_began_from(project, base, step, lora):
    recipe, overrides = tuning(project, base), {"model.lora": lora, "train.checkpoint_every": 1}
    run = rayapp.train(recipe, overrides, local=True).folder
    plain = rayapp.train(tuning(project, f"step-{step}"), overrides | {"name": "plain"}, local=True).folder
    assert curve(run) == curve(plain)
    interrupt(run, 4)
    shutil.rmtree("runs/tiny")
    rayapp.train(
        "tiny.yaml", EVERY_TWO | {"storage": "runs"}, local=True
    )  # Both names now mean other weights.
    branch = rayapp.train(recipe, overrides | {"name": "branch", "train.init_from": "tuned@2"}, local=True)
    rayapp.train(recipe, overrides, local=True)
    assert curve(run) == curve(plain)
    assert_same_weights(f"{run}/model", f"{plain}/model")
    shutil.rmtree(run)
    assert_same_weights(rayapp.export(f"{branch.folder}@3", "a"), rayapp.export(f"{plain}@3", "b"))


def test_a_lost_copy_of_the_best_step_is_not_guessed(project):
    run = rayapp.train(recipe := tuning(project, "runs/tiny@best"), local=True).folder
    expected = curve(run)
    interrupt(run, 4)
    shutil.rmtree(copy := next(Path(run).glob("bases/*")))
    assert not rayapp.verify(run).ok
    with refused(f"rayapp export runs/tiny@STEP --dtype float32 --overwrite -o {copy}"):
        rayapp.train(recipe, local=True)
    rayapp.export("runs/tiny@2", copy, dtype="float32", overwrite=True)
    assert curve(rayapp.train(recipe, local=True).folder) == expected


def test_looking_at_a_recipe_keeps_no_copy(project):
    assert rayapp.peek(tuning(project, "runs/tiny@4"), local=True).rows
    assert not list(project.glob("runs/*/bases")) and not list(project.glob("runs/*/.rayapp*"))


def test_a_sweep_keeps_one_copy_for_its_trials(project):
    recipe, shorter = tuning(project, "runs/tiny@4", "sft"), ["data.split=3,1", "train.steps=2"]
    rayapp.sweep(recipe, [rates(0.001), *shorter], local=True)
    shutil.rmtree("runs/tiny")
    trials = rayapp.sweep("runs/tuned", [rates(0.001, 0.01)], local=True).trials
    assert len({metrics(one.folder)[0]["loss"] for one in trials}) == 1 and len(trials) == 2
    assert len(list(project.glob("runs/**/bases/*"))) == 1


def test_a_step_as_initial_weights_and_tokenizer(project):
    def first_loss(name, model):
        overrides = {"name": name, "storage": "runs", "train.steps": 1}
        overrides |= {"tokenizer": model, "model.initial_weights": model}
        return curve(rayapp.train("tiny.yaml", overrides, local=True).folder)

    assert first_loss("named", "runs/tiny@4") == first_loss("exported", "step-4")


def test_a_step_as_reward_model_tokenizer_and_template(project):
    scorer = rayapp.train(tuning(project, "step-2", "reward"), {"model.lora": True}, local=True).folder
    rayapp.export(scorer, "scorer", step=2)

    def rewards(name, model):
        overrides = {"name": name, "train.steps": 1, "train.grpo.rewards": {"judge": {"model": model}}}
        overrides |= {"tokenizer": model.replace("@2", "@4"), "data.chat_template": model.replace("@2", "@4")}
        run = rayapp.train(tuning(project, "step-2", "grpo"), overrides, local=True).folder
        return metrics(run, "reward", "batch_hash")

    assert rewards("named", "runs/tuned@2") == rewards("exported", "scorer")


def assert_is_average(folder, others):
    parts = list(map(weights, others))
    expected = {key: torch.stack([one[key].double() for one in parts]).mean(0).float() for key in parts[0]}
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=3e-7)


def test_an_average_of_checkpoints(project):
    done = CliRunner().invoke(app, ["export", "runs/tiny", "--average", "6, 2,4", "-o", "mean"])
    assert done.exit_code == 0, done.exception
    assert_is_average("mean", ["step-2", "step-4", "step-6"])
    card = Path("mean/README.md").read_text()
    assert "average of the weights after steps 2, 4 and 6 of 6." in card and "has not been scored" in card
    for steps, message in [
        ([2, 5], "no checkpoint of step 5"),
        ([2, 2], "twice"),
        ([], "list"),
        ("24", "list"),
    ]:
        with refused(message):
            rayapp.export("runs/tiny", "none", average=steps)
    assert not Path("none").exists()


def test_an_average_of_adapters_is_that_of_the_merged_weights(tmp_path):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "base", GLM_MOE), pairs(12))
    overrides = EVERY_TWO | {"model.lora": {"rank": 2}, "train.learning_rate": 0.02}
    run = rayapp.train(recipe, overrides, local=True).folder
    mean = rayapp.export(run, tmp_path / "mean", average=[2, 4, 6])
    assert_is_average(mean, [rayapp.export(run, tmp_path / str(step), step=step) for step in (2, 4, 6)])
    assert weights(mean)["lm_head.weight"].equal(weights(tmp_path / "base")["lm_head.weight"])


def test_an_average_takes_integers_from_its_last_step(monkeypatch):
    model = torch.nn.BatchNorm1d(1)

    def load(checkpoint, _):
        model.num_batches_tracked.fill_(2**40 + checkpoint)
        model.running_mean.fill_(checkpoint)

    monkeypatch.setattr(restoring, "_model_and_state", lambda *_: (model, {}))
    monkeypatch.setattr(restoring, "load_over_base", load)
    recipe = rayapp.recipe.load_recipe({"model": {"pretrained": "x"}, "data": {"sources": {"a": "a"}}})
    averaged = restoring.averaged_model([7, 1, 4], recipe, None)
    assert (averaged.num_batches_tracked.item(), averaged.running_mean.item()) == (2**40 + 7, 4)

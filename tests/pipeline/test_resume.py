import json
import shutil
import signal
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError
from tests.helpers import curve, jsonl, python, sentences

KILLED = """
import os, signal, sys, rayapp
from rayapp import storage
from rayapp.data.shards import shard_file

owner, name, count = {"shard": (shard_file.ShardWriter, "finish", 2), "marker": (storage, "write_checked_json", 2)}[sys.argv[2]]
real = getattr(owner, name)

def dying(first, *rest, **options):
    global count
    count -= owner is not storage or first.endswith("checkpoint.json")
    if not count:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(first, *rest, **options)

setattr(owner, name, dying)
rayapp.train(sys.argv[1], local=True)
"""


def weights(run_folder):
    return Path(run_folder, "model/model.safetensors").read_bytes()


def test_sigkill_while_tokenizing_and_while_saving(recipe, tmp_path, unbroken):
    assert python("-c", KILLED, recipe, "shard").returncode == -signal.SIGKILL
    (finished,) = (tmp_path / "runs/tokens").glob("*.shard")
    written = finished.stat().st_mtime_ns
    assert python("-c", KILLED, recipe, "marker").returncode == -signal.SIGKILL
    (torn,) = (tmp_path / "runs/tiny/checkpoints").glob("step-00000008-*")
    assert [file.suffix for file in torn.iterdir()] == [".safetensors"]

    result = rayapp.train(recipe, local=True)
    assert curve(result.folder) == curve(unbroken.folder)
    assert weights(result.folder) == weights(unbroken.folder)
    assert finished.stat().st_mtime_ns == written


def test_data_that_changes_later_does_not_disturb_a_resume(recipe, interrupted, tmp_path, unbroken, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl(sentences(300, seed=9)), "utf-8")
    (tmp_path / "b.txt").unlink()
    assert rayapp.train(recipe, local=True).tokens == unbroken.tokens
    assert "from step 8" in capsys.readouterr().out
    assert curve(interrupted) == curve(unbroken.folder)


def test_deleted_shards_are_rebuilt_if_the_input_is_the_same(recipe, interrupted, tmp_path, unbroken):
    shutil.rmtree(tmp_path / "runs/tokens")
    assert weights(rayapp.train(recipe, local=True).folder) == weights(unbroken.folder)


def test_deleted_shards_of_changed_input_stop_a_resume(recipe, interrupted, tmp_path):
    for shard in (tmp_path / "runs/tokens").glob("*.shard"):
        shard.unlink()
    (tmp_path / "b.txt").write_text("Other text. " * 99)
    with pytest.raises(UserError, match="no longer holds the shards of b"):
        rayapp.train(recipe, local=True)


def test_a_kill_between_the_last_checkpoint_and_the_export(recipe, unbroken):
    run = Path(rayapp.train(recipe, local=True).folder)
    (run / "summary.json").unlink()
    shutil.rmtree(run / "model")
    assert rayapp.train(recipe, local=True).validation_loss == unbroken.validation_loss
    assert (weights(run), curve(run)) == (weights(unbroken.folder), curve(unbroken.folder))


def test_a_finished_run_stays_finished_without_its_checkpoints_and_input(recipe, tmp_path):
    result = rayapp.train(recipe, local=True)
    shutil.rmtree(f"{result.folder}/checkpoints")
    (tmp_path / "a.jsonl").unlink()
    assert rayapp.train(recipe, local=True) == result


@pytest.mark.parametrize(
    "override",
    [
        "seed=1",
        "train.learning_rate=0.1",
        "train.batch_size=4",
        "train.steps=20",
        "train.steps=3",
        "train.schedule=linear",
        "data.sequence_length=16",
        "data.sources.a.weight={0: 3, 7: 1}",
        "data.sources.b.documents=line",
        "model.architecture.hidden_size=64",
    ],
)
def test_a_change_to_past_steps_is_refused_by_key(recipe, interrupted, override):
    before = (interrupted / "run.json").read_bytes()
    with pytest.raises(UserError, match=f"Changing {override.partition('=')[0]} from"):
        rayapp.train(recipe, [override], local=True)
    assert (interrupted / "run.json").read_bytes() == before


def test_future_phases_and_cluster_settings_may_change(recipe, interrupted, tmp_path, unbroken):
    (tmp_path / "c.txt").write_text("\n".join(sentences(50, seed=7)), "utf-8")
    overrides = {"data.sources.c": {"path": tmp_path / "c.txt", "weight": {0: 0, 8: 5}}, "cluster.workers": 4}
    assert "c" in rayapp.train(recipe, overrides, local=True).validation_loss_by_source
    assert curve(interrupted)[:8] == curve(unbroken.folder)[:8]
    assert (
        curve(interrupted)[8][-1]
        == rayapp.peek(recipe, overrides, step=9).batch_hash
        != curve(unbroken.folder)[8][-1]
    )


def test_a_branch_continues_its_parent(recipe, interrupted, unbroken):
    same = rayapp.train(recipe, ["name=same", "train.init_from=tiny@4"], local=True)
    assert (curve(same.folder), weights(same.folder)) == (curve(unbroken.folder), weights(unbroken.folder))
    other = rayapp.train(
        recipe, ["name=other", "train.init_from=tiny@4", "train.optimizer=adamw"], local=True
    )
    assert curve(other.folder)[:5] == curve(unbroken.folder)[:5]
    assert curve(other.folder)[5] != curve(unbroken.folder)[5]
    with pytest.raises(UserError, match=r"no checkpoint of step 5\. It has those of 4, 8"):
        rayapp.train(recipe, ["name=none", "train.init_from=tiny@5"], local=True)


def test_checkpoints_by_the_clock(recipe):
    result = rayapp.train(
        recipe,
        ["train.checkpoint_every=null", "train.checkpoint_minutes=1e-9", "train.keep_checkpoints=all"],
        local=True,
    )
    assert len(list(Path(result.folder, "checkpoints").iterdir())) >= 11


def test_a_run_from_a_later_release_is_not_misread(recipe, interrupted):
    state = json.loads((interrupted / "run.json").read_text())
    (interrupted / "run.json").write_text(json.dumps(state | {"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        rayapp.train(recipe, local=True)


def test_a_new_source_may_not_train_on_what_the_run_holds_out(recipe, interrupted, tmp_path):
    later = {"path": [tmp_path / "a.jsonl", tmp_path / "b.txt"], "weight": {0: 0, 8: 1}}
    with pytest.raises(UserError, match="would train on what the other holds out"):
        rayapp.train(recipe, {"data.sources.c": later}, local=True)


def test_an_unweighted_run_takes_a_new_source_and_needs_its_tokenizer_folder_no_more(
    recipe, tmp_path, unbroken
):
    shutil.copytree(f"{unbroken.folder}/model", tmp_path / "vocabulary")
    first = {
        "tokenizer": tmp_path / "vocabulary",
        "data.sources": {"a": tmp_path / "a.jsonl"},
        "train.warmup_steps": 0,
        "train.final_learning_rate_fraction": 1,
    }
    rayapp.train(recipe, first, local=True)
    shutil.rmtree(tmp_path / "vocabulary")
    later = {"train.steps": 13, "data.sources.b": {"path": tmp_path / "b.txt", "weight": {0: 0, 12: 1}}}
    assert set(rayapp.train(recipe, first | later, local=True).validation_loss_by_source) == {"a", "b"}


def test_a_branch_in_another_storage_keeps_the_trained_tokenizer(recipe, tmp_path, unbroken):
    overrides = {"train.init_from": f"{unbroken.folder}@8", "data.sources": {"c": tmp_path / "b.txt"}}
    tokenizers = [
        Path(run.folder, "model/tokenizer.json")
        for run in (rayapp.train(recipe, overrides, local=True), unbroken)
    ]
    assert tokenizers[0].read_bytes() == tokenizers[1].read_bytes()


def test_a_tuned_model_resumes_without_reading_its_base_again(recipe, tmp_path, unbroken):
    base = Path(shutil.copytree(f"{unbroken.folder}/model", tmp_path / "base"))
    (base / "generation_config.json").write_text('{"max_new_tokens": 7}')
    overrides = {"model": {"pretrained": base}, "tokenizer": None}
    run = Path(rayapp.train(recipe, overrides, local=True).folder)
    exported = {file.name: file.read_bytes() for file in (run / "model").iterdir()}
    for folder in ("model", next(run.glob("checkpoints/step-00000012-*"))):
        shutil.rmtree(run / folder)
    (run / "summary.json").unlink()
    (base / "model.safetensors").write_bytes(b"")
    rayapp.train(recipe, overrides, local=True)
    assert exported == {file.name: file.read_bytes() for file in (run / "model").iterdir()}

"""What is rebuilt after damage, and what is refused. tests/test_damage.py goes through every kind of file."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors import SafetensorError
from typer.testing import CliRunner

import rayapp
from rayapp import UserError, storage
from rayapp.cli.commands import app
from rayapp.data.order.batches import BatchReader
from rayapp.data.prepare import tasks
from rayapp.data.shards import shard_file
from tests.chats import chat_recipe, pairs, write_records
from tests.helpers import ROOT, curve, metrics

STORED = ROOT / "tests/stored"


def flip(file, place=-1):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("place", ["local", "s3"])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_input_that_is_overwritten_while_it_is_tokenized_leaves_no_shard(
    recipe, tmp_path, monkeypatch, request, place, moment
):
    folder = request.getfixturevalue("s3").new_bucket() if place == "s3" else str(tmp_path)
    uri, first, second = f"{folder}/c.txt", b"the cat sees a dog " * 50, b"the dog sees a cat " * 50
    overrides = {"data.sources": {"c": uri}}
    storage.write_bytes(uri, first)
    expected = rayapp.peek(recipe, overrides | {"storage": tmp_path / "other"}, local=True)
    owner, name = (tasks, "with_fastest") if moment == "before" else (tasks, "_delimit")
    real = getattr(owner, name)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"c\.txt changed while it was read"):
        patch.setattr(owner, name, lambda *arguments: storage.write_bytes(uri, second) or real(*arguments))
        rayapp.prepare(recipe, overrides, local=True)
    assert not list(tmp_path.glob("runs/tokens/*.shard"))
    storage.write_bytes(uri, first)
    assert rayapp.peek(recipe, overrides, local=True) == expected


def test_another_nodes_copy_of_the_input_is_no_change(recipe, tmp_path, monkeypatch):
    real = tasks.with_fastest
    monkeypatch.setattr(
        tasks,
        "with_fastest",
        lambda *arguments: os.utime(tmp_path / "b.txt", (1, 1)) or real(*arguments),
    )
    assert rayapp.prepare(recipe, local=True)["b"].shards == 1


@pytest.mark.parametrize("input_left", [True, False])
def test_a_shard_that_is_deleted_in_the_middle_of_a_run(
    recipe, tmp_path, unbroken, monkeypatch, capsys, input_left
):
    read, doomed = BatchReader.read_steps, [] if input_left else [tmp_path / "a.jsonl"]
    rayapp.prepare(recipe, local=True)
    doomed.append(max(tmp_path.glob("runs/tokens/*.shard"), key=lambda file: file.stat().st_size))
    shard = doomed[-1]

    def deleting(self, steps, **options):
        while 10 in steps and doomed:
            doomed.pop().unlink()
        return read(self, steps, **options)

    monkeypatch.setattr("rayapp.training.main._MAX_STEPS_PER_READ", 1)
    monkeypatch.setattr(BatchReader, "read_steps", deleting)
    if input_left:
        assert curve(rayapp.train(recipe, local=True).folder) == curve(unbroken.folder)
        assert f"{shard} is missing. Rebuilding it." in capsys.readouterr().err
    else:
        with pytest.raises(UserError, match=rf"{shard} is missing or damaged, .*a\.jsonl matches no file"):
            rayapp.train(recipe, local=True)


@pytest.mark.parametrize("deleted_at", [[6, 11], [6, 6]])
def test_a_shard_is_rebuilt_again_if_the_run_has_saved_since(
    recipe, tmp_path, unbroken, monkeypatch, deleted_at
):
    read, due = BatchReader.read_steps, list(deleted_at)

    def deleting(self, steps, **options):
        if due and due[0] in steps:
            due.pop(0)
            max(tmp_path.glob("runs/tokens/*.shard"), key=lambda file: file.stat().st_size).unlink()
        return read(self, steps, **options)

    monkeypatch.setattr("rayapp.training.main._MAX_STEPS_PER_READ", 1)
    monkeypatch.setattr(BatchReader, "read_steps", deleting)
    if deleted_at[1] > deleted_at[0]:
        assert curve(rayapp.train(recipe, local=True).folder) == curve(unbroken.folder)
    else:
        with pytest.raises(UserError, match="again to have it rebuilt"):
            rayapp.train(recipe, local=True)
    assert not due


@pytest.mark.parametrize("same_tokens", [True, False])
def test_new_rules_rebuild_a_shard_only_if_it_comes_out_the_same(
    tmp_path, chat_model, monkeypatch, same_tokens
):
    recipe = chat_recipe(tmp_path, chat_model, pairs(8))
    rayapp.train(recipe, local=True)
    (shard,) = tmp_path.glob("runs/tokens/*.shard")
    content, encode = shard.read_bytes(), tasks.ExampleTokenizer.encode
    shard.unlink()

    def with_another_last_token(*arguments):
        words, table = encode(*arguments)
        return words[:-4] + bytes([words[-4] ^ 1]) + words[-3:], table

    monkeypatch.setattr(tasks, "RULES", tasks.RULES + 1)
    if same_tokens:
        rayapp.prepare(recipe, local=True)
    else:
        monkeypatch.setattr(tasks.ExampleTokenizer, "encode", with_another_last_token)
        with pytest.raises(UserError, match="cannot be rebuilt"):
            rayapp.prepare(recipe, local=True)
    assert [one.read_bytes() for one in tmp_path.glob("runs/tokens/*.shard")] == [content] * same_tokens
    rayapp.prepare(recipe, ["name=new"], local=True)
    assert len(set(tmp_path.glob("runs/tokens/*.shard")) - {shard}) == 1


def test_examples_without_a_checksum_are_not_rebuilt(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "examples-1", tmp_path / "copy"))
    for shard in Path("runs/tokens").glob("*.shard"):
        shard.unlink()
    write_records(Path("pairs.jsonl"), pairs(8))
    with pytest.raises(UserError, match="an earlier release made it"):
        rayapp.train("runs/sft/recipe.yaml", local=True)
    assert not list(Path("runs/tokens").glob("*.shard"))


@pytest.mark.parametrize("same_input", [True, False])
def test_text_without_a_checksum_is_rebuilt_only_from_the_same_input(tmp_path, monkeypatch, same_input):
    monkeypatch.chdir(shutil.copytree(STORED / "indexed-1", tmp_path / "copy"))
    before = {shard: shard.read_bytes() for shard in Path("runs/tokens").glob("*.shard")}
    for shard in before:
        shard.write_bytes(before[shard][:50])
    if same_input:
        rayapp.prepare("runs/perturbed/recipe.yaml", local=True)
        assert {shard: shard.read_bytes() for shard in Path("runs/tokens").glob("*.shard")} == before
    else:
        Path("lines.txt").write_text("".join(reversed(Path("lines.txt").read_text().splitlines(True))))
        with pytest.raises(UserError, match="cannot be rebuilt"):
            rayapp.prepare("runs/perturbed/recipe.yaml", local=True)


def test_an_impossible_token_in_examples_without_a_checksum(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "examples-1", tmp_path / "copy"))
    for shard in Path("runs/tokens").glob("*.shard"):
        words = shard_file.read_footer(str(shard)).tokens
        shard.write_bytes(b"\x01\x00\x01\x00" * words + shard.read_bytes()[4 * words :])
    with pytest.raises(UserError, match=r"\.shard is missing or damaged"):
        rayapp.train("runs/sft/recipe.yaml", local=True)


def test_a_changed_step_in_a_marker_without_a_checksum(old):
    (marker,) = old.glob("checkpoints/*/checkpoint.json")
    marker.write_text(marker.read_text().replace('"step": 4', '"step": 5'))
    with pytest.raises(UserError, match=r"checkpoint\.json is damaged"):
        rayapp.train(old / "recipe.yaml", local=True)


def test_metrics_without_checksums(old):
    segment, merged = old / "metrics/0000000001.jsonl", (old / "metrics.jsonl").read_bytes()
    segment.write_text(segment.read_text().replace('"loss": ', '"loss": 1', 1))
    with pytest.raises(UserError, match="differ on step 1"):
        rayapp.train(old / "recipe.yaml", local=True)
    assert (old / "metrics.jsonl").read_bytes() == merged
    segment.unlink()
    rayapp.train(old / "recipe.yaml", local=True)
    assert (old / "metrics.jsonl").read_bytes().startswith(segment.read_bytes())
    assert metrics(old, "step", "batch_hash") == metrics("expected", "step", "batch_hash")


def test_metrics_with_no_intact_copy_can_be_given_up(recipe, interrupted):
    (interrupted / "metrics/0000000001.jsonl").unlink()
    flip(interrupted / "metrics.jsonl", 30)
    merged = (interrupted / "metrics.jsonl").read_bytes()
    with pytest.raises(UserError, match=r"no intact copy of steps 1 to 4 .*0000000001\.lost"):
        rayapp.train(recipe, local=True)
    assert (interrupted / "metrics.jsonl").read_bytes() == merged
    (interrupted / "metrics/0000000001.lost").touch()
    rayapp.train(recipe, local=True)
    assert metrics(interrupted, "step") == [(step,) for step in range(5, 13)]
    assert rayapp.verify(interrupted).ok


def test_a_finished_runs_metrics_are_rebuilt_from_either_copy(recipe, finished):
    merged = (finished / "metrics.jsonl").read_bytes()
    for remove, name in ((shutil.rmtree, "metrics"), (Path.unlink, "metrics.jsonl")):
        remove(finished / name)
        assert not rayapp.verify(finished).ok
        rayapp.train(recipe, local=True)
        assert (finished / "metrics.jsonl").read_bytes() == merged
        assert rayapp.verify(finished).ok


def test_a_finished_runs_model_is_exported_again_while_there_is_a_checkpoint(recipe, finished):
    weights = finished / "model/model.safetensors"
    content = weights.read_bytes()
    shutil.rmtree(finished / "model")
    with pytest.raises(UserError, match="model is missing"):
        rayapp.generate(finished)
    rayapp.train(recipe, local=True)
    flip(weights)
    rayapp.train(recipe, local=True)
    assert weights.read_bytes() == content != (finished / "model.damaged/model.safetensors").read_bytes()
    shutil.rmtree(finished / "checkpoints")
    flip(weights)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*cannot be exported again"):
        rayapp.train(recipe, local=True)


def test_a_finished_run_is_exported_again_in_another_type(recipe, finished):
    rayapp.train(recipe, ["export.dtype=bfloat16"], local=True)
    assert json.loads((finished / "model/config.json").read_text())["dtype"] == "bfloat16"
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(UserError, match=r"another export\.dtype"):
        rayapp.train(recipe, local=True)


def test_a_model_without_a_manifest_is_checked_for_its_form(recipe, finished):
    weights = finished / "model/model.safetensors"
    content = weights.read_bytes()
    (finished / "model" / storage.MANIFEST).unlink()
    assert "Only the form of" in rayapp.verify(finished).warnings[0]
    weights.write_bytes(content[:-4])
    rayapp.train(recipe, local=True)
    assert weights.read_bytes() == content


def test_an_edited_setting_is_a_warning_and_is_kept(recipe, finished, caplog):
    settings = finished / "model/generation_config.json"
    settings.write_text(edited := json.dumps(json.loads(settings.read_text()) | {"max_new_tokens": 7}))
    (finished / "model/notes.txt").write_text("mine")
    rayapp.train(recipe, local=True)
    rayapp.generate(finished, max_new_tokens=1)
    assert settings.read_text() == edited
    assert f"{settings} has been edited" in caplog.text
    found = rayapp.verify(finished)
    assert (found.ok, found.warnings) == (True, [f"{settings} has been edited since rayapp wrote it."])


def test_verify_names_each_damaged_file_and_changes_nothing(finished, tmp_path):
    assert CliRunner().invoke(app, ["verify", str(finished)]).output == f"No damage found in {finished}.\n"
    damaged = [next(tmp_path.glob("runs/tokens/*.shard")), next(finished.glob("checkpoints/*/*.safetensors"))]
    for file in damaged:
        flip(file, 2000)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    error = CliRunner().invoke(app, ["verify", str(finished)]).exception
    assert isinstance(error, UserError)
    assert {line.partition(" is damaged")[0] for line in str(error).splitlines()[:-1]} == set(
        map(str, damaged)
    )
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}


def test_a_copy_of_another_file_is_no_edit(finished):
    shutil.copy(finished / "model/config.json", finished / "model/generation_config.json")
    with pytest.raises(UserError, match="a copy of another file"):
        rayapp.generate(finished)


def test_verify_of_something_else(tmp_path):
    with pytest.raises(UserError, match="is not the folder of a run"):
        rayapp.verify(tmp_path)


def test_quantizing_onto_a_full_disk(unbroken, tmp_path, monkeypatch):
    from rayapp.models import quantizing

    def write(*arguments):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(quantizing.Int8Converter, "write", write)
    with pytest.raises(UserError, match=rf"No space left on device: '{tmp_path}/int8'\. Make room"):
        rayapp.quantize(unbroken.folder, tmp_path / "int8")
    assert not list(tmp_path.iterdir())

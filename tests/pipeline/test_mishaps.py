"""Moved folders, files of other runs, edits and damage together, in new runs and in those without checksums."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError, storage
from rayapp.runs.checkpoints import DamagedCheckpoint, read_marker
from rayapp.runs.metrics import MetricsLog
from tests import tables
from tests.helpers import curve, jsonl, metrics, rates, sentences

TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }}{% endfor %}{{ eos_token }}"


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def test_export_takes_no_earlier_checkpoint_for_a_damaged_model(finished, tmp_path):
    weights = (finished / "model/model.safetensors").read_bytes()
    cut(finished / "model/model.safetensors")
    rayapp.export(finished, tmp_path / "last")
    assert (tmp_path / "last/model.safetensors").read_bytes() == weights
    (max(finished.glob("checkpoints/*")) / "checkpoint.json").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*cannot be exported again"):
        rayapp.export(finished, tmp_path / "earlier")
    rayapp.export(finished, tmp_path / "earlier", step=8)


def test_a_summary_of_another_run_is_refused(recipe, finished):
    other = rayapp.train(recipe, ["name=other", "train.learning_rate=0.01"], local=True)
    expected = rayapp.train(recipe, local=True)
    shutil.copy(Path(other.folder, "summary.json"), finished)
    assert "another run.json" in rayapp.verify(finished).problems[0]
    with pytest.raises(UserError, match=r"summary\.json .* another run\.json"):
        rayapp.train(recipe, local=True)
    (finished / "summary.json").unlink()
    assert "summary.json is missing" in rayapp.verify(finished).warnings[0]
    assert rayapp.train(recipe, local=True) == expected


def test_a_run_that_lost_its_checkpoints_does_not_restart_on_other_input(recipe, interrupted, tmp_path):
    before, text = curve(interrupted), (tmp_path / "a.jsonl").read_bytes()
    for marker in interrupted.glob("checkpoints/*/checkpoint.json"):
        marker.unlink()
    (tmp_path / "a.jsonl").write_text(jsonl(sentences(200, seed=5)), "utf-8")
    with pytest.raises(UserError, match=r"checkpoint\.json is missing.*no longer gives the shards"):
        rayapp.train(recipe, local=True)
    assert curve(interrupted) == before
    (tmp_path / "a.jsonl").write_bytes(text)
    assert curve(rayapp.train(recipe, local=True).folder) == before


def test_a_run_goes_on_alone_under_another_name_after_a_power_cut(recipe, interrupted, tmp_path, unbroken):
    moved = Path(shutil.move(interrupted, tmp_path / "elsewhere/renamed"))
    for file in max(moved.glob("checkpoints/*")).iterdir():
        file.write_bytes(b"")
    rayapp.train(recipe, {"storage": moved.parent, "name": moved.name}, local=True)
    assert curve(moved) == curve(unbroken.folder)
    assert rayapp.verify(moved).ok


def test_a_compressed_file_that_is_replaced_at_the_same_size_and_time(recipe, tmp_path):
    file, seen = tmp_path / "c.txt.gz", []
    for word in ("cat", "dog"):
        file.write_bytes(gzip.compress(f"the {word} sees ".encode() * 500, compresslevel=0, mtime=0))
        os.utime(file, (1, 1))
        seen.append(rayapp.peek(recipe, {"data.sources": {"c": str(file)}}, local=True).rows[0].text)
    assert ["cat" in text for text in seen] == [True, False]


def test_metrics_that_are_deleted_in_the_middle_of_a_run(recipe, tmp_path, monkeypatch, unbroken):
    add = MetricsLog.add

    def add_and_delete(log, record):
        add(log, record)
        if record["step"] == 6:
            (tmp_path / "runs/tiny/metrics.jsonl").unlink()

    monkeypatch.setattr(MetricsLog, "add", add_and_delete)
    assert curve(rayapp.train(recipe, local=True).folder) == curve(unbroken.folder)


def test_an_edit_is_kept_when_the_model_is_written_again(recipe, finished):
    settings = finished / "model/generation_config.json"
    settings.write_text(edited := json.dumps(json.loads(settings.read_text()) | {"max_new_tokens": 7}))
    cut(finished / "summary.json")
    rayapp.train(recipe, local=True)
    assert (finished / "model.edited/generation_config.json").read_text() == edited


def test_a_model_may_be_saved_again_in_place(finished):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for loader in (AutoModelForCausalLM, AutoTokenizer):
        loader.from_pretrained(finished / "model").save_pretrained(finished / "model")
    assert rayapp.verify(finished).problems == []


def test_a_users_own_files_in_a_model_without_checksums(recipe, finished):
    (finished / "model" / storage.MANIFEST).unlink()
    (finished / "model/results.json").write_text("{}\n{}\n")
    (finished / "model/._config.json").write_bytes(b"\0\5\xff")
    assert rayapp.verify(finished).ok
    rayapp.train(recipe, local=True)
    assert not (finished / "model.damaged").exists()


@pytest.mark.parametrize(
    ("text", "is_edit"),
    [
        pytest.param("{{ messages[-1].content }}", True, id="shorter"),
        pytest.param(TEMPLATE + "{{ '<think>' }}", True, id="longer"),
        pytest.param(TEMPLATE + "\n", True, id="newline"),
        pytest.param(TEMPLATE.removesuffix("{{ eos_token }}"), False, id="cut"),
        pytest.param(TEMPLATE + "garbage", False, id="followed"),
        pytest.param(TEMPLATE * 2, False, id="repeated"),
        pytest.param("garbage" * 50, False, id="replaced"),
        pytest.param("", False, id="empty"),
    ],
)
def test_a_changed_template(tmp_path, text, is_edit):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    storage.write_manifest(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(text)
    found = rayapp.verify(tmp_path)
    assert (found.ok, bool(found.warnings)) == (is_edit, is_edit)


@pytest.mark.parametrize("content", ['{"format": 1}', "[" * 100_000], ids=["bare", "nested"])
def test_json_of_another_shape_is_damage(unbroken, tmp_path, content):
    run = shutil.copytree(Path(unbroken.folder).parent, tmp_path / "runs") / "tiny"
    for name in ("metrics/0000000001.json", "starts.jsonl", "model/rayapp_checksums.json"):
        (run / name).write_text(content + "\n")
    assert len(rayapp.verify(run).problems) == 3


def test_a_damaged_int8_model_is_found_without_its_record_and_kept(recipe):
    run = Path(rayapp.train(recipe, ["quantize=true"], local=True).folder)
    (run / "stages.json").unlink()
    cut(run / "quantized/model.safetensors")
    assert "quantized/model.safetensors is damaged" in rayapp.verify(run).problems[0]
    rayapp.train(recipe, ["quantize=true"], local=True)
    assert rayapp.verify(run).ok
    assert (run / "quantized.damaged/model.safetensors").exists()


def test_a_sweep_tells_of_its_best_models_loss(recipe):
    overrides = [rates(0.01, 0.001), "train.steps=4"]
    shutil.rmtree(Path(rayapp.sweep(recipe, overrides, local=True).best.folder, "model"))
    assert any("model is missing" in one for one in rayapp.sweep(recipe, overrides, local=True).warnings)


def test_a_table_model_without_checksums_is_checked_for_its_form(tmp_path):
    config = tables.config_of(["x:number"], ["label:category"], trainer={"epochs": 1})
    model = tables.trained(tmp_path, config, verb="train") / "model"
    (model / storage.MANIFEST).unlink()
    assert rayapp.verify(model).ok
    cut(model / "model_weights.safetensors")
    assert "not as long as its header says" in rayapp.verify(model).problems[0]


@pytest.mark.parametrize(
    "change",
    [
        ('"float32"', '"float36"'),
        ('"dtype"', '"ztype"'),
        ('"offsets": [0', '"offsets": [1'),
        ("offsets", "offsetz"),
    ],
    ids=["type", "type-key", "offset", "offset-key"],
)
def test_a_changed_tensor_in_a_marker_without_a_checksum(old, change):
    marker = max(old.glob("checkpoints/*/checkpoint.json")).absolute()
    read_marker(str(marker.parent))
    marker.write_text(marker.read_text().replace(*change, 1))
    with pytest.raises(DamagedCheckpoint):
        read_marker(str(marker.parent))


@pytest.mark.parametrize("damage", ["count", "swapped"])
def test_a_shard_without_a_checksum_must_have_the_counts_of_its_run(old, damage):
    if damage == "count":
        state = json.loads((old / "run.json").read_text())
        state["corpus"]["sources"]["a"]["train"][0]["tokens"] -= 100
        (old / "run.json").write_text(json.dumps(state))
    else:
        small, *_, large = sorted(Path("runs/tokens").glob("*.shard"), key=os.path.getsize)
        shutil.copy(large, small)
    before = metrics(old)
    with pytest.raises(UserError, match="no longer holds the shards"):
        rayapp.train(old / "recipe.yaml", local=True)
    assert metrics(old) == before

import json
import math
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayapp import UserError
from rayapp.errors import Stopped
from rayapp.training.trainer import Trainer
from tests import tables
from tests.tables import config_of, ludwig, predictions, rows_of, statistics, stored, write_csv


def trained(folder, config, *flags, rows=39, data=None, **options):
    """On a small table, which has each of its three prompts equally often."""
    data = data or write_csv(folder / "data.csv", rows_of(rows))
    return tables.trained(folder, config, *flags, data=data, **options)


def llm(model, trainer, **sections):
    prompt = {"template": "{__task__} {colour}: ", "task": "Say"}
    return config_of(
        ["prompt:text"],
        ["phrase:text"],
        model_type="llm",
        base_model=str(model),
        prompt=prompt,
        trainer=trainer,
        **sections,
    )


def tuning(**keys):
    return {"type": "finetune", "batch_size": 8, "learning_rate": 0.01} | keys


def loss_by_transformers(model, tokenizer, rows):
    total = count = 0
    for row in rows:
        prompt = tokenizer.encode(f"Say {row['colour']}:")
        target = [*tokenizer.encode(f" {row['phrase']}", add_special_tokens=False), tokenizer.eos_token_id]
        loss = model(
            torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])
        ).loss
        total, count = total + loss.item() * len(target), count + len(target)
    return total / count


def test_fine_tuning_learns_the_targets(tmp_path, chat_model):
    run = trained(tmp_path, llm(chat_model, tuning(epochs=6, batch_size=6)), rows=81)
    curves, test = statistics(run)
    assert test["phrase"]["sequence_accuracy"] == test["phrase"]["token_accuracy"] == 1
    assert all(
        len(curves[split]["phrase"]["next_token_perplexity"]) == 6
        for split in ("training", "validation", "test")
    )
    assert test["phrase"]["loss"] == pytest.approx(min(curves["test"]["phrase"]["loss"]), abs=2e-3)

    copy, data = (
        shutil.move(run / "model", tmp_path / "copy"),
        write_csv(tmp_path / "new.csv", [{"colour": "dark blue"}, {"colour": "red"}]),
    )
    assert AutoModelForCausalLM.from_pretrained(copy / "model_weights")
    ludwig("predict", "-m", copy, "--dataset", data, "-gc", '{"do_sample": false, "num_beams": 2}')
    assert predictions(tmp_path / "results")["phrase_response"].tolist() == ["very dark blue", "very red"]
    ludwig("predict", "-m", copy, "--dataset", data, "-gc", '{"max_new_tokens": 1}')
    assert list(map(len, predictions(tmp_path / "results")["phrase_predictions"])) == [1, 1]


def test_lora_is_saved_for_peft_and_resumes_to_the_same_statistics(tmp_path, chat_model, capsys):
    config = llm(
        chat_model,
        tuning(epochs=2),
        adapter={"type": "lora", "r": 4, "target_modules": ["v_proj"]},
        generation={"max_new_tokens": 3},
    )
    whole = trained(tmp_path, config, "-es", "full", name="whole")
    adapter = whole / "model" / "model_weights"
    saved = json.loads((adapter / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["lora_dropout"]) == (4, 8, 0.05)
    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(chat_model),
        AutoTokenizer.from_pretrained(chat_model),
    )
    before = loss_by_transformers(base, tokenizer, rows_of(3))
    after = loss_by_transformers(PeftModel.from_pretrained(base, adapter), tokenizer, rows_of(3))
    assert (
        stored(whole, "test_statistics")["phrase"]["loss"] == pytest.approx(after, abs=1e-4)
        and after < before - 0.01
    )

    first = trained(tmp_path, config | {"trainer": tuning(epochs=1)}, verb="train")
    run = shutil.move(first, tmp_path / "moved")
    assert not any(b"very red" in one.read_bytes() for one in run.rglob("*") if one.is_file())
    trained(tmp_path, config, "-mrp", run, "-es", "full")
    assert statistics(run) == statistics(whole)
    capsys.readouterr()
    ludwig("collect_summary", "-m", run / "model")
    assert (
        "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"
        in capsys.readouterr().out.splitlines()
    )


def test_a_run_that_began_from_anothers_weights_resumes(tmp_path, chat_model):
    data, brief = write_csv(tmp_path / "d.csv", rows_of(21)), {"generation": {"max_new_tokens": 2}}
    short, long = (llm(chat_model, tuning(epochs=epochs), **brief) for epochs in (1, 2))
    first = trained(tmp_path, short, data=data, name="first")
    whole = trained(tmp_path, long, "-mlp", first, data=data, name="whole")
    run = trained(tmp_path, short, "-mlp", first, data=data)
    assert statistics(trained(tmp_path, long, "-mrp", run, data=data)) == statistics(whole)
    with pytest.raises(UserError, match=r"needs trainer.type finetune"):
        trained(tmp_path, llm(chat_model, {}), "-mlp", first, data=data)


def test_a_stop_within_the_first_epoch_can_be_resumed(tmp_path, chat_model, monkeypatch):
    config, step = llm(chat_model, tuning(epochs=1), generation={"max_new_tokens": 2}), Trainer.step
    whole = trained(tmp_path, config, name="whole")
    with (
        monkeypatch.context() as patch,
        pytest.raises(Stopped, match=r"first epoch. To go on, add --model_res"),
    ):
        patch.setattr(
            Trainer,
            "step",
            lambda self, at, *rest: (at == 3 and signal.raise_signal(2)) or step(self, at, *rest),
        )
        trained(tmp_path, config)
    assert statistics(trained(tmp_path, config, "-mrp", tmp_path / "one_run")) == statistics(whole)


def test_a_long_prompt_loses_its_beginning_in_training_as_in_answering(tmp_path, chat_model):
    config = llm(
        chat_model,
        tuning(epochs=6, batch_size=6),
        preprocessing={"global_max_sequence_length": 30},
        generation={"max_new_tokens": 1_000_000, "do_sample": False},
    )
    config["prompt"]["task"] = "Say " * 100
    curves, test = statistics(trained(tmp_path, config, rows=81))
    assert curves["test"]["phrase"]["loss"][-1] < 0.05 and test["phrase"]["loss"] < 0.2


def test_early_stopping_keeps_the_best_epochs_weights(tmp_path, chat_model):
    rows = [
        row
        | {"split": min(number // 24, 1) + (number > 28), "phrase": "very red" if number < 24 else "zq xj"}
        for number, row in enumerate(rows_of(34))
    ]
    config = llm(
        chat_model,
        tuning(epochs=30, early_stop=2),
        preprocessing={"split": {"type": "fixed"}},
        generation={"max_new_tokens": 2},
    )
    curves, test = statistics(
        trained(tmp_path, config, "-es", "validation", data=write_csv(tmp_path / "d.csv", rows))
    )
    losses = curves["validation"]["phrase"]["loss"]
    assert len(losses) == losses.index(min(losses)) + 3 < 30
    assert test["phrase"]["loss"] == pytest.approx(min(losses), abs=0.02) and losses[-1] > min(losses) + 0.1


def test_by_default_the_base_model_is_only_evaluated(tmp_path, chat_model):
    data = write_csv(tmp_path / "d.csv", rows_of(21))
    run = trained(tmp_path, llm(chat_model, {}, generation={"max_new_tokens": 2}), "-es", "full", data=data)
    curves, test = statistics(run)
    expected = loss_by_transformers(
        AutoModelForCausalLM.from_pretrained(chat_model),
        AutoTokenizer.from_pretrained(chat_model),
        rows_of(3),
    )
    assert test["phrase"]["next_token_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert (
        len(curves["validation"]["combined"]["loss"]) == 1 and not (run / "model" / "model_weights").exists()
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{absent}", "no column 'absent'"),
        ("{colour.__class__}", "no column 'colour.__class__'"),
        ("{colour!r}", "not supported"),
        ("a { b", "brace twice"),
    ],
)
def test_a_placeholder_is_a_columns_name_and_nothing_else(tmp_path, chat_model, template, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, llm(chat_model, {}) | {"prompt": {"template": template}})


def test_no_note_advises_a_recipes_keys(tmp_path, chat_model, capsys):
    config = llm(chat_model, tuning(epochs=1)) | {"prompt": {"template": "<|im_start|>{colour}: "}}
    trained(tmp_path, config, data=write_csv("t.csv", rows_of(20)))
    said = "".join(capsys.readouterr())
    assert "look already rendered" in said
    assert not [words for words in ("plain strings", "data.special_tokens") if words in said]

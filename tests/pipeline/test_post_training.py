"""Whole runs of each objective: what they learn, store and export."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

import rayapp
from rayapp.objectives.sequences import SequenceObjective
from tests.chats import (
    END,
    SIMPLE,
    assistant,
    chat_recipe,
    make_model,
    pairs,
    refused,
    shared_data,
    user,
    write_records,
)
from tests.helpers import GPT2, LLAMA, ROOT, curve, environment, metrics, rates

LORA = {"model.lora": {"rank": 4, "alpha": 12}}
HELD_OUT = {"data.split": "75,25", "train.batch_size": 8}
EXPERTS = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 1, "num_local_experts": 2}


def train(recipe, overrides=None):
    return rayapp.train(recipe, overrides or {}, local=True)


def interrupt(run, last_kept):
    for checkpoint in Path(run).glob("checkpoints/step-*"):
        if int(checkpoint.name.split("-")[1]) > last_kept:
            shutil.rmtree(checkpoint)
    Path(run, "summary.json").unlink()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model that has borrowed a template, and learnt to answer `yes` and stop."""
    folder = tmp_path_factory.mktemp("tuned")
    chats = [
        {"messages": [*pair["prompt"], assistant("yes")] * (1 + n % 2)} for n, pair in enumerate(pairs(40))
    ]
    recipe = chat_recipe(folder, make_model(folder / "base", template=None), chats)
    return train(
        recipe, {"data.chat_template": "chatml", "train.steps": 40, "train.learning_rate": 1e-2}
    ).folder


@pytest.fixture(scope="module")
def judge(tmp_path_factory, chat_model):
    recipe = chat_recipe(tmp_path_factory.mktemp("judge"), chat_model, pairs(80), "reward")
    return train(recipe, HELD_OUT | {"train.epochs": 8, "train.learning_rate": 3e-3})


def test_the_export_carries_the_template_and_stops(tuned):
    tokenizer, model = (
        kind.from_pretrained(f"{tuned}/model") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    assert GenerationConfig.from_pretrained(f"{tuned}/model").eos_token_id == [2, 0]
    inputs = tokenizer.apply_chat_template([user("the cat")], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == f"yes{END}"


def test_generate_chats(forking, tuned):
    assert rayapp.generate(tuned, "a dog", temperature=0) == "yes"
    assert (
        rayapp.generate(tuned, [user("a"), assistant("yes"), user("b")], temperature=0, system="s") == "yes"
    )
    with refused("is not a text to continue"):
        rayapp.generate(tuned, [user("a")], chat=False)
    with refused("has no chat template"):
        rayapp.generate(Path(tuned).parent.parent / "base", [user("a")])
    command = [sys.executable, "-m", "rayapp", "generate", tuned, "--temperature", "0"]
    variables = environment(**forking)
    done = subprocess.run(command, input="cat\n\ndog\n", capture_output=True, text=True, env=variables)
    assert done.stdout == "yes\nyes\n", done.stderr


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_are_learnt_from_a_run(tmp_path, tuned, objective):
    run = train(
        chat_recipe(tmp_path, tuned, pairs(80), objective),
        HELD_OUT | LORA | {"train.epochs": 5, "train.learning_rate": 5e-3},
    )
    first, *_, last = metrics(run.folder)
    assert first["loss"] == pytest.approx({"dpo": 0.693147, "kto": 0.5}[objective], abs=1e-5)
    assert run.validation_metrics["margin"] == last["validation_margin"] > 0.05
    assert run.validation_metrics["accuracy"] > (0.85 if objective == "dpo" else 0.6)
    assert (Path(run.folder) / "model/chat_template.jinja").exists()
    assert objective == "dpo" or run.validation_metrics["pair_accuracy"] > 0.85


def test_a_reward_model_scores_alike_in_transformers(tmp_path, judge):
    assert judge.validation_metrics["accuracy"] > 0.85
    folder, pair = f"{judge.folder}/model", pairs(1, seed=5)[0]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForSequenceClassification.from_pretrained(folder),
    )
    scores = [
        model(**tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_tensors="pt")).logits.item()
        for side in ("chosen", "rejected")
    ]
    (line,) = metrics(train(chat_recipe(tmp_path, judge.folder, [pair], "reward")).folder)
    assert [line["chosen_reward"], line["rejected_reward"]] == pytest.approx(scores, abs=1e-5)
    with refused("is a reward model"):
        rayapp.generate(judge.folder)
    with refused("is a reward model"):
        train(chat_recipe(tmp_path, judge.folder, [pair]), {"name": "other"})


def test_grpo_raises_the_reward_and_logs_samples(tmp_path, chat_model, judge):
    overrides = {
        "train.steps": 60,
        "train.eval_every": 1,
        "train.learning_rate": 1e-2,
        "train.grpo.max_new_tokens": 2,
        "train.grpo.rewards.judged": {"model": judge.folder, "weight": 0.01},
    }
    run = train(chat_recipe(tmp_path, chat_model, pairs(80), "grpo"), HELD_OUT | overrides)
    first, *_, last = metrics(run.folder)
    assert first["validation_reward/early"] < 0.6 and last["validation_reward/early"] > 0.85
    assert last["reward"] == pytest.approx(last["reward/early"] + 0.01 * last["reward/judged"])
    assert first["reward/judged"] != 0
    assert run.validation_loss == pytest.approx(-last["validation_reward"])
    logged = sorted(Path(run.folder).glob("samples/*"))
    assert [int(file.stem[5:]) for file in logged] == [1, *range(10, 61, 10)]
    samples = [json.loads(line) for line in logged[0].read_bytes().splitlines()]
    assert {sample["prompt"] for sample in samples} == {rayapp.peek(f"{run.folder}/recipe.yaml").rows[0].text}
    assert len({sample["completion"] for sample in samples}) == 4


def test_built_in_rewards():
    from rayapp.objectives.reward_functions import Completion, reward_function_of
    from rayapp.recipe.objective_settings import Reward

    facts = {"record": {"answer": "So 3 + 4.\n#### 1,200", "word": 7}}
    completions = [Completion(text, facts) for text in ("It is $1200.00.", " 7\n", "none")]
    for reward, expected in [
        (Reward(numeric_answer="answer"), [1, 0, 0]),
        (Reward(exact_match="word"), [0, 1, 0]),
        (Reward(pattern=r"\d"), [1, 1, 0]),
    ]:
        assert reward_function_of(reward, torch.device("cpu"), torch.float32, False)(completions) == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"function": "own_rewards:absent"}, "Cannot import the reward own_rewards:absent"),
        ({"function": "own_rewards:fails"}, r"raised KeyError at .*own_rewards.py:1"),
        ({"function": "own_rewards:talks"}, "should return a finite number, not 'good'"),
        ({"model": "model"}, "is no reward model"),
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "a", "exact_match": "b"}, "exactly one of"),
    ],
)
def test_a_faulty_reward_is_explained(tmp_path, chat_model, monkeypatch, reward, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    os.symlink(chat_model, "model")
    Path("own_rewards.py").write_text(
        "fails = lambda text, record: record['no']\ntalks = lambda *_: 'good'\n"
    )
    with refused(message):
        train(chat_recipe(tmp_path, chat_model, pairs(4), "grpo"), {"train.grpo.rewards": {"own": reward}})


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "grpo"])
def test_a_resumed_run_repeats_every_bit(tmp_path, objective, lora):
    recipe = chat_recipe(
        tmp_path, make_model(tmp_path / "gpt2", GPT2 | {"n_positions": 96}), pairs(10), objective
    )
    overrides = lora | {"train.steps": 6, "train.checkpoint_every": 2}
    run = train(recipe, overrides).folder
    unbroken, weights = curve(run), Path(run, "model/model.safetensors").read_bytes()
    interrupt(run, 4)
    shutil.rmtree(tmp_path / "runs/tokens")
    train(recipe, overrides)
    assert (curve(run), Path(run, "model/model.safetensors").read_bytes()) == (unbroken, weights)
    assert [json.loads(line)["step"] for line in Path(run, "starts.jsonl").read_text().splitlines()] == [0, 4]


def test_the_reference_scores_each_pair_once_and_lora_needs_no_copy(tmp_path, chat_model, monkeypatch):
    scored, models, log_probs = [], set(), SequenceObjective.log_probs

    def watched(self, passages):
        models.add(id(self.model))
        scored.extend([] if torch.is_grad_enabled() else passages)
        return log_probs(self, passages)

    monkeypatch.setattr(SequenceObjective, "log_probs", watched)
    recipe, overrides = (
        chat_recipe(tmp_path, chat_model, pairs(8), "dpo"),
        LORA | {"train.epochs": 3, "train.checkpoint_every": 2},
    )
    run = train(recipe, overrides).folder
    assert (len(scored), len(models)) == (16, 1)
    interrupt(run, 4)
    train(recipe, overrides)
    assert len(scored) == 16


@pytest.mark.parametrize(
    ("architecture", "objective", "more"),
    [
        (LLAMA, "sft", {"model.lora.targets": ["q_proj", "mlp.down_proj"]}),
        (GPT2, "sft", {"model.lora.embeddings": True}),
        (EXPERTS, "dpo", {"train.optimizer": "muon"}),
        (LLAMA, "reward", {}),
        (LLAMA, "pretrain", {"data.sources.chats.column": "answer", "data.sequence_length": 8}),
    ],
)
def test_the_adapter_in_peft_is_the_merged_model(tmp_path, architecture, objective, more):
    from peft import PeftModel

    base = make_model(tmp_path / "base", architecture)
    overrides = LORA | {"train.steps": 4, "train.learning_rate": 1e-2, "data.sequence_length": 64} | more
    run = Path(train(chat_recipe(tmp_path, base, pairs(12), objective), overrides).folder)
    kind, options = (
        (AutoModelForSequenceClassification, {"num_labels": 1})
        if objective == "reward"
        else (AutoModelForCausalLM, {})
    )
    ids = torch.arange(3, 20)[None]
    merged, before = (
        kind.from_pretrained(folder, **options)(input_ids=ids).logits for folder in (run / "model", base)
    )
    adapted = PeftModel.from_pretrained(kind.from_pretrained(base, **options), run / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 1e-2
    saved = json.loads(next(run.glob("checkpoints/*/checkpoint.json")).read_bytes())["tensors"]
    tied_head = "model.lora.embeddings" in more
    written = load_file(run / "adapter/adapter_model.safetensors")
    assert sum(name.startswith("weights.") for name in saved) + tied_head == len(written)


def test_bfloat16_halves_only_the_frozen_weights(tmp_path, chat_model, monkeypatch):
    from rayapp.training.trainer import Trainer

    kinds, step = set(), Trainer.step

    def watched(self, *arguments):
        kinds.update((weight.requires_grad, weight.dtype) for weight in self.objective.parameters())
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    overrides = LORA | {"train.precision": "bfloat16", "train.steps": 2, "train.grpo.beta": 0.1}
    run = train(chat_recipe(tmp_path, chat_model, pairs(4), "grpo"), overrides)
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}
    assert AutoModelForCausalLM.from_pretrained(f"{run.folder}/model").dtype == torch.float32


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
def test_a_resume_refuses_another_starting_model(tmp_path, lora):
    recipe = chat_recipe(tmp_path, make_model(tmp_path / "base"), pairs(8), "dpo")
    interrupt(train(recipe, lora | {"train.checkpoint_every": 1}).folder, 1)
    make_model(tmp_path / "base", seed=1)
    with refused("no longer has the weights"):
        train(recipe, lora)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora.targets": "query"}, "no linear layer 'query', only down_proj"),
        ({"train.kto.beta": 0.5}, "'kto' has settings, but 'objective' is dpo"),
        ({"model.lora.embeddings": True}, "embeddings must be false"),
        ({"train.objective": "grpo"}, "must hold a prompt besides"),
        ({"train.objective": "pretrain"}, "or train.objective for conversations"),
        ({"model": {"architecture": LLAMA, "lora": True}}, "random weights frozen"),
    ],
)
def test_keys_that_do_not_go_together(tmp_path, chat_model, overrides, message):
    with refused(message):
        train(chat_recipe(tmp_path, chat_model, pairs(4), "dpo"), overrides)


def test_a_sweep_ranks_dpo_trials_and_reports_them(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(40), "dpo")
    lengths = "sweep.parameters.data.sequence_length={grid: [16, 96]}"
    result = rayapp.sweep(
        recipe, ["data.split=80,20", rates(1e-7, 3e-3), lengths, "sweep.scheduler=none"], local=True
    )
    assert result.best.values["train.learning_rate"] == 3e-3
    assert len({trial.steps for trial in result.trials}) == 2
    page = Path(rayapp.report(result.best.folder)).read_text("utf-8")
    assert "assistant" in page and "Validation accuracy" in page


@pytest.mark.parametrize(
    ("objective", "key"), [("kto", "kto.undesirable_weight"), ("grpo", "grpo.rewards.early.weight")]
)
def test_a_key_that_only_scales_the_loss_wins_no_sweep(tmp_path, chat_model, objective, key):
    recipe = chat_recipe(tmp_path, chat_model, pairs(16), objective)
    still = ["data.split=1,1", "train.steps=1", "train.learning_rate=1e-30"]
    result = rayapp.sweep(recipe, [*still, f"sweep.parameters.train.{key}={{grid: [0.5, 2]}}"], local=True)
    assert [trial.status for trial in result.trials] == ["completed"] * 2
    assert result.trials[0].score == result.trials[1].score


def test_a_branch_checks_the_answers_of_its_own_rewards(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, [pair | {"note": "no"} for pair in pairs(4)], "grpo")
    train(recipe)
    branch = {"name": "branch", "train.init_from": "run@1", "train.steps": 2}
    with refused("'note' holds no number"):
        train(recipe, branch | {"train.grpo.rewards": {"own": {"numeric_answer": "note"}}})


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_an_export_keeps_what_the_run_did_not_train(tmp_path, objective):
    base = make_model(tmp_path / "base", LLAMA | {"attention_dropout": 0.1}, "{{ flag }}" + SIMPLE)
    GenerationConfig(eos_token_id=[0, 77]).save_pretrained(base)
    overrides = {
        "train.precision": "bfloat16",
        "train.learning_rate": 1e-30,
        "data.template_arguments.flag": "it's\n",
    }
    folder = Path(train(chat_recipe(tmp_path, base, pairs(4), objective), LORA | overrides).folder, "model")
    before, after = (load_file(Path(one, "model.safetensors")) for one in (base, folder))
    assert all(torch.equal(before[name], after[name]) for name in after.keys() - {"score.weight"})
    assert json.loads((folder / "config.json").read_bytes())["attention_dropout"] == 0.1
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template([user("a")], tokenize=False)
    assert prompt.startswith("it's\n<|im_start|>")
    if objective == "dpo":
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 0, 77]


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward", "grpo"])
def test_shipped_recipes_train(tmp_path, chat_model, name):
    overrides = {
        "storage": str(tmp_path),
        "model.pretrained": chat_model,
        "train.steps": 2,
        "train.epochs": None,
    }
    if name != "grpo":
        overrides["data.sources"] = {"own": write_records(tmp_path / "pairs.jsonl", pairs(20))}
    assert train(ROOT / f"configs/{name}.yaml", overrides).validation_loss is not None


@pytest.mark.parametrize(
    ("name", "objective", "count"),
    [
        ("sft/alpaca_en.json", "sft", 996),
        ("sft/dolly.jsonl", "sft", 1000),
        ("sft/messages_math.jsonl", "sft", 449),
        ("sft/sharegpt_toolcall_en.json", "sft", 300),
        ("preference/dpo_sharegpt_en.json", "dpo", 288),
        ("preference/politeness_pairs.json", "reward", 700),
        ("prompts/gsm8k_train.jsonl", "grpo", 1500),
        ("prompts/gsm8k_test.jsonl", "grpo", 300),
    ],
)
def test_published_data_trains_as_it_stands(tmp_path, chat_model, name, objective, count):
    recipe = chat_recipe(tmp_path, chat_model, shared_data(name), objective)
    recipe["train"] |= {"steps": 1, "batch_size": 2} | (
        {"grpo": {"max_new_tokens": 4}} if objective == "grpo" else {}
    )
    recipe["data"]["sequence_length"] = 2048
    examples = rayapp.plan(recipe, local=True).sources["chats"].examples
    assert examples.kept + sum(examples.dropped.values()) == count
    assert examples.kept > 0.6 * count
    assert train(recipe).tokens > 0

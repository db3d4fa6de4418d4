"""Whole runs of `distill`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

import rayapp
from rayapp.objectives.distill import Distill
from rayapp.runs.model_names import was_pretrained
from rayapp.training.planning import planner
from tests.chats import END, SIMPLE, START, assistant, chat_recipe, make_model, pairs, refused, user
from tests.helpers import GPT2, LLAMA, MIXTRAL, ROOT, assert_same_steps, curve, make_project, metrics

WIDE = LLAMA | {"hidden_size": 48, "initializer_range": 0.2}


def train(recipe, overrides=None):
    return rayapp.train(recipe, overrides or {}, local=True)


def taught_by(teacher, **settings):
    return {"train.objective": "distill", "train.distill": {"teacher": str(teacher), **settings}}


def interrupt(run):
    shutil.rmtree(max(Path(run).glob("checkpoints/step-*")))
    Path(run, "summary.json").unlink()


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), WIDE, seed=1)


@pytest.fixture
def chats(tmp_path, chat_model):
    return chat_recipe(tmp_path, chat_model, pairs(10))


def test_a_student_of_text_sees_its_twins_rows_and_nears_its_teacher(tmp_path, unbroken):
    recipe = make_project(tmp_path)
    run = train(recipe, taught_by(f"{unbroken.folder}@12", cross_entropy_weight=0.5) | {"tokenizer": None})
    lines = metrics(run.folder)
    assert lines[0]["cross_entropy"] == pytest.approx(metrics(unbroken.folder)[0]["loss"], abs=1e-5)
    assert lines[0]["loss"] == pytest.approx(lines[0]["divergence"] + lines[0]["cross_entropy"] / 2, abs=1e-5)
    assert run.initial_validation_loss == pytest.approx(unbroken.initial_validation_loss, abs=1e-5)
    assert run.validation_metrics["divergence"] < run.initial_validation_metrics["divergence"] / 2
    assert was_pretrained(run.folder) and list(Path(run.folder, "bases").iterdir())
    stored = (load_file(f"{one.folder}/model/model.safetensors").keys() for one in (run, unbroken))
    assert next(stored) == next(stored)


def test_a_model_has_nothing_to_learn_from_itself_whatever_its_dropout(tmp_path):
    model = make_model(tmp_path / "gpt2", GPT2 | {"n_positions": 96})
    run = train(chat_recipe(tmp_path, model, pairs(10)), taught_by(model, beta=0.5) | {"train.steps": 1})
    assert metrics(run.folder, "loss", "grad_norm")[0] == pytest.approx((0, 0), abs=1e-5)
    assert not was_pretrained(run.folder)


@pytest.mark.parametrize(
    "architecture",
    [
        {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2},
        LLAMA
        | {"model_type": "gemma2", "num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 0.5},
        MIXTRAL,
    ],
    ids=["unpacked", "capped", "experts"],
)
def test_the_teacher_may_be_of_another_family(tmp_path, chats, chat_model, architecture):
    other, overrides = make_model(tmp_path / "other", architecture), {"train.steps": 1}
    run, terms = train(chats, taught_by(other) | overrides), []
    models = [AutoModelForCausalLM.from_pretrained(one) for one in (other, chat_model)]
    for row in rayapp.peek(chats, overrides, local=True).rows:
        ends = np.cumsum([one.tokens for one in row.passages])[:-1]
        for ids, trained in zip(np.split(row.input_ids, ends), np.split(row.trained, ends), strict=True):
            theirs, own = (
                one(torch.tensor(ids.tolist())[None]).logits[0, :-1].log_softmax(1) for one in models
            )
            terms += (theirs.exp() * (theirs - own)).sum(1)[trained[1:].tolist()].tolist()
    assert metrics(run.folder)[0]["loss"] == pytest.approx(np.mean(terms), abs=1e-5)


def test_a_students_experts_are_balanced_while_it_samples(chats, teacher):
    scratch = {"model": {"architecture": MIXTRAL}, "train.steps": 1}
    (line,) = metrics(train(chats, taught_by(teacher, on_policy=0.5, max_new_tokens=3) | scratch).folder)
    assert line["expert_imbalance"] > 0 and line["loss"] == pytest.approx(line["divergence"])


def test_only_the_last_reply_is_sampled_and_only_it_is_trained(tmp_path, chat_model, teacher, monkeypatch):
    seen, forward = [], Distill.forward
    monkeypatch.setattr(
        Distill, "forward", lambda self, part: seen.extend(part.sequences) or forward(self, part)
    )
    turns = [user("a cat"), assistant("the dog"), user("a bird"), assistant("the old cat")]
    recipe = chat_recipe(tmp_path, chat_model, [{"messages": turns}])
    (row,) = rayapp.peek(recipe, local=True).rows
    length = len(row.input_ids) + 1
    train(recipe, taught_by(teacher, on_policy=1) | {"data.sequence_length": length})
    (one,) = seen
    start = np.flatnonzero(np.diff(np.array(row.trained, int)) == 1)[1] + 1
    assert (one.prompt_length, len(one)) == (start, length) and one.trained[start:].all()
    assert one.ids[:start].tolist() == list(row.input_ids[:start])
    assert one.ids[start:-1].tolist() != list(row.input_ids[start:])


def test_a_sample_ends_at_any_stop_token_which_is_trained(tmp_path, teacher):
    student = make_model(tmp_path / "student")
    GenerationConfig(eos_token_id=list(range(330))).save_pretrained(student)
    run = train(chat_recipe(tmp_path, student, pairs(4)), taught_by(teacher, on_policy=1))
    (line,) = metrics(run.folder)
    assert (line["completion_tokens"], line["finished"]) == (1, 1)
    assert line["loss"] > 0 and "cross_entropy" not in line


def test_samples_are_no_labels_and_the_pad_token_may_end_them(chats, teacher, monkeypatch):
    asked = []
    monkeypatch.setattr(
        Distill, "sample", lambda _, some, __: asked.extend(some) or [np.array([7, 0])] * len(some)
    )
    overrides = {"train.steps": 1, "train.batch_size": 8, "data.packing": False}
    run = train(chats, taught_by(teacher, on_policy=0.5, cross_entropy_weight=1) | overrides)
    rows, (line,) = rayapp.peek(chats, overrides | {"name": "other"}, local=True).rows, metrics(run.folder)
    prompts = [one.prompt.tolist() for one in asked]
    labels = sum(
        sum(row.trained) for row in rows if list(row.input_ids[: np.argmax(row.trained)]) not in prompts
    )
    assert 0 < len(asked) < 8
    share = labels / (labels + 2 * len(asked))
    assert line["loss"] == pytest.approx(line["divergence"] + share * line["cross_entropy"], abs=1e-5)


def test_the_micro_batch_size_changes_no_loss(chats, teacher):
    overrides = taught_by(teacher, on_policy=0.5, max_new_tokens=9, beta=0.5) | {"train.steps": 2}
    runs = (train(chats, overrides | {"name": f"by-{n}", "train.micro_batch_size": n}).folder for n in (1, 4))
    assert_same_steps(*runs)


@pytest.mark.parametrize("padded", ["model.pretrained", "train.distill.teacher"])
def test_one_models_embeddings_may_be_padded(tmp_path, chats, chat_model, padded):
    folder, model = (
        shutil.copytree(chat_model, tmp_path / "padded"),
        AutoModelForCausalLM.from_pretrained(chat_model),
    )
    model.resize_token_embeddings(model.config.vocab_size + 5, mean_resizing=False)
    model.save_pretrained(folder)
    overrides = taught_by(chat_model, on_policy=0.5, beta=1) | {"train.steps": 1, padded: str(folder)}
    (line,) = metrics(train(chats, overrides).folder)
    assert line["loss"] == pytest.approx(0, abs=1e-6 if "teacher" in padded else 0.05)


def test_text_is_continued_from_its_middle(tmp_path, unbroken):
    run = train(make_project(tmp_path), taught_by(unbroken.folder, on_policy=1, beta=1) | {"train.steps": 1})
    assert 8 < metrics(run.folder)[0]["completion_tokens"] <= 16


def test_a_resumed_run_repeats_every_bit_and_needs_the_same_teacher(tmp_path, chats, teacher):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    overrides = taught_by(own, on_policy=0.5, max_new_tokens=4, cross_entropy_weight=0.2)
    overrides |= {"train.steps": 4, "train.checkpoint_every": 2, "train.precision": "bfloat16"}
    run = train(chats, overrides).folder
    unbroken = curve(run)
    interrupt(run)
    train(chats, overrides)
    assert curve(run) == unbroken
    assert [json.loads(line)["step"] for line in Path(run, "starts.jsonl").read_text().splitlines()] == [0, 2]
    with refused("train.distill.teacher is .* cannot become"):
        train(chats, overrides | taught_by(teacher) | {"name": "branch", "train.init_from": "run@2"})
    interrupt(run)
    make_model(own, WIDE, seed=2)
    with refused("The teacher no longer has the weights that step 2"):
        train(chats, overrides)


def test_a_vocabulary_of_the_same_size_is_not_enough(tmp_path, chats):
    other = make_model(tmp_path / "other", special=(END, START))
    with refused(r"another vocabulary than the student, with (\d+) tokens against \1. Id 1 is '<\|im_end"):
        train(chats, taught_by(other))


def test_a_trained_tokenizer_must_be_the_teachers(tmp_path, unbroken):
    with refused("300 tokens against 290. Id 290 is .* and no token for the student. Remove 'tokenizer'"):
        train(make_project(tmp_path), taught_by(unbroken.folder) | {"tokenizer.train.vocab_size": 290})


def test_a_teacher_with_another_template_is_pointed_out(tmp_path, chats, capsys):
    rayapp.prepare(chats, taught_by(other := make_model(tmp_path / "other", template=SIMPLE)), local=True)
    assert "the teacher has another chat template" in "".join(capsys.readouterr())
    rayapp.prepare(chats, taught_by(other) | {"data.chat_template": other}, local=True)
    assert "another chat template" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.distill.teacher": None}, "needs a model to learn from"),
        ({"train.distill.teacher": "/no/such/model"}, "no folder /no/such/model"),
        ({"train.objective": "sft"}, "'distill' has settings, but 'objective' is sft"),
        ({"train.z_loss": 0.1}, "'z_loss' is for pretrain and sft"),
        ({"train.distill.on_policy": 1, "train.distill.cross_entropy_weight": 1}, "none is trained"),
        *(
            ({"cluster.workers": 2, f"cluster.{kind}_parallel": 2}, f"takes no cluster.{kind}_parallel")
            for kind in ("tensor", "context", "expert")
        ),
    ],
)
def test_keys_that_do_not_go_together(chats, teacher, overrides, message):
    with refused(message):
        train(chats, taught_by(teacher) | overrides)


def test_a_teacher_must_read_a_whole_row(tmp_path, chats):
    with refused("the teacher's context is 64 tokens"):
        train(chats, taught_by(make_model(tmp_path / "short", GPT2)))


def test_plan_counts_the_teacher(tmp_path, chats, teacher, monkeypatch):
    monkeypatch.setattr(planner, "call_in_child", lambda work, *_, **__: work())
    large = Path(shutil.copytree(teacher, tmp_path / "large"))
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "head_dim": 512}
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | sizes))
    weights = 12 * 16 * 1024**2
    overrides = taught_by(large) | {"train.precision": "bfloat16", "train.steps": 9, "train.batch_size": 4}
    ddp, fsdp = (
        rayapp.plan(chats, overrides | {"cluster.parallelism": kind}, gpus="4xH100", data=False)
        for kind in ("ddp", "fsdp")
    )
    assert ddp.memory_by_part["teacher"] == pytest.approx(2 * weights, rel=0.01)
    assert fsdp.memory_by_part["teacher"] == pytest.approx(2 * weights / 4, rel=0.01)
    assert ddp.warnings == fsdp.warnings == [] and "communication" in fsdp.memory_by_part
    sampling = {"cluster.parallelism": "auto", "train.distill.on_policy": 1}
    chosen = rayapp.plan(chats, overrides | sampling, gpus="2xH100", data=False)
    assert chosen.fits and chosen.memory_by_part["teacher"] and chosen.gpu_hours is None
    assert ddp.gpu_hours == pytest.approx(2 * weights * ddp.tokens / (0.4 * 989e12) / 3600, rel=0.05)


def test_a_sweep_over_the_loss_ranks_by_the_cross_entropy(chats, teacher):
    still = {"data.split": "1,1", "train.steps": 1, "train.learning_rate": 1e-30}
    swept = {"sweep.parameters": {"train.distill.temperature": {"grid": [1, 4]}}}
    first, second = rayapp.sweep(chats, taught_by(teacher) | still | swept, local=True).trials
    assert first.score == pytest.approx(second.score) and first.score > 5


def test_the_shipped_recipe_trains(tmp_path, unbroken):
    sources = {"own": str(Path(unbroken.folder).parent.parent / "a.jsonl")}
    overrides = {"storage": str(tmp_path), "train.steps": 1, "train.batch_size": 2, "data.sources": sources}
    run = train(ROOT / "configs/distill.yaml", overrides | {"train.distill.teacher": unbroken.folder})
    assert run.validation_metrics["divergence"] > 0

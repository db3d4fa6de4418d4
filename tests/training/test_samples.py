import json
from pathlib import Path

import pytest
from torch._dynamo.backends.debugging import aot_eager

import rayapp
from rayapp.training import compiling
from tests.chats import chat_recipe, pairs, refused, user
from tests.helpers import GPT2, curve, metrics
from tests.processes import train_on_workers

PROMPTS = ["the cat", "12 naïve 東京 sees a", ""]
SAMPLED = {"prompts": PROMPTS[:2], "every": 1, "max_new_tokens": 5, "temperature": 0.3}


def replies(run):
    files = sorted(Path(run).glob("samples/replies-*.jsonl"))
    return {int(file.stem[-8:]): list(map(json.loads, file.read_text().splitlines())) for file in files}


def test_replies_come_at_each_validation_and_change_no_loss(recipe, capsys):
    common = {"model.architecture": GPT2, "train.steps": 5, "train.eval_every": 2}  # It has dropout.
    plain = rayapp.train(recipe, common | {"name": "plain"}, local=True)
    run = rayapp.train(recipe, common | {"train.samples": PROMPTS}, local=True)
    assert curve(run.folder) == curve(plain.folder)
    found = replies(run.folder)
    assert list(found) == [0, 2, 4, 5] and found[0] != found[5] and not replies(plain.folder)
    assert [line["prompt"] for line in found[5]] == PROMPTS
    expected = [rayapp.generate(run.folder, one, max_new_tokens=64, temperature=0) for one in PROMPTS]
    assert [line["completion"] for line in found[5]] == expected
    assert "step 4  reply to 'the cat': " in capsys.readouterr().out


def test_a_run_on_conversations_applies_its_template(tmp_path, chat_model):
    prompts = ["the cat", [user("the cat")], [{"role": "system", "content": "old"}, user("a dog")]]
    settings = {"train.samples.every": 2, "train.samples.max_new_tokens": 9}
    overrides = {"train.steps": 3, "model.lora": True, "train.samples": prompts} | settings
    run = rayapp.train(chat_recipe(tmp_path, chat_model, pairs(12)), overrides, local=True)
    found = replies(run.folder)
    assert list(found) == [0, 2, 3]
    assert found[3] == [
        {"prompt": one, "completion": rayapp.generate(run.folder, one, max_new_tokens=9, temperature=0)}
        for one in prompts
    ]
    assert found[3][0]["completion"] == found[3][1]["completion"] != ""


def test_replies_change_no_compiled_loss_and_the_z_loss_is_compiled(recipe, monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", aot_eager)
    common = {"train.steps": 3, "train.z_loss": 0.1, "train.compile": True}
    variants = {"plain": {}, "sampled": {"train.samples": SAMPLED}, "eager": {"train.compile": False}}
    plain, sampled, eager = (
        metrics(
            rayapp.train(recipe, common | {"name": name} | more, local=True).folder, "z_loss", "grad_norm"
        )
        for name, more in variants.items()
    )
    assert sampled == plain == [pytest.approx(one, rel=1e-4) for one in eager]


def test_any_layout_gives_the_same_replies_z_loss_and_loss_by_source(forking, recipe):
    fsdp = {"cluster.parallelism": "fsdp", "train.micro_batch_size": 1}
    common = {"train.steps": 3, "train.batch_size": 5, "train.z_loss": 0.01, "train.samples": SAMPLED}
    # Of three workers, one has no prompt.
    layouts = {
        "one": (1, {}),
        "ddp": (3, {}),
        "fsdp": (3, fsdp),
        "plain": (3, fsdp | {"train.samples": None}),
    }
    scenarios = [
        {"workers": workers, "overrides": common | {"name": name} | more}
        for name, (workers, more) in layouts.items()
    ]
    train_on_workers(recipe, scenarios, **forking)
    one, ddp, sharded, plain = (recipe.parent / "runs" / name for name in layouts)
    assert list(replies(one)) == [0, 1, 2, 3]
    assert replies(one) == replies(ddp) == replies(sharded)
    assert curve(sharded) == curve(plain)
    for run in (ddp, sharded):
        for line, expected in zip(metrics(run), metrics(one), strict=True):
            for key in ("loss_by_source", "z_loss", "grad_norm"):
                assert line[key] == pytest.approx(expected[key], rel=1e-4)


def test_prompts_may_change_on_resuming_and_no_reply_outlives_its_step(recipe):
    flat = {"train.warmup_steps": 0, "train.final_learning_rate_fraction": 1}
    run = rayapp.train(recipe, flat | {"train.steps": 2, "train.samples": "a"}, local=True)
    Path(run.folder, "samples/replies-00000003.jsonl").write_text("{}\n")  # Of a step that was lost.
    rayapp.train(recipe, flat | {"train.steps": 4, "train.samples": ["b"]}, local=True)
    assert {step: line["prompt"] for step, (line,) in replies(run.folder).items()} == {0: "a", 2: "a", 4: "b"}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (["a", "the cat " * 40], "prompt 2 has .* tokens, which leaves no room"),
        ([[user("a")]], "prompt 1 is a list of messages, and this run uses no chat template"),
        ([user("a")], "prompt 1 must be a text or a list of messages"),
        ({"every": 2}, "train.samples.prompts is required"),
        ({"prompts": []}, "one or more prompts"),
    ],
)
def test_prompts_are_refused_before_anything_is_tokenized(recipe, samples, message):
    with refused(message):
        rayapp.train(recipe, {"train.samples": samples}, local=True)
    assert not list(recipe.parent.glob("runs/*/run.json"))


def test_the_null_tokenizer_takes_only_its_ids(recipe):
    (ids := recipe.with_name("ids.txt")).write_text("1 2 3 " * 99)
    overrides = {"tokenizer": "null:9", "data.sources": {"a": str(ids)}, "train.samples": ["0 9", "3 10"]}
    with refused("prompt 2 must be token ids"):
        rayapp.train(recipe, overrides, local=True)


@pytest.mark.parametrize(
    ("objective", "overrides", "message"),
    [
        ("sft", {"train.samples": [[{"role": "user"}, {"text": 1}]]}, "cannot reply to prompt 1"),
        ("reward", {"train.samples": ["a"]}, "a reward model writes no text"),
        ("dpo", {"train.z_loss": 1e-4}, "'z_loss' is for pretrain and sft"),
    ],
)
def test_what_an_objective_cannot_do_is_refused(tmp_path, chat_model, objective, overrides, message):
    with refused(message):
        rayapp.train(chat_recipe(tmp_path, chat_model, pairs(8), objective), overrides, local=True)

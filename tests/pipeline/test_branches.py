"""A branch goes on from where its parent stood, and what the parent held out stays held out."""

import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError
from rayapp.data.order.example_batches import reader_of
from rayapp.data.order.streaming import order_of
from rayapp.pipeline.inputs import Inputs
from rayapp.runs.checkpoints import Checkpoints
from rayapp.runs.folder import RunFolder
from tests.chats import chat_recipe, pairs
from tests.helpers import ROOT, curve, jsonl, metrics, sentences

KEEP = ["train.keep_checkpoints=all"]
CONSTANT = ["train.schedule=constant_then_decay", "train.warmup_steps=1", "train.decay_fraction=0.5"]


def train(recipe, *overrides):
    return rayapp.train(recipe, overrides, local=True)


def branch(recipe, *overrides, name="branch", at="tiny@4"):
    return train(recipe, f"name={name}", f"train.init_from={at}", *overrides)


def places(rows):
    return [
        (part.shard_id, token)
        for row in rows
        for part in row.slices()
        for token in range(part.start, part.end)
    ]


def opened(run):
    folder = RunFolder(run.folder)
    return order_of(*folder.frozen()).opened(folder.tokens_folder)


def seen(run, first, last):
    """The first token of each row of these steps."""
    rows = opened(run)
    return [places([row])[0] for step in range(first, last + 1) for row in rows.rows(step)]


def advised(error):
    return [word for word in shlex.split(str(error.value).rpartition(": ")[2]) if "=" in word]


@pytest.mark.parametrize("order", ["rayapp", "megatron", "documents"])
@pytest.mark.parametrize(
    "change",
    [
        "train.batch_size=3",
        "train.batch_size={0: 2, 6: 5}",
        "data.sources.a.weight=0.5",
        "data.sources={renamed: {path: %s/a.jsonl, weight: 1}}",
    ],
)
def test_a_branch_repeats_no_row_and_passes_over_none(recipe, tmp_path, order, change, capsys):
    both = [f"data.order={order}", "data.sources.b.weight=1", *KEEP]
    parent = train(recipe, *both)
    child = branch(recipe, *both, change.replace("%s", str(tmp_path)), "train.steps=8")
    grandchild = branch(
        recipe, *both, "train.batch_size=4", "train.steps=10", name="grandchild", at="branch@8"
    )
    history = seen(parent, 1, 4) + seen(child, 5, 8) + seen(grandchild, 9, 10)
    assert len(set(history)) == len(history)
    if order == "rayapp":
        shard = history[0][0]
        own, parents = ([one for one in rows if one[0] == shard] for rows in (history, seen(parent, 1, 12)))
        assert own[: len(parents)] == parents[: len(own)]
    assert "new epoch" not in capsys.readouterr().out
    assert metrics(grandchild.folder, "step") == [(step,) for step in range(1, 11)]
    for step in (3, 6, 10):
        shown = rayapp.peek(Path(grandchild.folder, "recipe.yaml"), step=step)
        assert shown.batch_hash == metrics(grandchild.folder)[step - 1]["batch_hash"]


def test_a_branch_resumes_without_its_parent(recipe):
    parent = train(recipe)
    whole = curve((child := branch(recipe, "train.batch_size=3", "data.sequence_length=20")).folder)
    shutil.rmtree(parent.folder)
    shutil.rmtree(next(Path(child.folder).glob("checkpoints/step-00000012-*")))
    Path(child.folder, "summary.json").unlink()
    assert curve(branch(recipe, "train.batch_size=3", "data.sequence_length=20").folder) == whole


def test_an_epoch_is_completed_when_a_source_is_added(recipe, tmp_path):
    alone = [f"data.sources={{a: {tmp_path}/a.jsonl}}", "train.steps=null", "train.epochs=1", *KEEP]
    parent = train(recipe, *alone, "train.batch_size=16")
    child = branch(recipe, *alone, f"data.sources.b={tmp_path}/b.txt", "train.batch_size=32")
    history = Counter(seen(parent, 1, 4) + seen(child, 5, child.steps))
    assert set(history.values()) == {1}
    assert len(history) == sum(source.train_rows for source in opened(child).sources.values())


@pytest.mark.parametrize(
    "change",
    [
        ["data.sequence_length=16"],
        ["data.sequence_length=21"],
        ["data.sequence_length=100"],
        ["data.split=50,50,0"],
        ["data.split=99,1,0", "seed=3"],
    ],
)
@pytest.mark.parametrize("start", ["train.init_from=tiny@12", "model={pretrained: %s}"])
def test_what_is_held_out_stays_held_out(recipe, change, start, capsys):
    parent = train(recipe)
    begin = [start.replace("%s", parent.folder), *["tokenizer=null"] * start.startswith("model")]
    child = train(recipe, "name=child", *begin, *change, "train.steps=13", "train.batch_size=2")
    for name in "ab":
        trained, held_out = [], []
        for source in (opened(run).sources[name] for run in (parent, child)):
            for found, row, count in (
                (trained, source.train_row, source.train_rows),
                (held_out, source.validation_row, source.validation_rows),
            ):
                found.append([token for _, token in places(map(row, range(count)))])
        assert len(set(trained[1])) == len(trained[1]) > len(trained[0]) - 100
        assert set(trained[1]) <= set(trained[0])
        assert held_out[1]
        assert set(held_out[1]) <= set(held_out[0])
    said = capsys.readouterr().out
    assert "a: holding out what tiny did" in said
    assert "may be too low" not in said
    assert ("a begins a new epoch" in said) == (
        start.startswith("train") and change != ["data.split=50,50,0"]
    )


def test_held_out_examples_stay_held_out(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(80))
    common = ["data.packing=false", "train.steps=3", *KEEP, "train.checkpoint_every=1"]
    parent = train(recipe, *common, "data.split=80,20")
    child = branch(recipe, *common, "data.split=50,50", "data.sequence_length=200", at="run@2")

    def held_out(run):
        folder = RunFolder(run.folder)
        rows = reader_of(*folder.frozen(), folder.tokens_folder).read_validation()["chats"].rows
        return {tuple(row.sequences[0].ids) for row in rows}

    assert held_out(child) == held_out(parent)


@pytest.mark.parametrize(
    "change",
    [
        ["data.order=documents", "data.sources.b.weight=1"],
        ["data.sources.a.path=[%s/c.jsonl, %s/a.jsonl]"],
        ["data.sources={b: %s/b.txt, a: {validation: %s/a.jsonl}}"],
    ],
)
def test_validating_on_trained_text_is_warned_of(recipe, tmp_path, change, capsys):
    (tmp_path / "c.jsonl").write_text(jsonl(sentences(50, seed=9)), "utf-8")
    train(recipe)
    branch(recipe, *(one.replace("%s", str(tmp_path)) for one in change), "train.steps=5")
    assert re.search(r"tiny has trained this model on \S+a\.jsonl", capsys.readouterr().out)


def test_a_branch_says_that_it_keeps_old_shards(recipe, tmp_path, capsys):
    parent = train(recipe)
    (tmp_path / "a.jsonl").write_text(jsonl(sentences(200, seed=5)), "utf-8")
    assert curve(branch(recipe).folder) == curve(parent.folder)
    said = capsys.readouterr().out
    assert "the input of a has changed" in said
    assert "input of b" not in said
    assert "jumps" not in said


def test_a_schedule_of_batch_sizes_and_a_length_in_tokens(recipe):
    sized = ["train.steps=null", "train.tokens=1.5K", "train.batch_size={0: 2, 3: 8}"]
    run, plain = train(recipe, *sized), train(recipe, "name=plain", "train.batch_size=2", "train.steps=27")
    assert metrics(run.folder, "tokens") == [(32 * rows,) for rows in (2, 4, 6, 14, 22, 30, 38, 46, 54)]
    assert seen(run, 1, 6)[:12] == seen(plain, 1, 6)
    for data in (True, False):
        planned = rayapp.plan(recipe, sized, data=data)
        assert (planned.steps, planned.tokens) == (run.steps, run.tokens) == (9, 54 * 32)
    longer = branch(recipe, *sized, "train.tokens=1024", "data.sequence_length=16")
    assert longer.tokens == 14 * 32 + 5 * 8 * 16


def test_future_batch_sizes_may_change_on_resuming(recipe, interrupted, unbroken):
    run = train(recipe, "train.batch_size={0: 8, 8: 4}")
    assert curve(run.folder)[:8] == curve(unbroken.folder)[:8]
    assert seen(run, 9, 12) == seen(unbroken, 9, 10)


def test_a_cooldown_equals_a_run_that_was_planned_so(recipe, capsys):
    train(recipe, *CONSTANT, "train.steps=24", *KEEP)
    cooled = branch(recipe, *CONSTANT, "train.steps=24", "train.cooldown=4")
    planned = train(recipe, *CONSTANT, "name=planned", "train.steps=8")
    assert curve(cooled.folder) == curve(planned.folder)
    assert "jumps" not in capsys.readouterr().out
    with pytest.raises(UserError, match="'cooldown' is for a branch"):
        train(recipe, "name=alone", "train.cooldown=4")


def test_a_cooldown_begins_at_a_rate_that_has_fallen(recipe, capsys):
    train(recipe)
    cooled = branch(recipe, "train.cooldown=2", "train.steps=30", at="tiny@8")
    rates = [rate for (rate,) in metrics(cooled.folder, "learning_rate")]
    assert "train.steps has no effect" in capsys.readouterr().out
    assert rates[7:] == pytest.approx([rates[7] * share for share in (1, 0.55, 0.1)])


def test_the_checkpoint_before_the_decay_is_kept_and_advised(recipe, capsys):
    common = [*CONSTANT, "train.keep_checkpoints=1"]
    run = train(recipe, *common)
    assert RunFolder(run.folder).checkpoints().steps() == [6, 12]
    with pytest.raises(UserError, match=r"before the decay: name=tiny-2 train\.init_from=tiny@6") as error:
        train(recipe, *common, "train.steps=20")
    longer = train(recipe, *common, "train.steps=20", *advised(error))
    assert curve(longer.folder) == curve(train(recipe, *common, "train.steps=20", "name=planned").folder)
    assert "jumps" not in capsys.readouterr().out


@pytest.mark.parametrize("change", ["train.steps=20", "train.learning_rate=0.001", "train.skip_steps=[6]"])
def test_the_advice_after_a_refusal_works(recipe, change, capsys):
    train(recipe)
    with pytest.raises(UserError) as error:
        train(recipe, change)
    longer = ["train.steps=13"] * ("with train.steps above 12" in str(error.value))
    run = train(recipe, change, *advised(error), *longer)
    assert run.folder.endswith("tiny-2")
    assert ("the learning rate jumps from" in capsys.readouterr().out) == ("skip" not in change)
    assert ("skip" in change) == any(line.get("skipped") for line in metrics(run.folder))


def test_the_advice_fits_the_length_that_is_asked_for(recipe, capsys):
    common = ["train.steps=null", "train.tokens=3K", "train.skip_steps=[2]"]
    train(recipe, *common)
    with pytest.raises(UserError, match=r"with a larger train\.tokens: "):
        train(recipe, *common, "train.learning_rate=0.001")
    with pytest.raises(UserError, match=r"before the new end: .*tiny@8") as error:
        train(recipe, *common, "train.tokens=2.5K")
    assert train(recipe, *common, "train.tokens=2.5K", *advised(error), "train.skip_steps=[9]").steps == 10
    assert "cannot change" not in capsys.readouterr().out
    with pytest.raises(UserError, match=r"Choose another name to branch from tiny@4\.$"):
        train(recipe, *common, "train.init_from=tiny@4", "train.cooldown=2")


@pytest.mark.parametrize(
    ("swept", "cause"),
    [
        ([], "learning_rate: it has no effect in a cooldown"),
        (["sweep.parameters.train.steps.grid=[8, 9]"], "steps: it has no effect in a cooldown"),
        (["sweep.parameters.train.cooldown.grid=[4, 6]", "sweep.steps=7"], "one length"),
    ],
)
def test_a_sweep_of_equal_cooldowns_is_refused(recipe, swept, cause):
    with pytest.raises(UserError, match=cause):
        rayapp.sweep(recipe, ["train.init_from=parent@4", "train.cooldown=4", *swept], local=True)


def test_a_model_that_has_left_its_run_is_warned_of(recipe, unbroken, tmp_path, capsys):
    copy = shutil.copytree(Path(unbroken.folder, "model"), tmp_path / "copy")
    train(
        recipe, f"model={{pretrained: {copy}}}", "tokenizer=null", "data.sequence_length=16", "train.steps=1"
    )
    assert "copy does not say what its run held out" in capsys.readouterr().out


def test_a_branch_shows_its_parents_steps_from_token_files_that_have_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/indexed-1", tmp_path / "copy"))
    run = branch("runs/megatron", "train.cooldown=1", at="megatron@4")
    assert rayapp.peek(run.folder, step=1).batch_hash == metrics(run.folder)[0]["batch_hash"]


def test_no_branch_is_advised_that_would_be_refused(recipe, interrupted):
    with pytest.raises(UserError) as error:
        train(recipe, "model.architecture.hidden_size=64")
    assert "init_from" not in str(error.value)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_the_parent_may_prune_the_checkpoint_while_its_branch_starts(recipe, monkeypatch, request, in_bucket):
    place = [f"storage={request.getfixturevalue('s3').new_bucket()}/runs"] if in_bucket else []
    parent, corpus = train(recipe, *place), Inputs.corpus

    def pruning(self, cluster):
        RunFolder(parent.folder).checkpoints().remove_all()
        return corpus(self, cluster)

    monkeypatch.setattr(Inputs, "corpus", pruning)
    child = branch(recipe, *place)
    assert child.validation_loss == parent.validation_loss
    assert not Checkpoints(f"{child.folder}/parent_checkpoint", "all").steps()

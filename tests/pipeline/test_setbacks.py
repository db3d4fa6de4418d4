"""Damaged files, a full disk, too little memory and a second job, with one worker and no Ray."""

import errno
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import rayapp
from rayapp import UserError
from rayapp.cli import main
from rayapp.objectives.next_token import NextToken
from rayapp.training import saver
from rayapp.training.trainer import Trainer
from tests.helpers import assert_same_steps, curve, metrics, wait_for
from tests.processes import started


def saved_steps(run):
    return sorted(
        int(marker.parent.name.split("-")[1]) for marker in Path(run).glob("checkpoints/*/checkpoint.json")
    )


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:100]),
    "overwritten": lambda file: file.write_bytes(file.read_bytes()[:-4] + b"oops"),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize(
    ("pattern", "damage"), [*(("*.safetensors", damage) for damage in DAMAGE), ("checkpoint.json", "cut")]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    recipe, interrupted, unbroken, capsys, pattern, damage
):
    file = next(interrupted.glob(f"checkpoints/step-00000008-*/{pattern}"))
    DAMAGE[damage](file)
    rayapp.train(recipe, local=True)
    assert f"{file} is damaged. Going on from the checkpoint of step 4." in capsys.readouterr().out
    assert curve(interrupted) == curve(unbroken.folder)
    assert saved_steps(interrupted) == [4, 8, 12]


def test_with_every_checkpoint_damaged_nothing_starts_afresh(recipe, interrupted):
    for file in interrupted.glob("checkpoints/*/*.safetensors"):
        DAMAGE["cut"](file)
    for _ in range(2):
        with pytest.raises(
            UserError, match=r"step-00000004-.* is damaged, and there is no earlier checkpoint"
        ):
            rayapp.train(recipe, local=True)


def test_a_branch_leaves_its_parents_damaged_checkpoint_alone(recipe, interrupted):
    DAMAGE["cut"](next(interrupted.glob("checkpoints/step-00000008-*/*.safetensors")))
    with pytest.raises(UserError, match=r"train\.init_from: .* is damaged"):
        rayapp.train(recipe, ["name=branch", "train.init_from=tiny@8"], local=True)
    assert saved_steps(interrupted) == [4, 8]


@pytest.mark.parametrize("name", ["tiny", "new"])
def test_a_cut_shard_is_rebuilt(recipe, interrupted, tmp_path, unbroken, name):
    shard = next(tmp_path.glob("runs/tokens/*.shard"))
    DAMAGE["cut"](shard)
    assert curve(rayapp.train(recipe, [f"name={name}"], local=True).folder) == curve(unbroken.folder)


def test_a_full_disk_is_named_and_costs_no_checkpoint(recipe, tmp_path, unbroken, monkeypatch):
    run, sync = tmp_path / "runs/tiny", os.fsync

    def filling(descriptor):
        if list(run.glob("checkpoints/step-00000008-*/.*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match=r"No space left.*step-00000008.*Make room"),
    ):
        patch.setattr(os, "fsync", filling)
        rayapp.train(recipe, ["train.keep_checkpoints=1"], local=True)
    assert saved_steps(run) == [4]
    assert curve(rayapp.train(recipe, local=True).folder) == curve(unbroken.folder)
    assert len(list(run.glob("checkpoints/*"))) == 3


@pytest.mark.parametrize(("keep", "kept"), [(1, [12]), (2, [10, 12]), ("all", [2, 4, 6, 8, 10, 12])])
def test_old_checkpoints_are_pruned(recipe, keep, kept):
    run = rayapp.train(
        recipe, {"train.checkpoint_every": 2, "train.keep_checkpoints": keep}, local=True
    ).folder
    assert saved_steps(run) == kept
    assert len(os.listdir(f"{run}/checkpoints")) == len(kept)


def test_training_goes_on_during_a_save_which_keeps_its_own_steps_values(recipe, unbroken, monkeypatch):
    write, step, went_on = saver.write_file, Trainer.step, threading.Event()

    def slow_write(uri, chunks):
        assert went_on.wait(60)
        return write(uri, chunks)

    def watched_step(self, number, *rest):
        if number == 7:
            went_on.set()
        return step(self, number, *rest)

    monkeypatch.setattr(saver, "write_file", slow_write)
    monkeypatch.setattr(Trainer, "step", watched_step)
    run = Path(rayapp.train(recipe, local=True).folder)
    assert len((run / "metrics/0000000001.jsonl").read_text().splitlines()) == 4
    branch = rayapp.train(recipe, ["name=branch", "train.init_from=tiny@4"], local=True)
    assert curve(branch.folder) == curve(unbroken.folder)


@pytest.fixture
def room_for_rows(monkeypatch):
    def limit(rows):
        forward = NextToken.forward

        def limited(self, batch):
            if len(batch) > rows:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return forward(self, batch)

        monkeypatch.setattr(NextToken, "forward", limited)

    return limit


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_an_automatic_micro_batch_shrinks_until_it_fits(recipe, unbroken, room_for_rows, capsys, parallelism):
    room_for_rows(3)
    assert_same_steps(
        rayapp.train(recipe, {"cluster.parallelism": parallelism}, local=True).folder, unbroken.folder
    )
    assert ", micro-batches of 2 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("room", "size", "remedy"), [(3, 4, "micro_batch_size below 4"), (0, "auto", "activation_checkpointing")]
)
def test_a_micro_batch_that_may_not_shrink(recipe, room_for_rows, room, size, remedy):
    room_for_rows(room)
    with pytest.raises(UserError, match=f"ran out of memory.*{remedy}"):
        rayapp.train(recipe, {"train.micro_batch_size": size}, local=True)


def test_a_live_job_holds_its_run_and_a_dead_one_does_not(recipe, tmp_path, monkeypatch, capsys):
    steady = ["train.warmup_steps=0", "train.final_learning_rate_fraction=1", "train.checkpoint_every=20"]
    command = ["rayapp", "train", str(recipe), "--local", *steady, "train.steps=1e6"]
    monkeypatch.setattr(sys, "argv", command)
    with started(sys.executable, "-m", *command) as first:
        wait_for(lambda: saved_steps(tmp_path / "runs/tiny") or first.poll() is not None)
        with pytest.raises(SystemExit) as second:
            main()
        assert (second.value.code, first.poll()) == (2, None), first.output()
        assert f"is being trained by another job (process {first.pid} on" in capsys.readouterr().err
    (tmp_path / "runs/tiny/lease/.1.json.0123abcd.partial").touch()
    taken = saved_steps(tmp_path / "runs/tiny")[-1]
    result = rayapp.train(recipe, [*steady, f"train.steps={taken + 2}"], local=True)
    assert metrics(result.folder, "step") == [(step,) for step in range(1, taken + 3)]
    assert not (tmp_path / "runs/tiny/lease").exists()

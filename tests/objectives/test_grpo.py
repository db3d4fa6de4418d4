"""Several updates on a rollout, and which completions count. test_trl_oracle.py compares the losses with TRL's."""

from pathlib import Path

import numpy as np
import pytest

import rayapp
from rayapp.objectives.grpo import Grpo
from tests.chats import chat_recipe, pairs, refused
from tests.helpers import metrics
from tests.pipeline.test_post_training import interrupt


def train(recipe, name="run", more=None, **settings):
    overrides = {"name": name} | {f"train.grpo.{key}": value for key, value in settings.items()}
    return rayapp.train(recipe, overrides | (more or {}), local=True).folder


def test_several_updates_resume_to_the_bit(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(12), "grpo")
    recipe["train"] |= {
        "checkpoint_every": 2,
        "learning_rate": 3e-3,
        "skip_steps": [2],
        "final_learning_rate_fraction": 1,
    }
    recipe["train"]["grpo"] |= {"iterations": 2, "mini_batches": 2, "beta": 0.1}

    def outcome(run):
        return metrics(run, "step", "loss", "grad_norm", "clipped"), Path(
            run, "model/model.safetensors"
        ).read_bytes()

    unbroken = outcome(run := train(recipe))
    # A skipped step ends at its first update, in which nothing is clipped.
    assert [clipped > 0 for *_, clipped in unbroken[0]] == [True, False, True]
    interrupt(run, 2)
    assert outcome(train(recipe)) == unbroken
    with refused("train.grpo.iterations"):
        train(recipe, iterations=3)


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_a_dropped_group_is_as_if_it_were_not_there(tmp_path, chat_model, monkeypatch, loss):
    """Not in the denominator, and not in the divergence."""

    def sample(self, batch, step, size, micro_batching):
        a, z = (self._encoder.reference([letter]).ids[0] for letter in "az")
        firsts = ([a, z, z, z] if row.metadata["record"]["answer"] == "0" else [z] * 4 for row in batch.rows)
        return [[np.array([first] * (1 + n)) for n, first in enumerate(group)] for group in firsts]

    def steps(count, **settings):
        (folder := tmp_path / str(count)).mkdir()
        recipe, more = (
            chat_recipe(folder, chat_model, pairs(count), "grpo"),
            {"train.batch_size": count, "train.steps": 2},
        )
        return np.array(
            metrics(
                train(recipe, more=more, loss=loss, beta=1, **settings),
                "loss",
                "grad_norm",
                "kl",
                "no_spread",
            )
        )

    monkeypatch.setattr(Grpo, "sample", sample)
    alone, among_others = steps(1), steps(2, drop_groups_without_spread=True)
    np.testing.assert_allclose(among_others[:, :3], alone[:, :3], rtol=1e-3, atol=1e-6)
    assert alone[1, 2] > 1e-3 and among_others[:, 3].tolist() == [0.5, 0.5]


def test_a_step_with_only_cut_off_completions_is_finite_and_warned_of(tmp_path, chat_model, capsys):
    recipe = chat_recipe(tmp_path, chat_model, pairs(4), "grpo")
    run = train(recipe, mask_truncated=True, beta=0.1, iterations=2, ratio="sequence", max_new_tokens=1)
    assert metrics(run, "finished", "loss", "grad_norm") == [(0, 0, 0)]
    assert "was cut off, so nothing is learnt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mini_batches": 5}, "no more than 'group_size'"),
        ({"num_iterations": 2}, "train.grpo.iterations"),
        ({"rewards.early.timeout": 2}, "only to a 'function'"),
        ({"tools.functions": ["a:f", "b:f"]}, "same name"),
        ({"tools.max_turns": 2}, "needs 'functions'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, chat_model, settings, message):
    with refused(message):
        train(chat_recipe(tmp_path, chat_model, pairs(4), "grpo"), **settings)

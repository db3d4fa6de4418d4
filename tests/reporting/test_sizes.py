import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rayapp
from rayapp.reporting.history import History
from rayapp.runs.checkpoints import read_marker
from rayapp.runs.folder import RunFolder
from tests.helpers import GLM_MOE, GPT2, ROOT, metrics


def history(folder):
    return History(RunFolder(str(folder)), "")


def as_an_earlier_release(folder):
    run, lines = Path(folder), metrics(folder)
    shutil.rmtree(run / "metrics")
    (run / "starts.jsonl").unlink()
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(
            json.dumps({key: line[key] for key in line.keys() - {"tokens"}}) + "\n" for line in lines
        )
    return history(run)


@pytest.mark.parametrize("architecture", [GPT2, GLM_MOE], ids=["tied", "with a buffer"])
def test_parameters_are_those_that_transformers_counts(recipe, architecture):
    from transformers import AutoModelForCausalLM

    run = rayapp.train(recipe, {"model": {"architecture": architecture}, "train.steps": 1}, local=True).folder
    count = AutoModelForCausalLM.from_pretrained(f"{run}/model").num_parameters()
    assert history(run).parameters == as_an_earlier_release(run).parameters == (count, count)


def test_the_adapter_of_an_earlier_release_is_not_taken_for_the_model():
    total, trained = history(ROOT / "tests/stored/examples-1/runs/dpo").parameters
    assert total is None and trained > 0


@pytest.mark.parametrize(
    "name", ["format-1/runs/tiny", "indexed-1/runs/megatron", "indexed-1/runs/perturbed"]
)
def test_derived_tokens_agree_with_the_checkpoints(name):
    found = history(ROOT / "tests/stored" / name)
    checkpoint = found.run.checkpoints().newest()
    assert found.has_tokens and found.tokens_at([checkpoint.step]) == read_marker(checkpoint.uri)["tokens"]


def test_tokens_of_examples_are_not_guessed():
    found = history(ROOT / "tests/stored/examples-1/runs/sft")
    assert found.tokens is None and np.isnan(found.tokens_at([1, 2, 3])).all()


def test_tokens_of_a_branch_with_another_batch_size(recipe):
    rayapp.train(recipe, local=True)
    run = rayapp.train(recipe, ["name=b", "train.init_from=tiny@4", "train.batch_size=2"], local=True).folder
    recorded = [tokens for (tokens,) in metrics(run, "tokens")]
    assert history(run).tokens_at(range(1, 13)).tolist() == recorded
    derived = as_an_earlier_release(run).tokens_at(range(1, 13))
    assert np.isnan(derived[:3]).all() and derived[3:].tolist() == recorded[3:]

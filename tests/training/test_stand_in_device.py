"""On a device that is not the CPU, every verb runs, leaves no tensor behind, and gives what the CPU gives."""

import json
from pathlib import Path

import pytest

from tests.helpers import python
from tests.processes import FORKED

PRETRAINING = ["pretrain", "documents", "mask", "loss", "bias", "resume", "offload-muon", "offload-adamw8bit"]
POST_TRAINING = ["sft", "dpo", "kto", "reward", "lora", "qlora", "grpo", "distill"]
CASES = [*PRETRAINING, *POST_TRAINING, "perplexity", "squad", "tasks", "generate", "int8", "table"]


@pytest.fixture(scope="module")
def results(forking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    done = python(Path(__file__).with_name("on_stand_in.py"), folder, **forking | FORKED)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_the_device_gives_what_the_cpu_gives(results, case):
    expected, found = results["cpu"][case], results["device"][case]
    assert isinstance(found["values"], list), found["values"]
    assert found["values"] == pytest.approx(expected["values"], abs=1e-3, nan_ok=True)
    assert found["products"] > 0 == expected["products"]


def test_a_tensor_that_is_left_on_the_cpu_is_noticed(results):
    assert "left on the CPU" in results["stray"]


def test_offloaded_state_lies_on_the_host(results):
    places = [results["device"][case]["state"] for case in ("resume", "offload-muon", "offload-adamw8bit")]
    assert places == [["standin"], ["cpu"], ["cpu"]]

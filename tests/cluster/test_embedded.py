"""A start of the embedded Ray that fails."""

import json
from unittest.mock import Mock

import pytest

from rayapp.cluster.embedded import embedded_ray
from rayapp.recipe.cluster import Cluster as Settings
from tests.helpers import cli, python

# Ray takes 30 seconds to give up on a raylet. Here it does so at once, with all its processes running.
FIRST_START_TIMES_OUT = """
import json, subprocess, psutil, ray
from ray._private import services
from rayapp.cluster.embedded import embedded_ray
from rayapp.recipe.cluster import Cluster

get_node, first, notes = services.get_node, [], []
bystander = subprocess.Popen(["sleep", "300"])

def time_out(*arguments):
    services.get_node = get_node
    first.extend(one for one in psutil.Process().children(recursive=True) if one.pid != bystander.pid)
    raise Exception("The current node timed out during startup.")

services.get_node = time_out
with embedded_ray(Cluster(), 0, notes.append):
    left = [one.name() for one in first if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
    answer = ray.get(ray.remote(lambda: 42).remote())
print(json.dumps([len(first), left, notes, answer, bystander.poll()]))
bystander.kill()
"""


@pytest.mark.ray
def test_a_start_that_times_out_is_cleared_away_and_tried_again():
    done = python("-c", FIRST_START_TIMES_OUT)
    assert done.returncode == 0, done.stderr
    started, left, notes, answer, bystanders_exit = json.loads(done.stdout.splitlines()[-1])
    assert started >= 3
    assert (left, notes, answer) == ([], ["Ray did not start in time. Trying again."], 42)
    assert bystanders_exit is None


@pytest.mark.ray
def test_a_ray_that_never_starts_in_time_is_one_line(recipe):
    done = cli("prepare", recipe, RAY_gcs_server_port_wait_time_s="0")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "in 3 tries" in done.stderr and "--local" in done.stderr


def test_another_error_is_not_retried(monkeypatch):
    init = Mock(side_effect=ValueError("No such option."))
    monkeypatch.setattr("ray.init", init)
    with pytest.raises(ValueError, match="No such option"), embedded_ray(Settings(), 0):
        pass
    assert init.call_count == 1

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayapp import UserError, storage
from rayapp.runs import lease
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from tests.helpers import wait_for


@pytest.fixture(params=["folder", "s3"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 2)
    root = request.getfixturevalue("s3").new_bucket() if request.param == "s3" else tmp_path
    for _ in range(2):  # A new SeaweedFS takes many seconds over its first overwrite.
        storage.write_bytes(f"{root}/warm", b"x")
    return RunFolder(f"{root}/run")


def left_by_another_machine(run, age=0, number=1):
    content = {
        "format": 1,
        "id": "x",
        "host": "far",
        "pid": 1,
        "machine": "far",
        "renewed": time.time() - age,
    }
    storage.write_bytes(run.path("lease", f"{number}.json"), json.dumps(content).encode())


def test_it_is_refused_while_held_and_free_afterwards(run):
    with Lease(run, print), pytest.raises(UserError, match="another job"), Lease(run, print):
        pass
    notes = []
    with Lease(run, notes.append):
        assert not notes


@pytest.mark.parametrize(("age", "watched"), [(0, True), (-5000, True), (5000, False)])
def test_a_silent_one_is_taken_over(run, age, watched):
    left_by_another_machine(run, age)
    notes = []
    with Lease(run, notes.append):
        assert storage.list_names(run.path("lease")) == ["2.json"]
    assert bool(notes) == watched


def test_of_several_jobs_that_start_at_once_one_wins(run):
    left_by_another_machine(run, 5000)

    def enter(_):
        try:
            return Lease(run, print).__enter__()
        except UserError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(enter, range(6)))
    winner.require_held()
    winner.__exit__()


def test_a_holder_that_was_replaced_learns_of_it(run):
    def lost():
        try:
            held.require_held()
        except UserError:
            return True

    with Lease(run, print) as held:
        left_by_another_machine(run, number=2)
        wait_for(lost, 20)
        with pytest.raises(UserError, match="taken over"):
            held.claim.require_held()
    assert "2.json" in storage.list_names(run.path("lease"))

from types import SimpleNamespace

import pytest

from rayapp.cluster.interface import Failure
from rayapp.cluster.placement import NodeStatus, TrialSlots
from rayapp.cluster.trial_capacity import TrialCapacity
from rayapp.errors import OutOfMemory, UnfitNode, UserError


def capacity(kind, **total):
    status = NodeStatus(set(total), set(), total, total)
    nodes = SimpleNamespace(autoscaler=None, status=lambda kind: status, name=str)
    return TrialCapacity(TrialSlots(4, 1, kind, 1), nodes, lambda note: None)


def test_an_unfit_node_is_left_out_until_there_is_no_other():
    gpus = capacity("GPU", a=2, b=2)
    assert gpus.record(Failure(UnfitNode("no driver"), False, "a"), "one", 3).retryable
    assert gpus.avoided == {"a"}
    with pytest.raises(UserError, match="node b, and there is no room without it: no mount"):
        gpus.record(Failure(UnfitNode("no mount"), False, "b"), "two", 0)


def test_a_gpu_must_fail_two_different_trials():
    gpus, avoided = capacity("GPU", a=2, b=2), []
    for trial in ("one", "one", "two"):
        gpus.record(Failure(RuntimeError("CUDA error"), True, "a"), trial, 3)
        avoided.append(set(gpus.avoided))
    assert avoided == [set(), set(), {"a"}]


def test_a_trial_is_out_of_memory_only_if_it_had_the_memory_to_itself():
    cpus, failure = capacity("CPU", a=4), Failure(OutOfMemory(None), False)
    assert (cpus.record(failure, "one", 3).retryable, cpus.at_once) == (True, 3)
    assert not cpus.record(failure, "one", 0).retryable
    assert not capacity("GPU", a=4).record(failure, "one", 3).retryable

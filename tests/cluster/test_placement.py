import pytest

from rayapp import UserError
from rayapp.cluster.placement import Autoscaler, TrialSlots, place, trial_slots, worker_request
from rayapp.recipe.cluster import Cluster

GPU_NODES = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 32, "GPU": 4}]
ROWS = 32


@pytest.mark.parametrize(
    ("settings", "nodes", "kind", "held"),
    [
        ({}, [{"CPU": 8}], "CPU", [8]),
        ({"workers": 3}, [{"CPU": 8}], "CPU", [2, 2, 2]),
        ({"workers": 3}, [{"CPU": 8}, {"CPU": 5}], "CPU", [4, 4, 4]),
        ({"workers": [1, 8]}, [{"CPU": 2}, {"CPU": 1}], "CPU", [1, 1, 1]),
        ({}, GPU_NODES, "GPU", [1] * 8),
        ({"workers": [2, 6]}, GPU_NODES, "GPU", [1] * 6),
        ({"accelerator": "cpu"}, GPU_NODES, "CPU", [32, 32]),
        ({}, [{"GPU": 64}], "GPU", [1] * ROWS),
    ],
)
def test_placement(settings, nodes, kind, held):
    request = worker_request(Cluster(**settings), ROWS, nodes, None)
    free = {str(number): node.get(kind, 0) for number, node in enumerate(nodes)}
    placement = place(request, free)
    assert (placement.kind, [placement.per_worker] * len(placement.nodes)) == (kind, held)
    assert all(units <= free[node] for node, units in placement.reserved.items())


@pytest.mark.parametrize(
    ("settings", "limits", "expected"),
    [
        ({}, {"GPU": 16, "CPU": 64}, ("GPU", 1, 16)),
        ({}, {"CPU": 64}, ("CPU", 1, 1)),
        ({"workers": [4, 99]}, {"GPU": 16}, ("GPU", 4, 16)),
        ({"workers": 4, "accelerator": "gpu"}, None, ("GPU", 4, 4)),
        ({"accelerator": "gpu"}, None, ("GPU", 1, ROWS)),
    ],
)
def test_what_a_cluster_scaled_to_zero_is_asked_for(settings, limits, expected):
    request = worker_request(Cluster(**settings), ROWS, [{}], Autoscaler(limits))
    assert (request.kind, request.min_workers, request.requested) == expected
    assert place(request, {}) is None


@pytest.mark.parametrize(
    ("settings", "nodes", "autoscaler", "message"),
    [
        ({"workers": 9}, GPU_NODES, None, "9 workers need a GPU each, but the cluster has 8"),
        ({"workers": [17, 99]}, GPU_NODES, Autoscaler({"GPU": 16}), "can grow to 16"),
        ({"accelerator": "gpu"}, [{"CPU": 4}], None, "needs a GPU, but the cluster has 0"),
    ],
)
def test_workers_that_can_never_be_placed(settings, nodes, autoscaler, message):
    with pytest.raises(UserError, match=message):
        worker_request(Cluster(**settings), ROWS, nodes, autoscaler)


def test_a_range_waits_for_nodes_that_are_added_by_hand():
    assert worker_request(Cluster(workers=[9, 12]), ROWS, GPU_NODES, None).min_workers == 9


@pytest.mark.parametrize(
    ("workers", "trials", "nodes", "autoscaler", "expected"),
    [
        ("auto", 12, [{"CPU": 2}], None, (2, 1, "CPU", 1)),
        ("auto", 3, [{"CPU": 16}], None, (3, 1, "CPU", 5)),
        (2, 12, [{"CPU": 0}, {"CPU": 3}, {"CPU": 2}], None, (2, 2, "CPU", 1)),
        ((4, 32), 12, [{"CPU": 64, "GPU": 8}], None, (2, 4, "GPU", 1)),
        ("auto", 12, [{"CPU": 0}], Autoscaler({"CPU": 64, "GPU": 8}), (8, 1, "GPU", 1)),
        (1, 12, [{"CPU": 0}], Autoscaler(None), (12, 1, "CPU", 1)),
    ],
)
def test_trials_fill_the_cluster_and_no_more(workers, trials, nodes, autoscaler, expected):
    request = worker_request(Cluster(workers=workers), ROWS, nodes, autoscaler)
    assert trial_slots(request, trials, nodes, autoscaler) == TrialSlots(*expected)


@pytest.mark.parametrize(
    ("settings", "free", "on_nodes"),
    [
        ({"workers": [1, 99], "tensor_parallel": 4}, [8, 7, 3], [8, 4]),
        ({"workers": [1, 99], "tensor_parallel": 2, "context_parallel": 4}, [8, 7, 3], [8, 6, 2]),
        ({"workers": [1, 99], "expert_parallel": 8}, [8, 7], [8]),
        ({"workers": [1, 7], "context_parallel": 2}, [3, 3, 3], [3, 3]),
        ({"workers": [3, 99], "tensor_parallel": 2}, [3, 1, 1], None),
        ({"tensor_parallel": 8, "context_parallel": 2}, [8] * 80, [8] * 64),
    ],
)
def test_workers_come_in_whole_groups_and_tensor_groups_share_a_node(settings, free, on_nodes):
    request = worker_request(Cluster(**settings), ROWS, [{"GPU": 8}] * 80, None)
    placement = place(request, {f"{number:02}": count for number, count in enumerate(free)})
    assert (placement and list(placement.reserved.values())) == on_nodes


def test_one_machine_of_cpus_gets_one_group():
    request = worker_request(Cluster(tensor_parallel=2, context_parallel=2), ROWS, [{"CPU": 9}], None)
    assert place(request, {"a": 9}).reserved == {"a": 8}


def test_a_tensor_group_that_no_node_can_hold():
    with pytest.raises(UserError, match="a group of 8 must lie within one node, and the largest has 4 GPUs"):
        worker_request(Cluster(workers=8, tensor_parallel=8), ROWS, GPU_NODES, None)

import pytest

from rayapp import UserError
from rayapp.cluster.placement import Placement, place
from rayapp.recipe.schema import Cluster

GPU_NODES = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 32, "GPU": 4}]


@pytest.mark.parametrize(
    ("settings", "nodes", "ceiling", "expected"),
    [
        ({}, [{"CPU": 8}], None, Placement(1, {"CPU": 8})),
        ({"workers": 3}, [{"CPU": 8}], None, Placement(3, {"CPU": 2})),
        ({"workers": 3}, [{"CPU": 8}, {"CPU": 5}], None, Placement(3, {"CPU": 4})),
        ({}, GPU_NODES, None, Placement(8, {"GPU": 1})),
        ({"accelerator": "cpu"}, GPU_NODES, None, Placement(2, {"CPU": 32})),
        ({"workers": 16}, [{"CPU": 2}], {"GPU": 16}, Placement(16, {"GPU": 1})),
        ({"workers": 4, "accelerator": "gpu"}, [{"CPU": 2}], {}, Placement(4, {"GPU": 1})),
        ({"workers": 4}, [{}], {"CPU": 64}, Placement(4, {"CPU": 1})),
    ],
)
def test_placement(settings, nodes, ceiling, expected):
    assert place(Cluster(**settings), nodes, ceiling) == expected


@pytest.mark.parametrize(
    ("settings", "nodes", "ceiling", "message"),
    [
        ({"workers": 9}, GPU_NODES, None, "9 workers need a GPU each, but the cluster has 8"),
        ({"workers": 99}, GPU_NODES, {"GPU": 16}, "can grow to 16"),
        ({"accelerator": "gpu"}, [{"CPU": 4}], None, "GPU each, but the cluster has 0"),
    ],
)
def test_workers_that_can_never_be_placed(settings, nodes, ceiling, message):
    with pytest.raises(UserError, match=message):
        place(Cluster(**settings), nodes, ceiling)


def test_a_busy_cluster_is_shared():
    assert place(Cluster(), [{"CPU": 8}], None, free_cpus=[7]) == Placement(1, {"CPU": 7})

"""`check` names what is slow or wrong, and nothing else."""

import json
import socket
from dataclasses import replace

import pytest
import torch

import rayapp
from rayapp.diagnostics import device, outliers
from rayapp.diagnostics.reports import WorkerReport
from rayapp.objectives import segments
from rayapp.training import compiling
from tests.helpers import cli

HEALTHY = WorkerReport(
    device="cuda:0",
    hardware="H100",
    flops=650e12,
    peak_flops=989e12,
    all_reduce_rate=300e9,
    node_all_reduce_rate=450e9,
    link_all_reduce_rate=350e9,
)
VERSIONS = {"torch": "2.13.0", "driver": "580.1"}


def compared(*changes):
    reports = [
        replace(HEALTHY, **{"versions": VERSIONS, "problems": [], "warnings": []} | one) for one in changes
    ]
    outliers.flag(reports)
    return [" ".join(one.problems + [f"Warning: {text}" for text in one.warnings]) for one in reports]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"flops": 500e12}, "It is slow: a matrix product ran at 500 TFLOP/s, and on others at 620."),
        ({"link_all_reduce_rate": 20e9}, "all-reduce with other nodes ran at 20 GB/s, and elsewhere at 350."),
        ({"node_all_reduce_rate": 20e9}, "all-reduce within it ran at 20 GB/s"),
        ({"versions": VERSIONS | {"torch": "2.11.0"}}, "It has torch 2.11.0, and others have 2.13.0."),
        ({"versions": VERSIONS | {"driver": "570.2"}}, "Warning: It has driver 570.2"),
    ],
)
def test_the_odd_worker_is_named(change, expected):
    first, odd, last = compared({}, change, {"flops": 620e12})
    assert (first, last) == ("", "") and expected in odd


def test_cards_that_are_all_slow_are_held_to_the_data_sheet():
    assert all("20% of the data sheet's" in one for one in compared({"flops": 198e12}, {"flops": 198e12}))


def test_a_smaller_card_is_not_slow():
    assert compared({}, {}, {"hardware": "A100", "flops": 240e12, "peak_flops": 312e12}) == [""] * 3


def test_a_network_that_is_slow_everywhere_is_a_warning():
    tcp = {"all_reduce_rate": 1e9, "link_all_reduce_rate": 1e9}
    assert compared(tcp, tcp)[0].startswith("Warning: All-reduce between the nodes is as slow as over TCP")


def test_wrong_arithmetic_fails_the_check(monkeypatch, tmp_path):
    def attends_badly(*arguments):
        return 5 * attend(*arguments).flip(1)

    attend = segments._looped
    monkeypatch.setattr(segments, "_looped", attends_badly)  # Only compiled steps use it.
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    monkeypatch.setattr(device, "_MATMUL_SECONDS", 0)
    torch.compiler.reset()
    result = rayapp.check(overrides={"storage": str(tmp_path)}, local=True)
    torch.compiler.reset()
    (problem,) = result.problems
    assert not result.ok and problem.startswith(f"{socket.gethostname()}: Its losses in bfloat16 are wrong")


def test_a_node_without_a_compiler_passes_with_a_warning_and_keeps_no_file(tmp_path):
    variables = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = cli("check", "--local", "--json", f"storage={tmp_path}/runs", **variables)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    (worker,), (warning,) = result["workers"], result["warnings"]
    assert (result["ok"], worker["compiles"], worker["versions"]["torch"]) == (True, False, torch.__version__)
    assert worker["flops"] > 0 and worker["storage_read_rate"] > 0 and 0 < worker["loss_gap"] < 0.03
    assert "No working C++ compiler" in warning
    assert not [file for file in (tmp_path / "runs").rglob("*") if file.is_file()]

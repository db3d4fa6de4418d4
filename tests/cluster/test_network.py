"""Workers on several hosts find each other."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch.distributed as dist

from rayapp import UserError
from rayapp.cluster import network
from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.ray_worker import failure_of
from rayapp.errors import brief
from tests.helpers import assert_same_steps, environment
from tests.hosts import two_hosts
from tests.processes import started

GLOO, NCCL, FAMILY = NAMES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.mark.ray
def test_a_run_on_two_hosts_whose_names_mean_loopback(hosts, forking, recipe, tmp_path, unbroken):
    head, other = hosts
    variables = {
        "RAY_ADDRESS": f"{head.address}:6379",
        "RAY_AUTH_TOKEN": "of-this-test",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        roles = {
            head: ["--head", "--include-dashboard=false", f"--temp-dir={folder}"],
            other: [f"--address={variables['RAY_ADDRESS']}"],
        }
        for host, role in roles.items():
            command = ["ray", "start", "--block", "--num-cpus=1", f"--node-ip-address={host.address}", *role]
            node = stack.enter_context(started(*host.shell, *command, **variables, **forking))
            node.wait_for("Ray runtime started")
        arguments = [recipe, f"tokenizer={unbroken.folder}", "cluster.workers=2", "cluster.max_failures=0"]
        command = [*head.shell, sys.executable, "-m", "rayapp", "train", *arguments]
        job = stack.enter_context(started(*command, **variables))
        assert job.wait(300) == 0, job.output()
        assert all(f"({host.address}): rank" in job.output() for host in hosts)
    assert_same_steps(tmp_path / "runs/tiny", unbroken.folder)


CHOOSE = f"""
import json, os, sys
from rayapp.cluster.network import choose_interface

chosen = {{}}
for address in sys.argv[1:]:
    for name in {NAMES}:
        os.environ.pop(name, None)
    choose_interface(address)
    chosen[address] = [os.environ[name] for name in {NAMES} if name in os.environ]
print(json.dumps(chosen))
"""


def test_the_interface_of_each_kind_of_address(hosts):
    host = hosts[0]
    host.ip("link add cable10 type veth peer name cable11")
    for words in (
        "link set cable10 up",
        "link set cable11 up",
        "address add 10.77.0.9/24 dev cable1",
        "address add 10.78.0.1/24 dev cable1 label cable1:7",
        "address add 10.79.0.1/24 dev cable10",
        "address add fd77::1/64 dev cable11 nodad",
        "address add 10.80.0.1/32 dev lo",
        "route add 10.81.0.0/24 via 10.77.0.2",
    ):
        host.ip(words)
    expected = {
        "10.77.0.1": ["cable1", "=cable1"],
        "10.77.0.9": ["cable1", "=cable1"],
        "10.78.0.1": ["cable1:7", "=cable1"],
        "10.79.0.1": ["cable10", "=cable10"],
        "fd77::1": ["cable11", "=cable11", "AF_INET6"],
        "127.0.0.1": ["lo", "=lo"],
        "127.0.1.1": ["lo", "=lo"],
        "10.80.0.1": [],  # `lo` would mean 127.0.0.1.
        "10.81.0.1": ["cable1", "=cable1"],  # Held by a router, as behind NAT.
        "10.82.0.1": [],  # With no route.
    }
    command = [*host.shell, sys.executable, "-c", CHOOSE, *expected]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Its Ray address is on eth0. Gives the variables that a worker there ends up with."""
    interfaces = {"lo": ["127.0.0.1"], "eth0": ["fd77::1"], "ib0": ["10.1.0.1"], "ib1": ["10.2.0.1"]}
    monkeypatch.setattr(network, "_addresses_by_interface", lambda: interfaces)
    monkeypatch.setattr(network, "_source_address", lambda address: address)

    def choose(driver, own):
        with patch.dict(os.environ, driver, clear=True):
            job = WithCredentials(lambda: WithCredentials(print))
        # A sweep's trial hands the driver's settings on, and not those of the node that it runs on.
        with patch.dict(os.environ, {GLOO: "lo", NCCL: "lo"}, clear=True):
            function = job()
        with patch.dict(os.environ, own | {"HOME": str(tmp_path)}, clear=True):
            function.export()
            network.choose_interface("fd77::1")
            return [os.environ.get(name) for name in NAMES]

    return choose


@pytest.mark.parametrize(
    ("driver", "own", "expected"),
    [
        ({}, {}, ["eth0", "=eth0", "AF_INET6"]),
        ({}, {GLOO: "", NCCL: ""}, ["eth0", "=eth0", "AF_INET6"]),
        ({}, {GLOO: "ib0"}, ["ib0", "=eth0", "AF_INET6"]),
        ({}, {NCCL: "ib"}, ["eth0", "ib", None]),
        ({GLOO: "ib0,ib1", NCCL: "ib"}, {}, ["ib0,ib1", "ib", None]),
        ({NCCL: "^lo,docker"}, {}, ["eth0", "^lo,docker", None]),
        ({GLOO: "ib0", NCCL: "=ib0"}, {GLOO: "ib1", NCCL: "=ib1"}, ["ib1", "=ib1", None]),
        ({GLOO: "ens5", NCCL: "=ib"}, {}, ["eth0", "=eth0", "AF_INET6"]),
    ],
)
def test_a_nodes_setting_wins_and_then_the_drivers_where_it_fits(node, driver, own, expected):
    assert node(driver, own) == expected


def test_nccls_own_file_wins(node, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==ib0\n")
    assert node({NCCL: "ib"}, {}) == ["eth0", None, None]


def test_an_interface_that_does_not_exist_is_not_retried(monkeypatch):
    monkeypatch.setenv(GLOO, "absent0")
    with pytest.raises(RuntimeError) as raised:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    failure = failure_of(raised.value, "a")
    assert isinstance(failure.error, UserError) and not failure.retryable
    assert "for GLOO_SOCKET_IFNAME=absent0. Unset it, or name one of these: lo" in str(failure.error)


@pytest.mark.parametrize(
    ("message", "variable", "detail"),
    [
        (
            "Gloo connectFullMesh failed with [/__w/pytorch/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:152]"
            " timed out connecting: SO_ERROR: Connection refused, remote=[127.0.0.1]:9621$0",
            GLOO,
            "remote=[127.0.0.1]",
        ),
        (
            "The client socket has timed out after 300000ms while trying to connect to (10.77.0.1, 40123).",
            GLOO,
            "10.77.0.1",
        ),
        (
            "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled system error (run with"
            " NCCL_DEBUG=INFO for details), NCCL version 2.28.9\nncclSystemError: System call (e.g. socket, malloc)"
            " or external library call failed or device error.\nLast error:\n"
            "socketStartConnect: Connect to 172.17.0.1<40123> failed : No route to host",
            NCCL,
            "172.17.0.1",
        ),
    ],
)
def test_workers_that_cannot_connect_are_retried_with_a_remedy(monkeypatch, message, variable, detail):
    monkeypatch.setenv(variable, "eth0")
    failure = failure_of(RuntimeError(message), "a")
    assert failure.retryable
    shown = brief(failure.error)  # As the supervisor quotes it.
    assert all(words in shown for words in (f"{variable}=eth0", "Open all TCP ports", detail)), shown

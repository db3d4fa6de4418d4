"""A socket stands in for the head node."""

import queue
import socket
import sys
from types import SimpleNamespace

import pytest

from rayapp import UserError
from rayapp.cluster import head


@pytest.fixture
def server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        context = SimpleNamespace(gcs_address=f"127.0.0.1:{listening.getsockname()[1]}")
        monkeypatch.setattr(
            head, "ray", SimpleNamespace(get_runtime_context=lambda: context, is_initialized=lambda: True)
        )
        yield listening


def test_a_dead_head_explains_whatever_ray_raises(server):
    with pytest.raises(RuntimeError), head.watching_head(False, print):
        raise RuntimeError
    with (
        pytest.raises(UserError, match=r"head node at 127\.0\.0\.1:\d+ no longer answers"),
        head.watching_head(False, print),
    ):
        server.close()
        raise RuntimeError


def test_a_dead_head_ends_a_command_that_waits_for_it(server, monkeypatch, capfd):
    exits = queue.Queue()
    monkeypatch.setattr(head, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(
        head,
        "os",
        SimpleNamespace(_exit=exits.put, environ={"RAY_gcs_rpc_server_reconnect_timeout_s": "0.1"}),
    )
    monkeypatch.setattr(sys, "__stderr__", sys.stderr)
    with head.watching_head(False, print):
        server.close()
        assert exits.get(timeout=60) == 2
    assert capfd.readouterr().err.startswith("error: Ray's head node at")


def test_a_head_that_is_dead_from_the_start(server, monkeypatch):
    address = f"127.0.0.1:{server.getsockname()[1]}"
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "0")
    head.wait_for_head(address, print)
    server.close()
    with pytest.raises(ConnectionError, match="does not answer"):
        head.wait_for_head(address, print)

"""Ray nodes on hosts of their own, and an object store, with links that can fail. It needs root."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.nodes import Nodes
from rayapp.threads import in_background
from tests.helpers import wait_for
from tests.hosts import Host, new_host
from tests.processes import started


def enter_own_network(module: str) -> None:
    """Run this program again in a network namespace with no route out, so that it leaves the machine's alone."""
    if "RAYAPP_OWN_NETWORK" not in os.environ:
        # Without the second variable, Ray may take every node's address for 127.0.0.1.
        variables = os.environ | {"RAYAPP_OWN_NETWORK": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        os.execvpe("unshare", ["unshare", "--net", sys.executable, "-m", module, *sys.argv[1:]], variables)
    for words in ("link set lo up", "link add switch address 02:00:00:00:00:01 type bridge"):
        subprocess.run(["ip", *words.split()], check=True)
    head().plug_in()


def head() -> Host:
    return Host(os.getpid(), "10.77.0.1", "switch")


@dataclass
class Node:
    host: Host
    node_id: str
    running: ExitStack


class NetworkedNodes(Nodes):
    """The head is on this host. Each other node gets a new one, joined to it by a switch."""

    def __init__(self, folder: Path, **variables: str) -> None:
        super().__init__(**variables)
        self._head["node_ip_address"] = head().address
        self._folder, self._hosts, self._added = folder, ExitStack(), 1

    def __exit__(self, *exception: object) -> None:
        with self._hosts:
            super().__exit__(*exception)

    def add(self, **resources: int) -> Node:
        self._added += 1
        host = self._hosts.enter_context(new_host(self._folder, self._added))
        port = f"port{self._added}"
        head().ip(f"link add {port} master switch type veth peer name {host.interface} netns {host.pid}")
        head().ip(f"link set {port} up")
        host.plug_in()
        options = [f"--address={self._cluster.address}", f"--node-ip-address={host.address}", "--num-cpus=1"]
        options += ["--num-gpus=0", f"--object-store-memory={100 << 20}", "--block"]
        running, own = ExitStack(), {"XDG_CACHE_HOME": str(self._folder / f"cache{self._added}")}
        running.enter_context(started(*host.shell, "ray", "start", *options, **self.variables | own))
        wait_for(lambda: host.address in self._alive())
        self.workers.append(Node(host, self._alive()[host.address], running))
        return self.workers[-1]

    def kill(self, node: Any) -> None:
        node.running.close()
        self.workers.remove(node)

    def remove_dead(self) -> None:
        """Ray gives up a node whose link has been silent for long."""
        for node in [one for one in self.workers if one.host.address not in self._alive()]:
            self.kill(node)

    def _alive(self) -> dict[str, str]:
        nodes = self._cluster.global_state.node_table()
        return {node["NodeManagerAddress"]: node["NodeID"] for node in nodes if node["Alive"]}


class StoreLink:
    """Passes the hosts' connections on to a server on loopback."""

    def __init__(self, port: int) -> None:
        self._port, self._listener = port, socket.create_server((head().address, 0))
        self.url = f"http://{head().address}:{self._listener.getsockname()[1]}"
        self._flowing, self._resetting = threading.Event(), False
        self._flowing.set()

    def __enter__(self) -> Self:
        in_background(self._accept)
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.close()

    @contextmanager
    def outage(self, silent: bool) -> Iterator[None]:
        """Requests and answers are held up, or else their connections are broken."""
        if silent:
            self._flowing.clear()
        self._resetting = not silent
        try:
            yield
        finally:
            self._resetting = False
            self._flowing.set()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(("127.0.0.1", self._port))
            for ends in (client, server), (server, client):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with source, suppress(OSError):
            while (chunk := source.recv(1 << 16)) and self._flowing.wait() and not self._resetting:
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)

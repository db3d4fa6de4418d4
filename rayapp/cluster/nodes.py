"""The cluster's nodes as they are now: alive, leaving, free, and able to reach the storage."""

import math
import socket
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state

from rayapp.cluster.autoscaler import Request, find_autoscaler
from rayapp.cluster.credentials import WithCredentials
from rayapp.cluster.interface import Survey
from rayapp.cluster.storage_check import StorageCheck
from rayapp.errors import UserError

_CONNECT_SECONDS = 2
_CHECK_SECONDS = 180
_RECHECK_SECONDS = 60
_SHUNNED_SECONDS = 1800


def on_node(node: str) -> dict[str, str]:
    return {"ray.io/node-id": node}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


@dataclass
class _Check:
    task: Any
    began: float
    passed: bool | None = None
    refused: bool = False
    """As of the last check that ended."""


class RayNodes:
    def __init__(self, note: Callable[[str], None], embedded: bool) -> None:
        self._note, self._request = note, Request()
        self.autoscaler = None if embedded else find_autoscaler()
        self.have_trained = False
        self._shunned_at: dict[str, float] = {}
        self._unusable: set[str] = set()
        self._storage_check: StorageCheck | None = None
        self._checks: dict[str, _Check] = {}
        self._addresses: dict[str, tuple[str, int]] = {}

    def resources(self) -> dict[str, dict[str, float]]:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._addresses |= {
            one["NodeID"]: (one["NodeManagerAddress"], one["NodeManagerPort"]) for one in nodes
        }
        return {node["NodeID"]: node["Resources"] for node in nodes}

    def survey(self, kind: str) -> Survey:
        alive, leaving = self.resources(), set(state.get_draining_nodes())
        total = {
            node: int(has[kind])
            for node, has in alive.items()
            if has.get(kind, 0) >= 1
            and node not in leaving
            and not self._is_shunned(node)
            and self._has_reach(node)
        }
        unreserved, ours = available_resources_per_node(), self._request.held()
        free = {
            node: min(total[node], int(unreserved.get(node, {}).get(kind, 0)) + ours[node]) for node in total
        }
        self._unusable = {
            node
            for node in alive
            if self._is_shunned(node) or (node in self._checks and self._checks[node].refused)
        }
        return Survey(set(alive), leaving, total, free)

    def shun(self, node: str) -> None:
        self._shunned_at[node] = time.monotonic()

    def _is_shunned(self, node: str) -> bool:
        return time.monotonic() - self._shunned_at.get(node, -math.inf) < _SHUNNED_SECONDS

    def silent(self, nodes: Collection[str]) -> set[str]:
        """Those that take no connection. Ray itself needs up to a minute to give a node up."""
        with ThreadPoolExecutor(64) as pool:
            return {
                node
                for node, answers in zip(nodes, pool.map(self._answers, nodes), strict=True)
                if not answers
            }

    def ask_for(self, kind: str, count: int) -> None:
        if self.autoscaler:
            self._request.ask_for(kind, count, self._unusable)

    def name(self, node: str) -> str:
        return f"{self._addresses[node][0]} ({node[:8]})"

    def require(self, storage_check: StorageCheck, kind: str) -> None:
        """Of every node that has this resource: of those present before it returns, of later ones as they come."""
        if storage_check != self._storage_check:
            self._storage_check, self._checks = storage_check, {}
        deadline = time.monotonic() + _CHECK_SECONDS
        while time.monotonic() < deadline:
            alive = self.survey(kind).alive
            pending = {node for node, check in self._checks.items() if check.passed is None} & alive
            if not pending - self.silent(pending):
                return
            time.sleep(0.2)

    def _has_reach(self, node: str) -> bool:
        if self._storage_check is None or node == this_node():
            return True
        check = self._checks.get(node)
        if check is None or (check.passed is False and time.monotonic() - check.began > _RECHECK_SECONDS):
            task = _run.options(label_selector=on_node(node)).remote(
                WithCredentials(self._storage_check.check)
            )
            check = self._checks[node] = _Check(task, time.monotonic(), refused=bool(check and check.refused))
        if check.passed is None and ray.wait([check.task], timeout=0)[0]:
            try:
                mistake = ray.get(check.task)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                mistake = UserError(
                    f"The node {self.name(node)} cannot run rayapp: {str(error).strip().splitlines()[-1]}"
                )
            except ray.exceptions.RayError:  # The node is going down.
                check.passed = False
                return False
            check.passed, check.refused = mistake is None, mistake is not None
            if mistake and not self.have_trained:
                raise mistake
            if mistake:
                self._note(f"Going on without a node. {mistake}")
        return bool(check.passed)

    def _answers(self, node: str) -> bool:
        try:
            socket.create_connection(self._addresses[node], _CONNECT_SECONDS).close()
        except OSError:
            return False
        return True


@ray.remote(num_cpus=0, max_retries=0)
def _run(check: Callable[[], None]) -> UserError | None:
    try:
        check()
    except UserError as mistake:
        return mistake
    return None

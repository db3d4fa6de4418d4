"""The cluster's nodes as they are now: alive, draining, free, and able to reach the storage."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ray
from ray._private.state import available_resources_per_node, state

from rayapp.cluster.autoscaler import ScaleUpRequest, find_autoscaler
from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.network import accepts_connections
from rayapp.cluster.placement import NodeStatus, Resources
from rayapp.cluster.storage_check import StorageCheck
from rayapp.errors import UserError

_CHECK_SECONDS = 180
_RECHECK_SECONDS = 60
_EXCLUDED_SECONDS = 1800


def on_node(node: str) -> dict[str, str]:
    return {"ray.io/node-id": node}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


@dataclass
class _NodeCheck:
    task: ray.ObjectRef
    began: float
    passed: bool | None = None
    unfit: bool = False
    """The verdict of the last check that ended, which holds while the next one runs."""


class Nodes:
    def __init__(self, note: Callable[[str], None], embedded: bool) -> None:
        self._note, self._request = note, ScaleUpRequest()
        self.autoscaler = None if embedded else find_autoscaler()
        self.training_began = False
        """Until then an unfit node is an error. Afterwards nobody may be watching, so it is left out."""
        self._excluded_until: dict[str, float] = {}
        self._silent_links: dict[tuple[str, str], ray.ObjectRef] = {}
        self._unusable: set[str] = set()
        self._storage_check: StorageCheck | None = None
        self._checks: dict[str, _NodeCheck] = {}
        self._addresses: dict[str, tuple[str, int]] = {}

    def resources(self) -> list[Resources]:
        return list(self._alive().values())

    def _alive(self) -> dict[str, Resources]:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self._addresses |= {
            key: (one["NodeManagerAddress"], one["NodeManagerPort"]) for key, one in nodes.items()
        }
        return {key: node["Resources"] for key, node in nodes.items()}

    def status(self, kind: str) -> NodeStatus:
        alive, draining = self._alive(), set(state.get_draining_nodes())
        excluded = {node for node in alive if time.monotonic() < self._excluded_until.get(node, 0)}
        excluded |= self._cut_off(alive)
        total = {
            node: int(alive[node][kind])
            for node in alive.keys() - draining - excluded
            if alive[node].get(kind, 0) >= 1 and self._sees_storage(node)
        }
        unreserved, ours = available_resources_per_node(), self._request.reserved()
        free = {
            node: min(total[node], int(unreserved.get(node, {}).get(kind, 0)) + ours[node]) for node in total
        }
        self._unusable = excluded | {node for node in alive.keys() & self._checks if self._checks[node].unfit}
        return NodeStatus(set(alive), draining, total, free)

    def exclude(self, node: str) -> None:
        self._excluded_until[node] = time.monotonic() + _EXCLUDED_SECONDS

    def exclude_until_linked(self, node: str, peer: str) -> None:
        """Leave the node out for as long as it cannot reach the other."""
        waiting = _wait_for_link.options(label_selector=on_node(node))
        self._silent_links[node, peer] = waiting.remote(self._addresses[peer])

    def _cut_off(self, alive: Collection[str]) -> set[str]:
        for (node, peer), task in list(self._silent_links.items()):
            if node not in alive or peer not in alive or ray.wait([task], timeout=0)[0]:
                ray.cancel(self._silent_links.pop((node, peer)), force=True)
        return {node for node, _ in self._silent_links}

    def addresses(self, nodes: Collection[str]) -> dict[str, tuple[str, int]]:
        """Of those that are alive."""
        return {node: self._addresses[node] for node in self._alive() if node in nodes}

    def unreachable(self, nodes: Collection[str]) -> set[str]:
        """Return those that accept no connection. Ray itself needs up to a minute to declare a node dead."""
        with ThreadPoolExecutor(64) as pool:
            answers = pool.map(lambda node: accepts_connections(*self._addresses[node]), nodes)
            return {node for node, answered in zip(nodes, answers, strict=True) if not answered}

    def request(self, kind: str, count: int) -> None:
        """Ask the autoscaler, if there is one, for this many more."""
        if self.autoscaler:
            self._request.update(kind, count, self._unusable)

    def name(self, node: str) -> str:
        return f"{self._addresses[node][0]} ({node[:8]})"

    def require(self, storage_check: StorageCheck, kind: str) -> None:
        """Run the check on every node with this resource: now on those present, and on others as they join."""
        if storage_check != self._storage_check:
            self._storage_check, self._checks = storage_check, {}
        deadline = time.monotonic() + _CHECK_SECONDS
        while time.monotonic() < deadline:
            alive = self.status(kind).alive
            pending = {node for node, check in self._checks.items() if check.passed is None} & alive
            if not pending - self.unreachable(pending):
                return
            time.sleep(0.2)

    def _sees_storage(self, node: str) -> bool:
        """Start or poll the node's check, without waiting for it."""
        if self._storage_check is None or node == this_node():
            return True
        check = self._checks.get(node)
        if check is None or (check.passed is False and time.monotonic() - check.began > _RECHECK_SECONDS):
            task = _run.options(label_selector=on_node(node)).remote(
                WithCredentials(self._storage_check.check)
            )
            check = self._checks[node] = _NodeCheck(task, time.monotonic(), unfit=bool(check and check.unfit))
        if check.passed is None and ray.wait([check.task], timeout=0)[0]:
            try:
                error = ray.get(check.task)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as crash:
                cause = str(crash).strip().splitlines()[-1]
                error = UserError(f"The node {self.name(node)} cannot run rayapp: {cause}")
            except ray.exceptions.RayError:  # The node is going down.
                check.passed = False
                return False
            check.passed, check.unfit = error is None, error is not None
            if error and not self.training_began:
                raise error
            if error:
                self._note(f"Going on without a node. {error}")
        return bool(check.passed)


@ray.remote(num_cpus=0, max_retries=0)
def _wait_for_link(address: tuple[str, int]) -> None:
    while not accepts_connections(*address):
        time.sleep(1)


@ray.remote(num_cpus=0, max_retries=0)
def _run(check: Callable[[], None]) -> UserError | None:
    try:
        check()
    except UserError as error:
        return error
    return None

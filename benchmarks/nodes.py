"""A cluster of real Ray nodes on this machine, and the failures of spot machines."""

import os
import secrets
import signal
import time
from contextlib import suppress
from typing import Any, Self
from unittest.mock import patch

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

_TOKEN = secrets.token_hex()  # One for this process, since Ray reads it only once.
_SMALL = {"object_store_memory": 100 << 20, "num_gpus": 0}


class Nodes:
    """The head has no CPU, as in cluster.yaml."""

    def __init__(self, **variables: str) -> None:
        self.variables = variables | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": _TOKEN}
        """The environment of the nodes, and of any driver that is to join them."""
        self._patch = patch.dict(os.environ, self.variables)
        self._head: dict[str, Any] = _SMALL | {"num_cpus": 0, "include_dashboard": False}

    def __enter__(self) -> Self:
        self._patch.start()
        self._cluster = Cluster(True, head_node_args=self._head)
        self.variables["RAY_ADDRESS"] = self._cluster.address
        self.logs = self._cluster.head_node.get_logs_dir_path()
        self.workers: list[Any] = []
        return self

    def __exit__(self, *exception: object) -> None:
        while self.workers:
            self.kill(self.workers[0])
        self._cluster.shutdown()
        self._patch.stop()

    def add(self, **resources: int) -> Any:
        self.workers.append(self._cluster.add_node(wait=False, **_SMALL | {"num_cpus": 1} | resources))
        return self.workers[-1]

    def kill(self, node: Any) -> None:
        """Kill all of its processes at once, with no notice to the other nodes."""
        for process in self._processes(node):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self._cluster.remove_node(node, allow_graceful=False)
        self.workers.remove(node)

    def give_notice(self, node: Any) -> None:
        deadline_ms = int(1000 * (time.time() + 120))
        client = ray._raylet.GcsClient(address=self._cluster.address)
        accepted, why_not = client.drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "spot", deadline_ms)
        assert accepted, why_not

    def trainer(self, node: Any) -> psutil.Process | None:
        """Find the process of the Ray Train worker on a node."""
        for actor in self._cluster.global_state.actor_table(None, actor_state_name="ALIVE").values():
            if actor["ActorClassName"] == "RayTrainWorker" and actor["Address"]["NodeID"] == node.node_id:
                with suppress(psutil.NoSuchProcess):
                    return psutil.Process(actor["Pid"])
        return None

    def _processes(self, node: Any) -> list[psutil.Process]:
        try:
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            return [raylet, *raylet.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

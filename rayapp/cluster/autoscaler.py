"""Whether a cluster can grow, and asking it to."""

import json
import re
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._private.state import state
from ray.experimental.internal_kv import _internal_kv_get

from rayapp.cluster.placement import Autoscaler

# A fixed cluster has an autoscaler too, which only watches, and names each node's type after its id.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]{56}")


def find_autoscaler() -> Autoscaler | None:
    """Ray has no public call for it; this reads what Ray Train and `ray status` do."""
    config = state.get_cluster_config()
    if config and not all(_WATCHED_NODE.fullmatch(group.name) for group in config.node_group_configs):
        return Autoscaler(state.get_max_resources_from_cluster_config() or None)
    status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
    node_types = status.get("autoscaler_report", {}).get("active_nodes", {})
    # The older autoscaler says that it is there, but not how far it may go.
    return None if all(map(_WATCHED_NODE.fullmatch, node_types)) else Autoscaler(None)


class Request:
    """A placement group that is never used. Unlike `request_resources`, it ends with the job, however that ends."""

    def __init__(self) -> None:
        self._group: Any = None
        self._bundles: list[dict[str, int]] = []

    def ask_for(self, kind: str, count: int) -> None:
        """To be repeated: what has arrived is let go again, for the workers."""
        bundles = [{kind: 1}] * count
        if self._group and (bundles != self._bundles or self._is_met()):
            ray.util.remove_placement_group(self._group)
            self._group = None
        elif bundles and not self._group:
            self._group, self._bundles = ray.util.placement_group(bundles), bundles

    def _is_met(self) -> bool:
        return ray.util.placement_group_table(self._group)["state"] == "CREATED"

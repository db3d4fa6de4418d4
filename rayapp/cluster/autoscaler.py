"""Whether a cluster can grow. Ray has no public call for it; this reads what Ray Train and `ray status` do."""

import json
import re

from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._private.state import state
from ray.experimental.internal_kv import _internal_kv_get

# A fixed cluster has an autoscaler too, which only watches, and names each node's type after its id.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]{56}")


def growth_limits() -> dict[str, float] | None:
    """The most of each resource that the cluster may have, empty if that is unknown, or None if it is fixed."""
    config = state.get_cluster_config()
    if config and not all(_WATCHED_NODE.fullmatch(group.name) for group in config.node_group_configs):
        return state.get_max_resources_from_cluster_config()
    status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
    node_types = status.get("autoscaler_report", {}).get("active_nodes", {})
    # The older autoscaler says that it is there, but not how far it may go.
    return None if all(map(_WATCHED_NODE.fullmatch, node_types)) else {}

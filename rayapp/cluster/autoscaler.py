"""Whether a cluster can grow, and asking it to."""

import json
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.experimental.internal_kv import _internal_kv_get

from rayapp.cluster.placement import Autoscaler, resource_limits

# A fixed cluster has an autoscaler too, which only watches, and names each node's type after its id.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]{56}")
_HOLDING_SECONDS = 180


def not_on_nodes(nodes: set[str]) -> dict[str, str]:
    return {"ray.io/node-id": f"!in({','.join(sorted(nodes))})"}


def find_autoscaler() -> Autoscaler | None:
    """Ray has no API for this. The autoscaler's file is on the head, where jobs run; KubeRay has no file."""
    if config := _config_on_this_machine():
        types = config.get("available_node_types", {}).values()
        return Autoscaler(
            resource_limits(config),
            [one.get("resources") or {} for one in types if one.get("max_workers") != 0],
        )
    status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")  # From autoscaler v1.
    types = [*status.get("autoscaler_report", {}).get("active_nodes", {})]
    types += [
        node.node_type_name
        for node in ray._private.worker.global_worker.gcs_client.get_all_node_info().values()
    ]
    return Autoscaler(None) if any(name and not _WATCHED_NODE.fullmatch(name) for name in types) else None


def _config_on_this_machine() -> Any:
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{port}"):
            with suppress(OSError, psutil.Error):
                path = Path(process.cwd(), Path(options["--autoscaling-config"]).expanduser())
                return yaml.safe_load(path.read_bytes())
    return None


class ScaleUpRequest:
    """A placement group for each missing worker, which keeps what arrives until the workers are started.

    The autoscaler ignores one large group unless all of it fits, and `request_resources` outlives a killed job.
    """

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._asked: object = None
        self._asked_at = 0.0

    def update(self, kind: str, count: int, avoided: set[str]) -> None:
        """Call this repeatedly while waiting. A count of 0 withdraws the request."""
        # Letting go now and then, so that two jobs that each hold half of what they need do not wait forever.
        if self._asked == (kind, count, avoided) and time.monotonic() - self._asked_at < _HOLDING_SECONDS:
            return
        for group in self._groups:
            ray.util.remove_placement_group(group)
        selector = [not_on_nodes(avoided)] if avoided else None
        self._groups = [
            ray.util.placement_group([{kind: 1}], bundle_label_selector=selector) for _ in range(count)
        ]
        self._asked, self._asked_at = (kind, count, avoided), time.monotonic()

    def reserved(self) -> Counter[str]:
        """Count what the request holds on each node."""
        tables = map(ray.util.placement_group_table, self._groups)
        return Counter(table["bundles_to_node_id"][0] for table in tables if table["state"] == "CREATED")

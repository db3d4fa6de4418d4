"""The most that a running cluster could give a run, by what its nodes and its autoscaler declare."""

from collections.abc import Sequence

from rayapp.cluster.interface import Capacity
from rayapp.cluster.placement import Autoscaler, Resources, WorkerRequest
from rayapp.training.cards import Card, card_named

_CARD = "accelerator_type:"


def capacity_of(
    request: WorkerRequest, nodes: Sequence[Resources], autoscaler: Autoscaler | None
) -> Capacity:
    """Assume the best of what is unknown, so that no run is refused that might fit."""
    possible = [
        one for one in (*nodes, *(autoscaler.node_types if autoscaler else ())) if one.get(request.kind)
    ]
    all_known = bool(possible) and (autoscaler is None or autoscaler.limits is not None)
    if request.kind == "CPU":
        # Ray offers about 70% of a node's memory, and keeps the rest for its object store.
        memory = [one.get("memory", 0) + one.get("object_store_memory", 0) for one in possible]
        workers = max(request.requested, min(request.max_workers, len(nodes)))
        return Capacity("CPU", workers, 1, None, int(max(memory)) if all_known and all(memory) else None)
    cards = list(map(_card, possible))
    largest = (
        max(filter(None, cards), key=lambda card: card.memory_bytes) if all_known and all(cards) else None
    )
    on_node = int(max(one["GPU"] for one in possible)) if all_known else request.requested
    return Capacity("GPU", max(request.min_workers, request.requested), on_node, largest, None)


def _card(node: Resources) -> Card | None:
    return next((card_named(name.removeprefix(_CARD)) for name in node if name.startswith(_CARD)), None)

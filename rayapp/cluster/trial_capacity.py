"""Where a sweep's trials may run, and how many at once, given how earlier ones have failed."""

from collections import defaultdict
from collections.abc import Callable

from rayapp.cluster.interface import Failure
from rayapp.cluster.nodes import Nodes
from rayapp.cluster.placement import TrialSlots
from rayapp.errors import OutOfMemory, UserError, brief


class TrialCapacity:
    def __init__(self, slots: TrialSlots, nodes: Nodes, note: Callable[[str], None]) -> None:
        self.slots, self._nodes, self._note = slots, nodes, note
        self.at_once = slots.count
        self.avoided: set[str] = set()
        self._failed_trials_by_node: dict[str, set[str]] = defaultdict(set)

    def record(self, failure: Failure, trial: str, others_running: int) -> Failure:
        """Learn from a trial's failure, and return it as retryable if the trial did not cause it."""
        if isinstance(failure.error, OutOfMemory) and self.slots.kind == "CPU" and others_running:
            self.at_once = min(self.at_once, others_running)
            self._note(f"Memory ran out. Going on with up to {self.at_once} trials at a time.")
            return failure._replace(retryable=True)
        if not (node := failure.node):
            return failure
        self._failed_trials_by_node[node].add(trial)
        # One trial's values may be what upsets a GPU, but not two trials'.
        if node not in self.avoided and (not failure.retryable or len(self._failed_trials_by_node[node]) > 1):
            self._avoid(node, failure.error)
        return failure._replace(retryable=True)

    def _avoid(self, node: str, error: Exception) -> None:
        self.avoided.add(node)
        slots = self.slots
        left = self._nodes.status(slots.kind).without(self.avoided).total.values()
        name = self._nodes.name(node)
        if not self._nodes.autoscaler and sum(units // slots.per_worker for units in left) < slots.workers:
            raise UserError(
                f"Trials fail on the node {name}, and there is no room without it: {brief(error)}"
            )
        self._note(f"Leaving out the node {name}: {brief(error)}")

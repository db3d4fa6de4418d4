"""The faults that a soak draws from. Each returns once training has gone on, and raises SystemExit if it does not."""

import random
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import psutil

from benchmarks.job import Job
from benchmarks.network import NetworkedNodes, Node, StoreLink, head
from rayapp import storage
from rayapp.runs.folder import RunFolder
from tests.hosts import silent_link

MOST_NODES = 3


class Faults:
    def __init__(
        self, job: Job, nodes: NetworkedNodes, run: RunFolder, store: StoreLink | None, seed: int
    ) -> None:
        self._job, self._nodes, self._run, self._store = job, nodes, run, store
        self._rng = random.Random(seed)
        self._newest_at_faults: list[object] = []

    def hangs(self) -> dict[str, Callable[[], float]]:
        kinds = {
            "a worker is frozen": partial(self._hang, "a signal has stopped"),
            "a worker hangs in Python": partial(self._hang, "time.sleep"),
            "a worker hangs with the GIL": partial(self._hang, "native code"),
        }
        return kinds | ({"a link between nodes is silent": self._cut_link} if self._several else {})

    def draw(self) -> tuple[str, Callable[[], float]]:
        self.settle()
        job, nodes, rng = self._job, self._nodes, self._rng
        # A third failure without a checkpoint would only be followed by a long pause.
        job.wait_until(lambda: self._newest_at_faults[-2:] != [self._run.checkpoints().newest()] * 2)
        self._newest_at_faults.append(self._run.checkpoints().newest())
        time.sleep(rng.uniform(0, 2))
        restarts: dict[str, Callable[[], object]] = {
            "a worker is killed": partial(self._signal_worker, signal.SIGKILL),
            "a worker gets SIGTERM": partial(self._signal_worker, signal.SIGTERM),
            "the driver is killed": partial(job.restart, signal.SIGKILL),
            "the driver gets SIGTERM": partial(job.restart, signal.SIGTERM),
            "a node dies during a restart": self._replace_during_restart,
            "a shard is damaged": self._damage_shard,
            "the metrics are damaged": self._damage_metrics,
        }
        if len(self._run.checkpoints().complete()) > 1:
            restarts["a checkpoint is damaged"] = self._damage_checkpoint
        if self._several:
            restarts["a node dies"] = lambda: nodes.kill(rng.choice(nodes.workers))
            restarts["a node is preempted"] = self._preempt
        kinds = {name: partial(job.seconds_to_train_after, fault) for name, fault in restarts.items()}
        kinds |= self.hangs() | {"a node is cut off": self._cut_off}
        kinds["the driver is suspended"] = partial(self._outage, job.suspended())
        if self._store:
            kinds["the store breaks connections"] = partial(self._outage, self._store.outage(silent=False))
            kinds["the store is silent"] = partial(self._outage, self._store.outage(silent=True))
        if rng.random() < (MOST_NODES - len(nodes.workers)) / 8:
            return "a node arrives", partial(job.seconds_to_train_after, nodes.add)
        return rng.choice(list(kinds.items()))

    def settle(self) -> None:
        """Wait until every node trains, so that the restart after a fault is that fault's."""

        def settled() -> bool:
            self._nodes.remove_dead()
            return self._job.workers == len(self._nodes.workers)

        self._job.wait_until(settled)

    @property
    def _several(self) -> bool:
        return len(self._nodes.workers) > 1

    def _worker(self) -> tuple[Node, psutil.Process]:
        node = self._rng.choice(self._nodes.workers)
        return node, self._job.wait_until(lambda: self._nodes.trainer(node))

    def _signal_worker(self, number: int) -> None:
        self._worker()[1].send_signal(number)

    def _hang(self, words: str) -> float:
        """The message must name this worker's node alone, and its process must end."""
        job, (node, process), shown = self._job, self._worker(), len(self._job.lines)
        hang = partial(job.pace.hang, process.pid, holding_gil="native" in words)
        seconds = job.seconds_to_train_after(process.suspend if "signal" in words else hang)
        job.require_shown(rf"Worker \d on \S+ \({re.escape(node.host.address)}\) hangs.*{words}", shown)
        job.wait_until(lambda: not process.is_running())
        return seconds

    def _cut_link(self) -> float:
        job, hosts = self._job, [node.host for node in self._rng.sample(self._nodes.workers, 2)]
        with ExitStack() as cut:
            shown = len(job.lines)
            seconds = job.seconds_to_train_after(lambda: cut.enter_context(silent_link(*hosts)))
        either = "|".join(re.escape(host.address) for host in hosts)
        job.require_shown(rf"link from \S+ \(({either})\) to \S+ \(({either})\) has gone silent", shown)
        return seconds

    def _cut_off(self) -> float:
        """Its worker lives on, and still sees a storage that is on the disk. Then the links come back."""
        nodes, node = self._nodes, self._rng.choice(self._nodes.workers)

        def cut_links() -> None:
            for host in [head(), *(other.host for other in nodes.workers if other is not node)]:
                cut.enter_context(silent_link(node.host, host))
            if not self._several:
                nodes.add()

        with ExitStack() as cut:
            seconds = self._job.seconds_to_train_after(cut_links)
        time.sleep(3)
        return seconds

    def _outage(self, outage: AbstractContextManager[None]) -> float:
        """Up to three times as long as a hang may last here, and no worker may be taken for hung."""
        job, began, shown = self._job, time.monotonic(), len(self._job.lines)
        with outage:
            time.sleep(self._rng.uniform(3, 30))
        saved = self._run.checkpoints().newest()
        job.wait_until(lambda: self._run.checkpoints().newest() != saved)
        if any("hang" in line for line in job.lines[shown:]):
            raise SystemExit("An outage was taken for a hang.")
        return time.monotonic() - began

    def _preempt(self) -> None:
        node = self._rng.choice(self._nodes.workers)
        self._nodes.give_notice(node)
        time.sleep(self._rng.uniform(0, 4))  # Sometimes too soon for the checkpoint.
        self._nodes.kill(node)

    def _replace_during_restart(self) -> None:
        self._signal_worker(signal.SIGKILL)
        time.sleep(self._rng.uniform(1, 6))
        self._nodes.kill(self._rng.choice(self._nodes.workers))
        self._nodes.add()

    def _damage_shard(self) -> None:
        """Under the running job, whose next group of workers meets it."""
        self._damage(self._run.tokens_folder, ".shard")
        self._signal_worker(signal.SIGKILL)

    def _damage_checkpoint(self) -> None:
        def damage() -> None:
            newest = self._run.checkpoints().complete()[0]
            self._damage(newest.uri, self._rng.choice([".safetensors", "checkpoint.json"]))

        self._job.restart(signal.SIGKILL, damage)

    def _damage_metrics(self) -> None:
        """In a store, metrics.jsonl lags and so is no second copy of the segments."""
        of_segment = not self._store and self._rng.random() < 0.5
        place = (self._run.path("metrics"), "") if of_segment else (self._run.uri, "metrics.jsonl")
        self._job.restart(signal.SIGKILL, partial(self._damage, *place))

    def _damage(self, folder: str, ending: str) -> None:
        """Delete one such file, cut it, or change a bit."""
        names = [name for name in storage.list_names(folder) if name.endswith(ending) and name[0] != "."]
        if not names:  # Deleted before, and not missed yet.
            return
        uri, way = storage.join(folder, self._rng.choice(sorted(names))), self._rng.randrange(3)
        content = bytearray(storage.read_bytes(uri))
        print(f"    {uri} is {('deleted', 'changed', 'cut')[way]}", file=sys.stderr)
        if way == 0 or not content:
            storage.remove(uri)
            return
        place = self._rng.randrange(len(content))
        content[place] ^= 1
        storage.write_bytes(uri, bytes(content if way == 1 else content[:place]))

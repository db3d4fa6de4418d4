"""The loop's reporter for a table model: it scores each epoch, keeps the best weights and stops early."""

import time
from collections import defaultdict
from typing import Any

import torch

from rayapp.cluster import Worker
from rayapp.runs.events import StepDone
from rayapp.runs.tensorboard import TensorBoard
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.splitting import SPLITS
from rayapp.tabular.evaluation import outputs
from rayapp.tabular.evaluation.metrics import compute_metrics
from rayapp.tabular.model.network import Network
from rayapp.tabular.training.history import EpochHistory
from rayapp.tabular.training.job import TableJob
from rayapp.training.group import WorkerGroup
from rayapp.training.reporter import Reporter

_SECONDS_BETWEEN_POSTS = 1


class EpochReporter(Reporter):
    """Every worker has one, and all compute the same metrics. Only rank 0 writes files and posts events."""

    def __init__(self, job: TableJob, network: Network, worker: Worker, group: WorkerGroup) -> None:
        super().__init__(worker)
        self._job, self._network, self._group = job, network, group
        self._trained = {f"best.{name}": one for name, one in network.named_parameters() if one.requires_grad}
        self.best = {name: torch.zeros_like(weight, device="cpu") for name, weight in self._trained.items()}
        """The weights of the best epoch, which checkpoints include."""
        self._observed: dict[str, list[Any]] = defaultdict(list)
        self._tensorboard: TensorBoard | None = None
        self._wrote_weights = False
        self._posted_at = time.monotonic()

    def start(self, step: int) -> None:
        self._history = EpochHistory(self._job, step)
        self._stops_early = self._history.stops_early
        if self._job.saves_logs and self._group.rank == 0:
            self._tensorboard = TensorBoard(self._job.folder.path("logs"), step)

    def observe(self, split: str, rows: Rows, decoded: Any) -> None:
        """Collect what the epoch's metrics need from one micro-batch."""
        metric_inputs = outputs.collect_metric_inputs(self._network, rows, decoded)
        outputs.sample_probabilities(metric_inputs, rows.numbers, len(self._job.data.splits[split]))
        self._observed[split].append(metric_inputs)

    def abandoned(self) -> bool:
        """Checkpoints lack an epoch's running metrics, so a stopped run resumes from the last whole epoch."""
        return True

    def converged(self) -> bool:
        return self._stops_early

    def step_done(self, done: StepDone) -> None:
        if done.validation_loss_by_source is not None:
            self._end_epoch(done.step)
        elif self._group.rank == 0 and time.monotonic() - self._posted_at > _SECONDS_BETWEEN_POSTS:
            self._posted_at = time.monotonic()
            self._worker.post(done)

    def saving(self, step: int) -> None:
        self._history.save(step)

    def finish(self) -> None:
        if self._tensorboard:
            self._tensorboard.flush()
            self._tensorboard.close()
        if self._group.rank == 0 and self._history.epochs:
            self._history.save()
            if not self._wrote_weights:  # The stored weights may be of an epoch after the checkpoint.
                for name, weight in self._trained.items():
                    weight.data.copy_(self.best[name])
                self._network.save(self._job.folder)

    def _end_epoch(self, step: int) -> None:
        own = {split: outputs.concat_metric_inputs(parts) for split, parts in self._observed.items()}
        by_worker = self._group.gather(own)
        self._observed.clear()
        metrics = {
            split: compute_metrics(self._network.outputs, outputs.concat_metric_inputs(parts))
            for split in SPLITS
            if (parts := [one[split] for one in by_worker if split in one])
        }
        done = self._history.add(step, metrics)
        self._stops_early = self._history.stops_early
        if done is self._history.best:
            for name, weight in self._trained.items():
                self.best[name].copy_(weight.detach())
            if self._group.rank == 0:  # Now, so that a run that fails or is killed leaves a model.
                self._network.save(self._job.folder)
                self._wrote_weights = True
        if self._tensorboard:
            self._tensorboard.add_scalars(step, done.scalars)
        if self._group.rank == 0:
            self._worker.post(done)

"""The loop's reporter for a table model: it scores each epoch, keeps the best weights and says when to stop."""

import time
from collections import defaultdict
from typing import Any

import torch

from rayapp.cluster import Worker
from rayapp.runs.events import EpochDone, Saved, StepDone
from rayapp.runs.tensorboard import TensorBoard
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.splitting import SPLITS
from rayapp.tabular.evaluation.answers import evidence_of, joined, thinned
from rayapp.tabular.evaluation.metrics import figures_of
from rayapp.tabular.model.network import Network
from rayapp.tabular.training.job import TableJob, best_epoch, has_converged
from rayapp.training.group import WorkerGroup

_SECONDS_BETWEEN_POSTS = 1


class EpochReporter:
    """Every worker has one, and they come to the same figures. Only the first writes or posts."""

    def __init__(
        self, job: TableJob, batches: str, network: Network, worker: Worker, group: WorkerGroup
    ) -> None:
        self._job, self._batches, self._network = job, batches, network
        self._worker, self._group = worker, group
        self._trained = {f"best.{name}": one for name, one in network.named_parameters() if one.requires_grad}
        self.best = {name: torch.zeros_like(weight, device="cpu") for name, weight in self._trained.items()}
        """The weights of the best round, which checkpoints keep."""
        self.done: list[EpochDone] = []
        self._evidence: dict[str, list[Any]] = defaultdict(list)
        self._board: TensorBoard | None = None
        self._converged = self._wrote_weights = False
        self._posted_at = time.monotonic()

    def resume(self, step: int) -> None:
        self.done = [one for one in self._job.rounds() if one.step <= step] if step else []
        self._converged = has_converged(self.done, self._job.config.trainer)
        if self._job.logs and self._group.rank == 0:
            self._board = TensorBoard(self._job.folder.path("logs"), step)

    def observe(self, split: str, rows: Rows, decoded: Any) -> None:
        outputs, data = self._job.config.output_features, self._job.data
        evidence = evidence_of(self._network, outputs, data.metadata, rows, decoded)
        self._evidence[split].append(thinned(evidence, rows.numbers, len(data.splits[split])))

    def stop_requested(self) -> bool:
        return self._worker.stop_requested()

    def abandoned(self) -> bool:
        """An epoch's running figures are in no checkpoint, so a stopped run goes on from the last whole epoch."""
        return True

    def converged(self) -> bool:
        return self._converged

    def step_done(self, done: StepDone) -> None:
        if done.validation_loss_by_source is not None:
            self._end_round(done.step)
        elif self._group.rank == 0 and time.monotonic() - self._posted_at > _SECONDS_BETWEEN_POSTS:
            self._posted_at = time.monotonic()
            self._worker.post(done)

    def saving(self, step: int) -> None:
        self._job.folder.record(self._batches, [one for one in list(self.done) if one.step <= step])

    def saved(self, step: int) -> None:
        self._worker.post(Saved(step))

    def conclude(self) -> None:
        if self._board:
            self._board.flush()
            self._board.close()
        if self._group.rank == 0 and self.done:
            self._job.folder.record(self._batches, self.done)
            if not self._wrote_weights:  # The file may be of a round after the checkpoint.
                for name, weight in self._trained.items():
                    weight.data.copy_(self.best[name])
                self._network.save(self._job.folder)

    def _end_round(self, step: int) -> None:
        config, own = self._job.config, {split: joined(parts) for split, parts in self._evidence.items()}
        self._evidence.clear()
        everyones = self._group.gather(own)
        shares = {split: [one[split] for one in everyones if split in one] for split in SPLITS}
        figures = {
            split: figures_of(config.output_features, joined(parts))
            for split, parts in shares.items()
            if parts
        }
        self.done.append(latest := EpochDone(len(self.done) + 1, step, figures))
        if best_epoch(self.done, config.trainer) is latest:
            for name, weight in self._trained.items():
                self.best[name].copy_(weight.detach())
            if self._group.rank == 0:  # Now, so that a run that fails or is killed leaves a model.
                self._network.save(self._job.folder)
                self._wrote_weights = True
        self._converged = has_converged(self.done, config.trainer)
        if self._board:
            self._board.add_figures(step, latest.scalars)
        if self._group.rank == 0:
            self._worker.post(latest)

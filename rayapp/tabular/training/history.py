"""The metrics of each epoch of a table model or an llm, the best epoch, and early stopping."""

import math
from typing import Any

from rayapp.runs.events import EpochDone
from rayapp.tabular.data.splitting import SPLITS
from rayapp.tabular.evaluation.metrics import is_lower_better
from rayapp.tabular.training.job import TableJob


class EpochHistory:
    def __init__(self, job: TableJob, until_step: float = math.inf) -> None:
        """Start from the stored epochs that ended by `until_step`."""
        self._job, self._trainer = job, job.config.trainer
        self.epochs = [one for one in job.folder.read_epochs() if one.step <= until_step]

    @property
    def last_step(self) -> int:
        return self.epochs[-1].step if self.epochs else 0

    @property
    def best(self) -> EpochDone:
        """The earliest epoch with the best validation metric. Without validation rows, the last."""
        if "validation" not in self.epochs[-1].metrics:
            return self.epochs[-1]
        output, metric = self._trainer.validation_field, self._trainer.validation_metric
        choose = min if is_lower_better(metric) else max
        return choose(self.epochs, key=lambda one: one.metrics["validation"][output][metric])

    @property
    def stops_early(self) -> bool:
        patience = self._trainer.early_stop
        return bool(self.epochs) and patience >= 0 and len(self.epochs) - self.best.epoch >= max(patience, 1)

    @property
    def finished(self) -> bool:
        return self.last_step >= self._trainer.steps(self._job.rows) or self.stops_early

    def add(self, step: int, metrics: dict[str, Any]) -> EpochDone:
        self.epochs.append(done := EpochDone(len(self.epochs) + 1, step, metrics))
        return done

    def save(self, until_step: float = math.inf) -> None:
        epochs = [one for one in self.epochs if one.step <= until_step]
        self._job.folder.write_epochs(self._job.batches_digest, epochs)

    def curves(self) -> dict[str, Any]:
        """A value for each epoch, by split, output and metric: the content of training_statistics.json."""
        curves: dict[str, Any] = {split: {} for split in SPLITS}
        for one in self.epochs:
            for split, outputs in one.metrics.items():
                for output, metrics in outputs.items():
                    for metric, value in metrics.items():
                        curves[split].setdefault(output, {}).setdefault(metric, []).append(value)
        return curves | {"evaluation_frequency": {"frequency": 1, "period": "epoch"}}

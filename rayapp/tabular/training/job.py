"""What a declarative model is to be trained on, and the rounds that it has been through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.events import EpochDone
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.preparation import Prepared
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.data.splitting import SPLITS
from rayapp.tabular.evaluation.metrics import is_lower_better
from rayapp.tabular.model_folder import ModelFolder


@dataclass(frozen=True)
class TableJob:
    config: Config
    data: Prepared
    seed: int
    folder: ModelFolder
    first_weights: ModelFolder | None = None
    checkpoints: bool = True
    logs: bool = True
    threads: int | None = None
    gpu_memory_limit: float | None = None

    @property
    def rows(self) -> int:
        return len(self.data.splits["training"])

    def begin(self) -> str:
        """Binds the folder to the batches, and returns their digest. A resumed run must have the same."""
        trainer, hasher = self.config.trainer, xxhash.xxh3_128()
        for rows in self.data.splits.values():
            for column in rows.columns.values() if len(rows) else ():
                for array in (column.values, column.offsets) if isinstance(column, Ragged) else (column,):
                    hasher.update("\0".join(array).encode() if array.dtype == object else array.tobytes())
        batches = storage.digest(
            hasher.hexdigest(), self.seed, trainer.rows_per_step(self.rows), trainer.should_shuffle
        )
        earlier = self.folder.progress()
        if earlier and earlier["batches"] != batches:
            raise UserError(
                f"{self.folder.uri} was trained on other batches: the data, the random seed or the batch size "
                "has changed. Restore it, or start a new run from these weights with --model_load_path."
            )
        return batches

    def sized(self) -> Config:
        """With the batch sizes that `auto` stands for."""
        trainer = self.config.trainer
        sizes = {
            "batch_size": trainer.rows_per_step(self.rows),
            "eval_batch_size": trainer.rows_per_evaluation(self.rows),
        }
        return self.config.model_copy(update={"trainer": trainer.model_copy(update=sizes)})

    def rounds(self) -> list[EpochDone]:
        return [EpochDone(**one) for one in (self.folder.progress() or {}).get("rounds", ())]


def best_epoch(rounds: Sequence[EpochDone], trainer: Any) -> EpochDone:
    """The earliest of equals. Without validation rows, the last."""
    if "validation" not in rounds[-1].figures:
        return rounds[-1]
    sign = 1 if is_lower_better(trainer.validation_metric) else -1
    return min(
        rounds,
        key=lambda one: sign * one.figures["validation"][trainer.validation_field][trainer.validation_metric],
    )


def has_converged(rounds: Sequence[EpochDone], trainer: Any) -> bool:
    if not rounds or trainer.early_stop < 0:
        return False
    return rounds[-1].epoch - best_epoch(rounds, trainer).epoch >= max(trainer.early_stop, 1)


def training_statistics(rounds: Sequence[EpochDone]) -> dict[str, Any]:
    statistics: dict[str, Any] = {split: {} for split in SPLITS}
    for one in rounds:
        for split, outputs in one.figures.items():
            for output, metrics in outputs.items():
                for metric, figure in metrics.items():
                    statistics[split].setdefault(output, {}).setdefault(metric, []).append(figure)
    return statistics | {"evaluation_frequency": {"frequency": 1, "period": "epoch"}}

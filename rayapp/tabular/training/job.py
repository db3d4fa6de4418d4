"""Everything that a worker needs to train a table model."""

from dataclasses import dataclass
from functools import cached_property

import xxhash

from rayapp import storage
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.preparation import Prepared
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.evaluation.predicting import Request
from rayapp.tabular.model_folder import ModelFolder


@dataclass(frozen=True)
class TableJob:
    config: Config
    data: Prepared
    seed: int
    folder: ModelFolder
    initial_weights: ModelFolder | None = None
    saves_checkpoints: bool = True
    saves_logs: bool = True
    threads: int | None = None
    gpu_memory_limit: float | None = None

    @property
    def rows(self) -> int:
        return len(self.data.splits["training"])

    @cached_property
    def batches_digest(self) -> str:
        """A hash of all that decides the batches. A resumed run must have the same."""
        trainer, hasher = self.config.trainer, xxhash.xxh3_128()
        for rows in self.data.splits.values():
            for column in rows.columns.values() if len(rows) else ():
                for array in (column.values, column.offsets) if isinstance(column, Ragged) else (column,):
                    hasher.update("\0".join(array).encode() if array.dtype == object else array.tobytes())
        batch_size = trainer.rows_per_step(self.rows)
        return storage.digest(hasher.hexdigest(), self.seed, batch_size, trainer.should_shuffle)

    @property
    def eval_batch_size(self) -> int:
        size = self.config.trainer.eval_batch_size
        return size if isinstance(size, int) else self.config.trainer.rows_per_step(self.rows)

    def prediction_request(self) -> Request:
        return Request(self.folder, self.eval_batch_size, None, self.threads, self.gpu_memory_limit)

    def write_config(self) -> None:
        """Store the metadata and the config, with numbers for the batch sizes that are `auto`."""
        trainer = self.config.trainer
        sizes = {"batch_size": trainer.rows_per_step(self.rows), "eval_batch_size": self.eval_batch_size}
        config = self.config.model_copy(update={"trainer": trainer.model_copy(update=sizes)})
        self.folder.write_config(config, self.data.metadata, self.seed)

"""The `trainer` section, and its meaning for the training loop."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from rayapp.recipe.section import Beta, count_or
from rayapp.tabular.config.section import ConfigSection

CountOrAuto = Annotated[int | Literal["auto"], count_or("auto")]

_MAX_AUTO_BATCH_SIZE = 128
_MIN_AUTO_STEPS = 5


class Optimizer(ConfigSection):
    type: Literal["adam", "adamw"] = "adam"
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: float = 1e-8
    weight_decay: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _require_supported(self) -> Self:
        if self.eps != 1e-8:
            raise ValueError("an 'eps' other than 1e-8 is not supported.")
        if self.weight_decay and self.type == "adam":
            raise ValueError("'weight_decay' is supported only with the type adamw.")
        return self


class GradientClipping(ConfigSection):
    clipglobalnorm: NonNegativeFloat | None = 0.5


class Trainer(ConfigSection):
    epochs: PositiveInt = 100
    train_steps: PositiveInt | None = None
    batch_size: CountOrAuto = "auto"
    eval_batch_size: CountOrAuto | None = None
    learning_rate: Any = 0.001
    optimizer: Optimizer = Field(default_factory=Optimizer)
    gradient_clipping: GradientClipping | None = Field(default_factory=GradientClipping)
    should_shuffle: bool = True
    early_stop: Annotated[int, Field(ge=-1)] = 5
    validation_field: str | None = None
    validation_metric: str | None = None

    @field_validator("learning_rate")
    @classmethod
    def _rate_or_auto(cls, rate: Any) -> Any:
        with suppress(ValueError):
            rate = float(rate) if isinstance(rate, str) else rate
        if rate not in ("auto", None) and not (type(rate) in (int, float) and 0 <= rate < 1e30):
            raise ValueError(f"must be 'auto' or a number of 0 or more, not {rate!r:.60}.")
        return rate

    def rows_per_step(self, rows: int) -> int:
        """The batch size. `auto` depends only on the data, so every machine trains on the same batches."""
        if self.batch_size != "auto":
            return self.batch_size
        return min(_MAX_AUTO_BATCH_SIZE, 1 << max(2, rows // _MIN_AUTO_STEPS).bit_length() - 1)

    def steps_per_epoch(self, rows: int) -> int:
        return -(-rows // self.rows_per_step(rows))

    def steps(self, rows: int) -> int:
        return self.train_steps or self.epochs * self.steps_per_epoch(rows)

    def as_train_section(self, rows: int) -> dict[str, Any]:
        """A recipe's `train` keys: a constant rate, with a validation and a checkpoint after each epoch."""
        return {
            "steps": self.steps(rows),
            "batch_size": self.rows_per_step(rows),
            "optimizer": "adamw",
            "learning_rate": self.learning_rate,
            "schedule": "linear",
            "warmup_steps": 0,
            "final_learning_rate_fraction": 1.0,
            "weight_decay": self.optimizer.weight_decay,
            "betas": tuple(self.optimizer.betas),
            "max_grad_norm": (self.gradient_clipping and self.gradient_clipping.clipglobalnorm) or None,
            "eval_every": self.steps_per_epoch(rows),
            "checkpoint_every": self.steps_per_epoch(rows),
            "checkpoint_minutes": None,
        }


class LlmTrainer(Trainer):
    type: Literal["none", "finetune"] = "none"
    epochs: PositiveInt = 3
    batch_size: CountOrAuto = 1
    eval_batch_size: CountOrAuto | None = 2
    learning_rate: Any = 0.0002
    early_stop: Annotated[int, Field(ge=-1)] = -1

    @model_validator(mode="after")
    def _require_shuffling(self) -> Self:
        if self.type == "finetune" and not self.should_shuffle:
            raise ValueError("'should_shuffle: false' is not supported for an llm.")
        return self

"""The `hyperopt` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from rayapp.recipe.sweep import MAX_SWEPT_KEYS, MAX_TRIALS
from rayapp.tabular.config.section import ConfigSection
from rayapp.tabular.config.trainer import CountOrAuto


class SearchAlgorithm(ConfigSection):
    type: str = "variant_generator"
    random_state_seed: int | None = None


class Scheduler(ConfigSection):
    type: str = "fifo"
    time_attr: str = "training_iteration"
    max_t: PositiveFloat | None = None
    grace_period: PositiveFloat = 1
    reduction_factor: Annotated[int, Field(ge=2)] = 4


class Executor(ConfigSection):
    type: str = "ray"
    num_samples: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    time_budget_s: PositiveFloat | None = 3600
    cpu_resources_per_trial: PositiveInt | PositiveFloat = 1
    gpu_resources_per_trial: NonNegativeFloat = 0
    max_concurrent_trials: CountOrAuto | None = "auto"
    scheduler: Scheduler = Field(default_factory=Scheduler)


class Hyperopt(ConfigSection):
    parameters: Annotated[dict[str, dict[str, Any]], Field(max_length=MAX_SWEPT_KEYS)] = {}
    goal: Literal["minimize", "maximize"] = "minimize"
    output_feature: str = "combined"
    metric: str = "loss"
    split: Literal["training", "validation", "test"] = "validation"
    search_alg: SearchAlgorithm = Field(default_factory=SearchAlgorithm)
    executor: Executor = Field(default_factory=Executor)

    def with_defaults(self) -> "Hyperopt":
        grid = any(space.get("space") == "grid_search" for space in self.parameters.values())
        samples = self.executor.num_samples or (1 if grid else 10)
        return self.model_copy(update={"executor": self.executor.model_copy(update={"num_samples": samples})})

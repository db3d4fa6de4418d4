"""The settings of each objective, and the defaults that it gives to other keys."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from rayapp.recipe.section import Section, Text

Objective = Literal["pretrain", "sft", "dpo", "kto", "reward", "grpo"]

PRETRAINED_RATES = {"pretrain": 5e-5, "sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 2e-5, "grpo": 1e-6}
LORA_RATE_FACTOR = 10
EXAMPLE_BATCH_SIZE = 8
EXAMPLE_LENGTH = 1024


class Dpo(Section):
    beta: PositiveFloat = 0.1


class Kto(Section):
    beta: PositiveFloat = 0.1
    desirable_weight: PositiveFloat = 1.0
    undesirable_weight: PositiveFloat = 1.0


class RewardModel(Section):
    centering: NonNegativeFloat = 0.0


class Reward(Section):
    numeric_answer: Text | None = None
    exact_match: Text | None = None
    pattern: Text | None = None
    function: Text | None = None
    model: Text | None = None
    weight: float = 1.0

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}.") from None
        return pattern

    @field_validator("function")
    @classmethod
    def _importable_name(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            raise ValueError(f"name a module and a function in it, as in 'rewards:brevity', not {name!r}.")
        return name

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = self.model_dump(exclude={"weight"})
        if sum(value is not None for value in kinds.values()) != 1:
            raise ValueError(f"give exactly one of {', '.join(kinds)}.")
        return self


class Grpo(Section):
    rewards: Annotated[dict[Text, Reward], Field(min_length=1)] = {"correct": Reward(numeric_answer="answer")}
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    max_new_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    beta: NonNegativeFloat = 0.0
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    log_every: PositiveInt | None = 10

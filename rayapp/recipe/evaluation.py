"""Settings of evaluation and quantization, for a recipe's last stages and for the commands alike."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayapp.recipe.section import Paths, Section, Text

Precision = Literal["auto", "float32", "bfloat16"]
Length = Annotated[int, Field(ge=2)]


def _all_unless_positive(count: Any) -> Any:
    return None if type(count) is int and count in (0, -1) else count


def _path_shorthand(settings: Any) -> Any:
    return {"path": settings} if isinstance(settings, str | list) else settings


class Squad(Section):
    path: Text
    questions: Annotated[PositiveInt | None, BeforeValidator(_all_unless_positive)] = None
    first_question_only: bool = False
    template: Text | None = None
    shots: NonNegativeInt = 0
    shots_from: Text | None = None
    max_new_tokens: PositiveInt | None = 48
    sequence_length: Length | None = None
    do_sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt = 0
    batch_size: PositiveInt = 32
    precision: Precision = "auto"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if bool(self.shots) != bool(self.shots_from):
            raise ValueError("give both 'shots', a number of examples, and 'shots_from', their file.")
        if not self.do_sample and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            raise ValueError("'temperature', 'top_k' and 'top_p' are for sampling. Set 'do_sample' too.")
        if self.template:
            named = set(re.findall(r"\{(\w+)\}", self.template))
            if "question" not in named or not named <= {"question", "context", "title"}:
                raise ValueError("a template holds {question}, and may hold {context} and {title}.")
        return self


class Perplexity(Section):
    path: Annotated[Paths, Field(min_length=1)]
    column: Text = "text"
    sequence_length: Length | None = None
    stride: PositiveInt | None = None
    batch_size: PositiveInt = 32
    precision: Precision = "auto"


class Evaluate(Section):
    squad: Annotated[Squad | None, BeforeValidator(_path_shorthand)] = None
    perplexity: Annotated[Perplexity | None, BeforeValidator(_path_shorthand)] = None


class Quantize(Section):
    skip: Paths = []

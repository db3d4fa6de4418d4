"""The recipe keys of each built-in objective."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from rayapp.recipe.functions import CODE_NAME
from rayapp.recipe.section import Section, Text, matching

RewardName = Annotated[
    Text, matching(CODE_NAME, "name a module and a function in it, as in 'rewards:brevity'")
]
ToolName = Annotated[Text, matching(CODE_NAME, "name a module and a function in it, as in 'tools:search'")]
Concurrency = Annotated[int, Field(ge=1, le=1024)]
CALL_KEYS = ("concurrency", "timeout", "on_error", "groups_per_call")
"""The keys of a reward that say how its function is called, and not what it measures."""


class Dpo(Section):
    beta: PositiveFloat = 0.1
    """The higher, the closer the model stays to the reference."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """`ipo` aims for a margin of `1 / (2 beta)` per token."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that are taken to be labelled the wrong way round."""

    def _conflicts(self) -> Iterator[str]:
        if self.label_smoothing and self.loss != "sigmoid":
            yield "'label_smoothing' applies only to the sigmoid loss."


class Simpo(Section):
    beta: PositiveFloat = 2.0
    """Scales a reply's mean log-probability into its reward."""
    gamma: NonNegativeFloat = 0.5
    """The margin by which the chosen reply's reward should lead."""


class Orpo(Section):
    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term beside the cross-entropy."""


class Kto(Section):
    beta: PositiveFloat = 0.1
    """The higher, the closer the model stays to the reference."""
    desirable_weight: PositiveFloat = 1.0
    """The weight of the loss of replies that are labelled good."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of the loss of replies that are labelled bad."""


class Distill(Section):
    teacher: Text | None = None
    """The model to learn from: a hub name, a folder, a finished run, `RUN@STEP` or an adapter."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """0 is the KL divergence KL(teacher, student), 1 its reverse, and between them a Jensen-Shannon divergence."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Divides both models' logits in the divergence, and the student's in sampling."""
    cross_entropy_weight: NonNegativeFloat = 0.0
    """The weight of the data's own cross-entropy beside the divergence."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of examples in which the student samples the last reply itself."""
    max_new_tokens: PositiveInt = 256
    """The most tokens of such a reply. It also ends at `data.sequence_length`."""

    def _conflicts(self) -> Iterator[str]:
        if self.cross_entropy_weight and self.on_policy == 1:
            yield "'cross_entropy_weight' is for the data's own replies, and with 'on_policy' at 1 none is trained."


class RewardModel(Section):
    centering: NonNegativeFloat = 0.0
    """The weight of a term that keeps scores around zero."""


class Reward(Section):
    numeric_answer: Text | None = None
    """1 if the completion and this field of the record give the same answer, as mathematics."""
    exact_match: Text | None = None
    """1 if the completion is the text of this field of the record, but for surrounding space."""
    pattern: Text | None = None
    """1 if this regular expression occurs in the completion."""
    function: RewardName | None = None
    """`module:name`, of `name(completion, record)`, or of `name(completions, **columns)` as in TRL. It may be `async`."""
    model: Text | None = None
    """A reward model, whose score is the reward."""
    weight: float = 1.0
    """Its factor in the sum of the rewards."""
    concurrency: Concurrency | None = None
    """The calls of `function` that a worker has under way at once: by default 1, or 16 if it is `async`."""
    timeout: PositiveFloat | None = None
    """The seconds after which a call of `function` counts as failed."""
    on_error: Literal["stop", "skip"] = "stop"
    """After a failed call of `function`, `stop` saves and ends the run, and `skip` leaves the completion out."""
    groups_per_call: PositiveInt | None = 1
    """The prompts whose completions a function of lists gets in one call. `null` is all that a worker has."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}.") from None
        return pattern

    def _conflicts(self) -> Iterator[str]:
        yield from self._exactly_one_of("numeric_answer", "exact_match", "pattern", "function", "model")
        for key in () if self.function else self._changed(CALL_KEYS):
            yield f"{key!r} applies only to a 'function'."


class Tools(Section):
    functions: list[ToolName] = []
    """Each as `module:name`, with type hints and a docstring. They may be `async`."""
    max_turns: PositiveInt = 4
    """The most replies of a completion whose calls are run."""
    concurrency: Concurrency | None = None
    """The calls that a worker has under way at once: by default 1, or 16 if all functions are `async`."""
    timeout: PositiveFloat | None = None
    """The seconds after which a call's result is an error."""

    def _conflicts(self) -> Iterator[str]:
        names = [name.partition(":")[2] for name in self.functions]
        if len(set(names)) < len(names):
            yield "two of the 'functions' have the same name, by which the model calls them."
        for key in () if names else self._changed(Tools.model_fields):
            yield f"{key!r} needs 'functions'."


class Grpo(Section):
    rewards: Annotated[dict[Text, Reward], Field(min_length=1)] = {"correct": Reward(numeric_answer="answer")}
    """Each reward by its name. A completion gets their weighted sum."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """The completions that are sampled for each prompt."""
    max_new_tokens: PositiveInt = 256
    """The most tokens of a completion. With its prompt it must fit in `data.sequence_length`."""
    temperature: PositiveFloat = 1.0
    """The temperature of sampling, and of the probabilities that are trained."""
    beta: NonNegativeFloat = 0.0
    """The weight of the divergence from the reference model. At 0 there is no reference."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """`dapo` averages over the step's tokens, `grpo` within completions first, `dr_grpo` over `max_new_tokens`."""
    iterations: PositiveInt = 1
    """The passes over each step's completions."""
    mini_batches: PositiveInt = 1
    """The updates that make up each pass, up to `group_size`."""
    epsilon: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """With several updates, the ratio to the policy that sampled is clipped at 1 minus and plus this."""
    epsilon_high: PositiveFloat | None = None
    """In place of `epsilon` for the upper limit."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or the geometric mean over its completion."""
    drop_groups_without_spread: bool = False
    """Leave groups whose rewards are all equal out of the loss and its denominator."""
    mask_truncated: bool = False
    """Train on no completion that `max_new_tokens` cut off. Its reward still counts in its group."""
    tools: Tools = Tools()
    """Functions that the model may call. What they return is not trained."""
    log_every: PositiveInt | None = 10
    """Steps between logged samples. `null` logs none."""

    @property
    def updates(self) -> int:
        """In each step."""
        return self.iterations * self.mini_batches

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon_high or self.epsilon

    def _conflicts(self) -> Iterator[str]:
        if self.mini_batches > self.group_size:
            yield "each group is dealt out to the 'mini_batches', so they can be no more than 'group_size'."

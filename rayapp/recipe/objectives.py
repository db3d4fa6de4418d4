"""What an objective needs and how it behaves, without torch. No other code branches on an objective's name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PositiveFloat

from rayapp.errors import UserError
from rayapp.recipe import objective_settings as keys
from rayapp.recipe.functions import CODE_NAME, load_object
from rayapp.recipe.section import Section, Text, names_or_pattern, suggestion

Records = Literal["text", "conversations", "pairs", "whole_pairs", "labelled", "prompts"]
"""`whole_pairs` are never cut, and end where the chat template ends."""

LORA_RATE_FACTOR = 10
EXAMPLE_BATCH_SIZE = 8
EXAMPLE_LENGTH = 1024


@dataclass(frozen=True)
class ObjectiveSpec:
    records: Records
    loss: str | Callable[..., Any]
    """A function of `Pairs` or `Tokens` and the settings, or a `LanguageObjective` class. A name is imported late."""
    settings: type[Section] = Section
    learning_rate: float = 1e-6
    """The default for a pretrained model."""
    reference: bool | Callable[[dict[str, Any]], bool] = False
    """Whether it compares with the model that the run began from. That may depend on the settings."""
    predicts_tokens: bool = False
    """Whether its held-out loss is a cross-entropy, in nats per token."""
    reward_head: bool = False
    """Whether the model gives a score in place of logits."""
    compares_rows: bool = False
    """Whether each step also runs both models on every prompt with another row's reply."""
    has_teacher: bool = False
    """Whether it learns another model's predictions, by the keys of `train.distill`."""
    source: str = ""
    """A hash of the file of a user's objective."""

    @property
    def takes_examples(self) -> bool:
        return self.records != "text"

    @property
    def takes_conversations(self) -> bool:
        return self.records == "conversations"

    @property
    def samples(self) -> bool:
        """Whether it trains on the model's own completions, by the keys of `train.grpo`."""
        return self.records == "prompts"

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.records in ("pairs", "whole_pairs") else 1


BUILT_IN = {
    "pretrain": ObjectiveSpec(
        "text", "rayapp.objectives.next_token:NextToken", learning_rate=5e-5, predicts_tokens=True
    ),
    "sft": ObjectiveSpec(
        "conversations", "rayapp.objectives.sft:Sft", learning_rate=2e-5, predicts_tokens=True
    ),
    "distill": ObjectiveSpec(
        "conversations",
        "rayapp.objectives.distill:Distill",
        keys.Distill,
        2e-5,
        predicts_tokens=True,
        has_teacher=True,
    ),
    "dpo": ObjectiveSpec("pairs", "rayapp.objectives.dpo:dpo", keys.Dpo, reference=True),
    "simpo": ObjectiveSpec("pairs", "rayapp.objectives.simpo:simpo", keys.Simpo),
    "orpo": ObjectiveSpec("pairs", "rayapp.objectives.orpo:orpo", keys.Orpo, learning_rate=8e-6),
    "kto": ObjectiveSpec(
        "labelled", "rayapp.objectives.kto:Kto", keys.Kto, reference=True, compares_rows=True
    ),
    "reward": ObjectiveSpec(
        "whole_pairs", "rayapp.objectives.reward:RewardModel", keys.RewardModel, 2e-5, reward_head=True
    ),
    "grpo": ObjectiveSpec(
        "prompts", "rayapp.objectives.grpo:Grpo", keys.Grpo, reference=lambda settings: settings["beta"] > 0
    ),
}


class ObjectiveTraits(Section):
    """What a user's objective declares. A stored run is read by this, so that reading it imports no code."""

    records: Literal["conversations", "pairs"]
    """The kind of record that it takes."""
    reference: bool
    """Whether it has a reference model."""
    learning_rate: PositiveFloat
    """Its default rate for a pretrained model."""
    source: str
    """A hash of its module's file."""


def is_users_own(name: object) -> bool:
    return bool(re.fullmatch(CODE_NAME, str(name)))


def _known_objective(name: str) -> str:
    if name not in BUILT_IN and not is_users_own(name):
        known = f"{', '.join(BUILT_IN)}, or module:name for your own"
        advice = (
            " For IPO, choose dpo and set train.dpo.loss=ipo."
            if name == "ipo"
            else suggestion(name, BUILT_IN)
        )
        raise ValueError(f"must be one of {known}, not {name!r}.{advice}")
    return name


ObjectiveName = Annotated[Text, AfterValidator(_known_objective), names_or_pattern(BUILT_IN, ":")]


def default_objective(records: Records) -> str:
    """The first built-in objective that takes these records."""
    return next(name for name, spec in BUILT_IN.items() if spec.records == records)


def load_objective(name: str) -> ObjectiveSpec:
    """Look up a built-in objective, or import a user's own."""
    spec = BUILT_IN.get(name) or load_object(name, "objective")
    if not isinstance(spec, ObjectiveSpec):
        raise UserError(
            f"train.objective: {name} is no objective. Decorate its function, as in @rayapp.objective('pairs')."
        )
    return spec

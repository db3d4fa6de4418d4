"""The `train` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rayapp.recipe import objective_settings as keys
from rayapp.recipe import objectives
from rayapp.recipe.section import Beta, Section, Text, count_or, switch_or

Proportion = Annotated[float, Field(ge=0, le=1)]


class Train(Section):
    objective: objectives.ObjectiveName = "pretrain"
    """The loss: next-token prediction, a post-training objective such as `sft`, or your own as `module:name`."""
    steps: PositiveInt | None = None
    """Optimizer steps. Default: 1000, or one epoch in post-training without weights."""
    epochs: PositiveFloat | None = None
    """In place of `steps`, how many times to go through all rows. It may be fractional, and takes no weights."""
    batch_size: Annotated[int, Field(gt=0, le=100_000_000)] = 32
    """Rows in a step, over all workers. In post-training the default is 8."""
    micro_batch_size: Annotated[PositiveInt | Literal["auto"], count_or("auto")] = "auto"
    """Rows that one worker runs at once. It sets the memory needed, and changes no batch."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimizer. For a pretrained model the default is `adamw`."""
    learning_rate: PositiveFloat = 3e-3
    """The peak learning rate. For a pretrained model the default is the objective's, times 10 with LoRA."""
    schedule: Literal["cosine", "linear", "constant_then_decay"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """The steps over which the learning rate rises to its peak. Default: a tenth of the run, at most 100."""
    decay_fraction: Proportion = 0.2
    """The share of the run over which `constant_then_decay` falls linearly."""
    final_learning_rate_fraction: Proportion = 0.1
    """The last step's learning rate, as a share of the peak."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. It is not applied to gains and biases."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's two decay rates."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clips the whole gradient's norm. `null` turns it off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type that the model computes in. `auto` chooses by the hardware."""
    compile: Literal["auto", True, False] = "auto"
    """Use `torch.compile` for each block and the head. `auto` means on GPUs."""
    activation_checkpointing: Annotated[bool | Literal["selective"], switch_or("selective")] = False
    """Saves memory by running each block again in the backward pass. `selective` keeps its matrix products."""
    expert_balancing: Literal["auto", "loss", "bias", "none"] = "auto"
    """How a mixture of experts evens out their load: by an auxiliary loss, by a routing bias, or not at all."""
    expert_loss_weight: PositiveFloat | None = None
    """The weight of the auxiliary loss. Default: that of the model's config, or else 0.001."""
    expert_bias_rate: PositiveFloat = 1e-3
    """How far a routing bias moves in a step."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: PositiveFloat | None = 15
    """Also save when the last checkpoint is this old. `null` turns it off."""
    keep_checkpoints: Annotated[PositiveInt | Literal["all"], count_or("all")] = 3
    """How many of the newest checkpoints to keep, or `all`."""
    eval_every: PositiveInt | None = 100
    """Steps between validations. The last step is always validated."""
    eval_rows: PositiveInt = 128
    """The most held-out rows that are scored for each source. They are always the same ones."""
    init_from: str | None = None
    """`RUN@STEP`: branch from a checkpoint of another run."""
    dpo: keys.Dpo = keys.Dpo()
    """The settings of the objective `dpo`."""
    simpo: keys.Simpo = keys.Simpo()
    """The settings of the objective `simpo`."""
    orpo: keys.Orpo = keys.Orpo()
    """The settings of the objective `orpo`."""
    kto: keys.Kto = keys.Kto()
    """The settings of the objective `kto`."""
    reward: keys.RewardModel = keys.RewardModel()
    """The settings of the objective `reward`."""
    grpo: keys.Grpo = keys.Grpo()
    """The settings of the objective `grpo`."""
    objective_settings: Annotated[
        dict[Text, Any], BeforeValidator(lambda keys: {} if keys is None else keys, dict | None)
    ] = {}
    """The settings of an objective of your own."""
    objective_traits: objectives.ObjectiveTraits | None = None
    """What an objective of your own declares. rayapp fills it in, and ignores what you write here."""

    @field_validator("init_from")
    @classmethod
    def _run_at_step(cls, origin: str | None) -> str | None:
        if origin is not None and not re.fullmatch(r".+@\d+", origin):
            raise ValueError(f"give a run and one of its checkpoints, as in 'stories@800', not {origin!r}.")
        return origin

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give 'steps' or 'epochs', not both (train.steps=null removes one).")
        objectives.refuse_unused_settings(self.objective, self._changed(Train.model_fields))
        if self.spec.compares_rows and self.batch_size < 2:
            raise ValueError(
                f"{self.objective} compares each row with the one before it, so 'batch_size' is 2 or more."
            )
        return self

    def compiles_on(self, device_type: str) -> bool:
        return self.compile is True or (self.compile == "auto" and device_type == "cuda")

    @property
    def spec(self) -> objectives.ObjectiveSpec:
        return objectives.spec_of(self.objective, self.objective_traits)

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The settings of the objective that is in use."""
        return dict(getattr(self, objectives.settings_key(self.objective), {}))

    @property
    def max_new_tokens(self) -> int:
        """The part of a row that is left for the model's own completion."""
        return self.grpo.max_new_tokens if self.spec.samples else 0

    @property
    def reward_models(self) -> list[str]:
        return [reward.model for reward in self.grpo.rewards.values() if reward.model]

    @property
    def has_reference(self) -> bool:
        reference = self.spec.reference
        return reference(self.loss_settings) if callable(reference) else reference

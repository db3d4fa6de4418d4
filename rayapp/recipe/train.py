"""The `train` section."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rayapp.recipe import objective_settings as keys
from rayapp.recipe import objectives
from rayapp.recipe.samples import SamplesOrPrompts
from rayapp.recipe.section import (
    NULL_IS_EMPTY,
    Beta,
    Section,
    Text,
    count_or,
    matching,
    switch_or,
    switchable,
)
from rayapp.recipe.train_values import BatchSize, SkipSpikes, StepRanges, TokenCount

Proportion = Annotated[float, Field(ge=0, le=1)]
RunAtStep = Annotated[
    str, matching(r".+@(\d+|best)", "give a run and one of its checkpoints, as in 'stories@800'")
]

HIGHER_IS_BETTER = ("accuracy", "pair_accuracy", "margin", "reward", "chosen_reward", "finished")
"""The metrics of validation that `keep_best` may name, besides the losses."""


class Train(Section):
    objective: objectives.ObjectiveName = "pretrain"
    """The loss: next-token prediction, a post-training objective such as `sft`, or your own as `module:name`."""
    steps: PositiveInt | None = None
    """Optimizer steps. Default: 1000, or one epoch in post-training without weights."""
    epochs: PositiveFloat | None = None
    """In place of `steps`, how many times to go through all rows. It may be fractional, and takes no weights."""
    tokens: TokenCount | None = None
    """In place of `steps`, how many tokens to pretrain on, such as `300M`, `2.5B` or `1T`."""
    batch_size: BatchSize = 32
    """Rows in a step, over all workers, or a schedule such as `{0: 32, 800: 64}`. In post-training the default is 8."""
    micro_batch_size: Annotated[PositiveInt | Literal["auto"], count_or("auto")] = "auto"
    """Rows that one worker runs at once. It sets the memory needed, and changes no batch."""
    optimizer: Literal["muon", "adamw", "adamw8bit"] = "muon"
    """The optimizer. `adamw8bit` keeps its moments in 8 bits. For a pretrained model the default is `adamw`."""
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
    adam_epsilon: PositiveFloat = 1e-8
    """What AdamW adds to the denominator of its update."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clips the whole gradient's norm. `null` turns it off."""
    z_loss: NonNegativeFloat = 0.0
    """In pretraining and SFT, the weight of the mean squared log-partition of the logits. PaLM's is 1e-4."""
    precision: Literal["auto", "float32", "bfloat16", "float8"] = "auto"
    """The type that the model computes in. `auto` chooses by the hardware. `float8` is bfloat16 with the blocks' products in float8."""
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
    samples: SamplesOrPrompts = None
    """Prompts that the model replies to as it trains: a list, or a section with `prompts`."""
    keep_best: bool | Text = False
    """Keep and export the checkpoint with the best validation loss, or the best value of a named metric, source or task."""
    early_stop: PositiveInt | None = None
    """End the run after this many validations without a gain in what `keep_best` names, or else in the loss."""
    skip_steps: StepRanges = []
    """Steps that make no update, as in `[54, [60, 65]]`. A range includes both ends."""
    skip_spikes: Annotated[SkipSpikes | None, switchable(SkipSpikes)] = None
    """Skip steps whose loss or gradient norm spikes, and go back after divergence. `true` takes the defaults."""
    init_from: RunAtStep | None = None
    """`RUN@STEP` or `RUN@best`: branch from a checkpoint of another run."""
    cooldown: PositiveInt | None = None
    """In a branch, decay the learning rate from its value at that step over this many steps, and end."""
    distill: keys.Distill = keys.Distill()
    """The settings of the objective `distill`."""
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
    objective_settings: Annotated[dict[Text, Any], NULL_IS_EMPTY] = {}
    """The settings of an objective of your own."""
    objective_traits: objectives.ObjectiveTraits | None = None
    """What an objective of your own declares. rayapp fills it in, and ignores what you write here."""

    def _conflicts(self) -> Iterator[str]:
        if len(lengths := self._changed(("steps", "epochs", "tokens"))) > 1:
            yield f"give {lengths[0]!r} or {lengths[1]!r}, not both (train.{lengths[0]}=null removes one)."
        if self.tokens and self.spec.takes_examples:
            yield f"rows of {self.objective} vary in length, so give 'steps' or 'epochs', and not 'tokens'."
        if self.cooldown and not self.init_from:
            yield "'cooldown' is for a branch. Choose a new name, and add train.init_from=RUN@STEP."
        if self.early_stop and not self.eval_every:
            yield "'early_stop' counts validations, so it needs 'eval_every'."
        for key in self._changed(Train.model_fields):
            if key in objectives.BUILT_IN and key != self.objective:
                own = " Its settings go in 'objective_settings'." * (
                    self.objective not in objectives.BUILT_IN
                )
                yield f"{key!r} has settings, but 'objective' is {self.objective}.{own}"
            if key == "objective_settings" and self.objective in objectives.BUILT_IN:
                yield f"{key!r} are for an objective of your own, and not for {self.objective}."
        if self.spec.has_teacher and not self.teacher:
            yield f"{self.objective} needs a model to learn from. Set train.distill.teacher."
        if self.z_loss and (self.teacher or not self.spec.predicts_tokens):
            yield f"'z_loss' is for pretrain and sft, and 'objective' is {self.objective}. Set train.z_loss=0."
        if self.samples and self.spec.reward_head:
            yield "'samples' are a model's replies, and a reward model writes no text. Set train.samples=null."
        if self.spec.compares_rows and min(self.batch_sizes.values()) < 2:
            yield f"{self.objective} compares each row with the one before it, so 'batch_size' is 2 or more."

    def compiles_on(self, device_type: str) -> bool:
        return self.compile is True or (self.compile == "auto" and device_type == "cuda")

    @property
    def batch_sizes(self) -> dict[int, int]:
        """Maps a number of steps taken to the batch size from then on."""
        return self.batch_size if isinstance(self.batch_size, dict) else {0: self.batch_size}

    @property
    def max_batch_size(self) -> int:
        return max(self.batch_sizes.values())

    def batch_size_at(self, step: int) -> int:
        sizes = self.batch_sizes
        return sizes[max(start for start in sizes if start < step)]

    @property
    def spec(self) -> objectives.ObjectiveSpec:
        """The description of the objective. It imports none of a user's code."""
        if self.objective in objectives.BUILT_IN:
            return objectives.BUILT_IN[self.objective]
        if not self.objective_traits:
            raise ValueError(f"{self.objective} has not been loaded.")
        return objectives.ObjectiveSpec(loss=self.objective, **self.objective_traits.model_dump())

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The settings of the objective that is in use."""
        key = self.objective if self.objective in objectives.BUILT_IN else "objective_settings"
        return dict(getattr(self, key, {}))

    @property
    def max_new_tokens(self) -> int:
        """The part of a row that is left for the model's own completion."""
        return self.grpo.max_new_tokens if self.spec.samples else 0

    @property
    def reward_models(self) -> list[str]:
        return [reward.model for reward in self.grpo.rewards.values() if reward.model]

    @property
    def teacher(self) -> str | None:
        return self.distill.teacher

    @property
    def has_reference(self) -> bool:
        reference = self.spec.reference
        return reference(self.loss_settings) if callable(reference) else reference

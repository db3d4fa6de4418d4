"""Every recipe key, with its type and default. docs/recipe.md describes them."""

import re
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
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
from rayapp.recipe.blend_strings import with_named_sources
from rayapp.recipe.evaluation import Evaluate, Quantize
from rayapp.recipe.functions import CODE_NAME
from rayapp.recipe.objectives import BUILT_IN, ObjectiveSpec, ObjectiveTraits
from rayapp.recipe.section import Paths, Section, Text, count_or, suggestion, switch_or
from rayapp.recipe.source import Source
from rayapp.recipe.sweep import Sweep

DEFAULT_STEPS = 1000
DEFAULT_VOCAB_SIZE = 4096
MIN_VOCAB_SIZE = 257  # Every byte, and the end of a text.
NULL_TOKENIZER = "null:"
_SWITCHES = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
_MEGATRON_KEYS = (
    *("add_extra_token_to_sequence", "drop_last_partial_validation_sequence"),
    *("allow_ambiguous_pad_tokens", "mid_level_dataset_surplus"),
)
OWN_ATTENTIONS = ("auto", "segments")
TORCH_ATTENTIONS = ("sdpa", "eager", "flex_attention")
ATTENTIONS = (*OWN_ATTENTIONS, *TORCH_ATTENTIONS, *(f"flash_attention_{n}" for n in (2, 3, 4)))

ExportType = Literal["float32", "bfloat16", "float16", "auto"]
Proportion = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+=,-]{0,199}", name) or name.lower() == "tokens":
        raise ValueError(
            f"{name!r} cannot name a run folder. Use letters, digits, '-', '_' and '.', "
            "and not 'tokens', which holds the shards."
        )
    return name


class TokenizerTraining(Section):
    vocab_size: Annotated[int, Field(ge=MIN_VOCAB_SIZE, le=1_000_000)] = DEFAULT_VOCAB_SIZE


class TrainedTokenizer(Section):
    train: TokenizerTraining


def _switch(settings: Any) -> Any:
    return {True: {}, False: None}[settings] if isinstance(settings, bool) else settings


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    alpha: PositiveFloat = 32.0
    dropout: Beta = 0.0
    targets: Paths = []
    embeddings: bool = False
    experts: Literal["auto", True, False] = "auto"


class Model(Section):
    pretrained: Text | None = None
    architecture: dict[str, Any] | None = None
    trust_remote_code: bool = False
    lora: Annotated[Lora | None, BeforeValidator(_switch)] = None
    initial_weights: Text | None = None
    position_embeddings: bool = True
    attention: Text = "auto"
    loader: Literal["auto", "causal_lm"] = "auto"

    @field_validator("attention")
    @classmethod
    def _known_attention(cls, name: str) -> str:
        if name not in ATTENTIONS and "/" not in name:
            raise ValueError(f"must be one of {', '.join(ATTENTIONS)}, or a kernel on the hub, not {name!r}.")
        return name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.pretrained is None) == (self.architecture is None):
            raise ValueError("give either 'pretrained' (a hub name or folder) or 'architecture' (a config).")
        if self.architecture is not None and not isinstance(self.architecture.get("model_type"), str):
            raise ValueError("'architecture' needs a 'model_type', such as llama or gpt2.")
        if "/" in self.attention and not self.trust_remote_code:
            raise ValueError(
                f"the kernel {self.attention} is code from the hub, which needs 'trust_remote_code'."
            )
        if self.lora and self.architecture:
            raise ValueError("'lora' adapts a 'pretrained' model, and would leave random weights frozen.")
        if self.initial_weights and self.pretrained:
            raise ValueError("'initial_weights' are for an 'architecture'. A 'pretrained' model has its own.")
        if not self.position_embeddings and (self.architecture or {}).get("model_type") != "gpt2":
            raise ValueError(
                "'position_embeddings' can be false only for an 'architecture' of the type gpt2."
            )
        return self


class Resets(NamedTuple):
    """What starts anew with each document in a row."""

    positions: bool = False
    attention: bool = False
    loss: bool = False


class Data(Section):
    sources: Annotated[dict[Text, Source], Field(min_length=1)]
    sequence_length: Annotated[int, Field(ge=2)] = 256
    split: str = "990,9,1"
    isolate_documents: bool = False
    on_bad_record: Literal["error", "skip"] = "error"
    packing: bool = True
    chat_template: Text | None = None
    end_of_turn: Text | None = None
    template_arguments: dict[Text, Any] = {}
    special_tokens: Paths = []
    markers: Paths = []
    order: Literal["rayapp", "megatron", "documents"] = "rayapp"
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    add_extra_token_to_sequence: bool = True
    drop_last_partial_validation_sequence: bool = True
    allow_ambiguous_pad_tokens: bool = False
    mid_level_dataset_surplus: Annotated[float, Field(ge=0, le=100)] = 0.005

    @model_validator(mode="before")
    @classmethod
    def _blend_strings(cls, content: Any) -> Any:
        return with_named_sources(content) if isinstance(content, dict) else content

    @field_validator("sources", mode="before")
    @classmethod
    def _path_shorthand(cls, sources: Any) -> Any:
        if not isinstance(sources, dict):
            raise ValueError("name each source, as in {stories: {path: data/stories}}.")
        return {
            name: {"path": source} if isinstance(source, str | list) else source
            for name, source in sources.items()
        }

    @field_validator("split", mode="before")
    @classmethod
    def _three_shares(cls, split: Any) -> str:
        parts = [str(part).strip() for part in (split if isinstance(split, list) else str(split).split(","))]
        if not (1 <= len(parts) <= 3 and all(re.fullmatch(r"\d+(\.\d+)?", part) for part in parts)):
            raise ValueError(f"give the train, validation and test shares, as in '990,9,1', not {split!r}.")
        if float(parts[0]) == 0:
            raise ValueError("the first share is for training and must be above 0.")
        return ",".join([*parts, "0", "0"][:3])

    @model_validator(mode="after")
    def _something_to_train_on(self) -> Self:
        if not any(source.path for source in self.sources.values()):
            raise ValueError("no source has a 'path' to train on.")
        for start in self.phase_starts:
            if not any(source.weight_after(start) for source in self.sources.values()):
                raise ValueError(f"every source has weight 0 from step {start + 1} on.")
        return self

    @model_validator(mode="after")
    def _order_agrees(self) -> Self:
        for key in _MEGATRON_KEYS if self.order != "megatron" else ():
            if getattr(self, key) != Data.model_fields[key].default:
                raise ValueError(f"{key!r} applies only with 'order: megatron'.")
        weights = [source.weight for source in self.sources.values() if source.path]
        if self.order != "rayapp" and self.weighted and not all(isinstance(w, float) and w for w in weights):
            raise ValueError(
                f"with 'order: {self.order}', every source or none has a weight: one number above 0."
            )
        return self

    @property
    def extra_tokens(self) -> int:
        """In a row, after those that the model is given."""
        return int(self.order == "megatron" and self.add_extra_token_to_sequence)

    @property
    def resets(self) -> Resets:
        return Resets(*(self.isolate_documents or getattr(self, key) for key in _SWITCHES))

    @property
    def split_shares(self) -> list[Fraction]:
        shares = [Fraction(part) for part in self.split.split(",")]
        return [share / sum(shares) for share in shares]

    @property
    def holds_out(self) -> bool:
        return self.split_shares[0] < 1

    @property
    def weighted(self) -> bool:
        return any(source.path and source.weight is not None for source in self.sources.values())

    @property
    def phase_starts(self) -> list[int]:
        return sorted({start for source in self.sources.values() for start in source.weight_schedule})


class Train(Section):
    objective: Text = "pretrain"
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: Annotated[int, Field(gt=0, le=100_000_000)] = 32
    micro_batch_size: Annotated[int | Literal["auto"], count_or("auto")] = "auto"
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: PositiveFloat = 3e-3
    schedule: Literal["cosine", "linear", "constant_then_decay"] = "cosine"
    warmup_steps: NonNegativeInt | None = None
    decay_fraction: Proportion = 0.2
    final_learning_rate_fraction: Proportion = 0.1
    weight_decay: NonNegativeFloat = 0.1
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    max_grad_norm: PositiveFloat | None = 1.0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: Literal["auto", True, False] = "auto"
    activation_checkpointing: Annotated[bool | Literal["selective"], switch_or("selective")] = False
    expert_balancing: Literal["auto", "loss", "bias", "none"] = "auto"
    expert_loss_weight: PositiveFloat | None = None
    expert_bias_rate: PositiveFloat = 1e-3
    checkpoint_every: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat | None = 15
    keep_checkpoints: Annotated[int | Literal["all"], count_or("all")] = 3
    eval_every: PositiveInt | None = 100
    eval_rows: PositiveInt = 128
    init_from: str | None = None
    dpo: keys.Dpo = keys.Dpo()
    simpo: keys.Simpo = keys.Simpo()
    orpo: keys.Orpo = keys.Orpo()
    kto: keys.Kto = keys.Kto()
    reward: keys.RewardModel = keys.RewardModel()
    grpo: keys.Grpo = keys.Grpo()
    objective_settings: dict[Text, Any] = {}
    objective_traits: ObjectiveTraits | None = None

    @field_validator("objective")
    @classmethod
    def _known_objective(cls, name: str) -> str:
        if name not in BUILT_IN and not re.fullmatch(CODE_NAME, name):
            raise ValueError(
                f"must be one of {', '.join(BUILT_IN)}, or module:name for your own, not {name!r}."
                + suggestion(name, BUILT_IN)
            )
        return name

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
        for name in BUILT_IN.keys() & Train.model_fields.keys() - {self.objective}:
            if getattr(self, name) != Train.model_fields[name].default:
                raise ValueError(f"{name!r} has settings, but 'objective' is {self.objective}.")
        if self.objective in BUILT_IN and self.objective_settings:
            raise ValueError(
                f"'objective_settings' are for an objective of your own, and not for {self.objective}."
            )
        if self.spec.compares_rows and self.batch_size < 2:
            raise ValueError(
                f"{self.objective} compares each row with the one before it, so 'batch_size' is 2 or more."
            )
        return self

    def compiles_on(self, device_type: str) -> bool:
        return self.compile is True or (self.compile == "auto" and device_type == "cuda")

    @property
    def spec(self) -> ObjectiveSpec:
        if self.objective in BUILT_IN:
            return BUILT_IN[self.objective]
        if not self.objective_traits:
            raise ValueError(f"{self.objective} has not been loaded.")
        return ObjectiveSpec(loss=self.objective, **self.objective_traits.model_dump())

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The keys of the objective that is in use."""
        return self.objective_settings or dict(getattr(self, self.objective, None) or {})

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
        return reference(getattr(self, self.objective)) if callable(reference) else reference


class Cluster(Section):
    workers: int | Literal["auto"] | tuple[int, int] = "auto"
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    parallelism: Literal["ddp", "fsdp", "hybrid"] = "ddp"
    devices: list[NonNegativeInt] | None = None
    gpu_memory_limit: Annotated[float, Field(gt=0, le=1)] | None = None
    max_failures: NonNegativeInt = 5
    memory_check: bool = True

    @field_validator("workers", mode="before")
    @classmethod
    def _count_or_range(cls, workers: Any) -> Any:
        ends = workers if isinstance(workers, list | tuple) else [workers, workers]
        whole = len(ends) == 2 and all(type(end) is int for end in ends)
        if workers != "auto" and not (whole and 0 < ends[0] <= ends[1]):
            raise ValueError(f"must be 'auto', a whole number above 0, or [min, max], not {workers!r}.")
        return workers

    @field_validator("devices", mode="before")
    @classmethod
    def _distinct_gpus(cls, devices: Any) -> Any:
        if isinstance(devices, int | str):  # As CUDA_VISIBLE_DEVICES writes them.
            devices = str(devices).split(",")
        if isinstance(devices, list) and not 0 < len(set(map(str, devices))) == len(devices):
            raise ValueError(f"name each GPU once, by its number in nvidia-smi, not {devices!r}.")
        return devices

    @model_validator(mode="after")
    def _devices_suffice(self) -> Self:
        if self.devices and self.accelerator == "cpu":
            raise ValueError("'devices' names GPUs, but 'accelerator' is cpu.")
        if self.devices and self.fewest_workers > len(self.devices):
            raise ValueError(f"{self.fewest_workers} workers need a GPU each, but 'devices' names fewer.")
        return self

    @property
    def fewest_workers(self) -> int:
        return 1 if self.workers == "auto" else min(self._ends)

    @property
    def most_workers(self) -> int | None:
        """None for `auto`, which depends on the cluster."""
        return None if self.workers == "auto" else max(self._ends)

    @property
    def _ends(self) -> Any:
        return self.workers if isinstance(self.workers, tuple) else [self.workers]


class MLflow(Section):
    uri: Text | None = None
    experiment: Text = "rayapp"


class WandB(Section):
    project: Text = "rayapp"
    entity: Text | None = None


class Tracking(Section):
    mlflow: Annotated[MLflow | None, BeforeValidator(_switch)] = None
    wandb: Annotated[WandB | None, BeforeValidator(_switch)] = None


class Export(Section):
    dtype: ExportType = "float32"


class Recipe(Section):
    name: Annotated[str, AfterValidator(_plain_name)] = "run"
    storage: Text = "runs"
    seed: NonNegativeInt = 0
    tokenizer: Text | TrainedTokenizer | None = None
    model: Model
    data: Data
    train: Train = Train()
    export: Export = Export()
    evaluate: Evaluate = Evaluate()
    quantize: Annotated[Quantize | None, BeforeValidator(_switch)] = None
    cluster: Cluster = Cluster()
    tracking: Tracking = Tracking()
    sweep: Sweep | None = None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.epochs is not None and self.data.weighted:
            raise ValueError(
                "train.epochs sees every row equally often, so it takes no weights. "
                "Remove the weights from data.sources, or give train.steps."
            )
        if self.data.order != "rayapp" and self.train.epochs not in (None, 1):
            raise ValueError(f"with data.order={self.data.order}, give train.steps, or train.epochs=1.")
        if self.train.spec.takes_examples and (key := self._pretraining_key):
            raise ValueError(f"{key} is for pretraining, and train.objective is {self.train.objective}.")
        null = isinstance(self.tokenizer, str) and self.tokenizer.startswith(NULL_TOKENIZER)
        if null and not re.fullmatch(r"null:([1-9][0-9]{0,5}|1000000)", str(self.tokenizer)):
            raise ValueError("the null tokenizer is null:N, with its end-of-document id N from 1 to 1000000.")
        if null and any(source.perturbation for source in self.data.sources.values()):
            raise ValueError(
                "a 'perturbation' rewrites sentences of text, which the null tokenizer cannot read."
            )
        if self.model.pretrained and isinstance(self.tokenizer, TrainedTokenizer):
            raise ValueError(
                "a newly trained tokenizer means nothing to a pretrained model. "
                "Remove 'tokenizer' to use the model's own."
            )
        if self.model.lora and self.model.lora.embeddings and self.train.has_reference:
            raise ValueError(
                "under LoRA the reference is the model without its adapter, so model.lora.embeddings must be false."
            )
        if self.model.lora and self.train.expert_balancing == "bias":
            raise ValueError(
                "model.lora leaves the routers as they are, so train.expert_balancing cannot be bias."
            )
        if not self.train.spec.takes_examples and self.data.chat_template:
            raise ValueError(
                "data.chat_template is for conversations. Set train.objective, for example to sft."
            )
        if self.train.spec.reward_head and self.evaluate != Evaluate():
            raise ValueError("'evaluate' measures a language model, and a reward model writes no text.")
        if self.train.max_new_tokens >= self._sequence_length:
            raise ValueError("data.sequence_length must hold a prompt besides train.grpo.max_new_tokens.")
        return self

    @property
    def _pretraining_key(self) -> str | None:
        changed = (
            key for key in ("order", *_SWITCHES) if getattr(self.data, key) != Data.model_fields[key].default
        )
        perturbed = (
            f"sources.{name}.perturbation" for name, one in self.data.sources.items() if one.perturbation
        )
        return next((f"data.{key}" for key in (*changed, *perturbed)), None)

    @property
    def _sequence_length(self) -> int:
        given = not self.train.spec.takes_examples or "sequence_length" in self.data.model_fields_set
        return self.data.sequence_length if given else objectives.EXAMPLE_LENGTH

    @property
    def tokens_per_row(self) -> int:
        """At most."""
        return self.data.sequence_length * self.train.spec.sequences_per_row

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "Recipe":
        """Of a run or a sweep. A key that it lacks is newer, and gets the value that keeps it as it began."""
        model = {"loader": "causal_lm"} | content["model"]
        if model.get("lora"):
            model["lora"] = {"experts": False} | model["lora"]
        train = {"expert_balancing": "none"} | content["train"]
        return cls.model_validate(content | {"model": model, "train": train})

    def continuing(self, earlier: "Recipe") -> "Recipe":
        """Where it leaves one of those choices open, with what the earlier steps had."""
        model = _settled(self.model, earlier.model, "loader")
        if model.lora and earlier.model.lora:
            model = model.model_copy(update={"lora": _settled(model.lora, earlier.model.lora, "experts")})
        train = _settled(self.train, earlier.train, "expert_balancing")
        return self.model_copy(update={"model": model, "train": train})

    def with_defaults(self) -> "Recipe":
        """Fill in the defaults that depend on other keys."""
        train: dict[str, Any] = {}
        data, spec = self.data, self.train.spec
        if self.model.pretrained:
            rate = spec.learning_rate * (objectives.LORA_RATE_FACTOR if self.model.lora else 1)
            train |= {"optimizer": "adamw", "learning_rate": float(f"{rate:.3g}")}
        if spec.takes_examples:
            train["batch_size"] = objectives.EXAMPLE_BATCH_SIZE
            data = data.model_copy(update={"sequence_length": self._sequence_length})
        train = {key: value for key, value in train.items() if key not in self.train.model_fields_set}
        if self.train.steps is None and self.train.epochs is None:
            train |= (
                {"epochs": 1.0} if spec.takes_examples and not data.weighted else {"steps": DEFAULT_STEPS}
            )
        room = (self.model.architecture or {}).get("vocab_size", DEFAULT_VOCAB_SIZE)
        fitting = room if room in range(MIN_VOCAB_SIZE, DEFAULT_VOCAB_SIZE) else DEFAULT_VOCAB_SIZE
        trained = TrainedTokenizer(train=TokenizerTraining(vocab_size=fitting))
        tokenizer = self.tokenizer or self.model.pretrained or trained
        return self.model_copy(
            update={"tokenizer": tokenizer, "data": data, "train": self.train.model_copy(update=train)}
        )


def _settled(section: Any, earlier: Section, key: str) -> Any:
    return (
        section.model_copy(update={key: getattr(earlier, key)})
        if getattr(section, key) == "auto"
        else section
    )

"""Reads a whole config, checks it and fills in every default."""

import math
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayapp.errors import UserError
from rayapp.recipe.loading import checked
from rayapp.recipe.section import Paths, Text, suggestion
from rayapp.tabular.config.combiners import COMBINERS
from rayapp.tabular.config.features import COMBINED, FEATURE_TYPES_BY_MODEL, read_feature
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.config.layers import Count, Dropout, Typed
from rayapp.tabular.config.section import Choices, ConfigSection, mapping, of_type, unsupported
from rayapp.tabular.config.trainer import LlmTrainer, Trainer

MAX_FEATURES = 20_000
_FINE_TUNING_RATE = 1e-5


class RandomSplit(Typed):
    probabilities: Annotated[list[NonNegativeFloat], Field(min_length=3, max_length=3)] = [0.7, 0.1, 0.2]

    @model_validator(mode="after")
    def _require_sum_of_one(self) -> Self:
        if not (math.isclose(sum(self.probabilities), 1, abs_tol=1e-6) and self.probabilities[0]):
            raise ValueError("'probabilities' must add up to 1, and the first, for training, be above 0.")
        return self


class ColumnSplit(RandomSplit):
    column: Text


class FixedSplit(Typed):
    column: Text = "split"


_COLUMN_SPLITS = dict.fromkeys(["stratify", "hash", "datetime"], ColumnSplit)
_SPLITS: Choices = {"random": RandomSplit, "fixed": FixedSplit, **_COLUMN_SPLITS}


class Preprocessing(ConfigSection):
    split: Any = None
    global_max_sequence_length: Annotated[int, Field(ge=2)] | None = None
    oversample_minority: Annotated[float, Field(ge=0, le=10)] | None = None
    """The ratio of minority to majority rows that the training split is filled up to."""


class Workers(ConfigSection):
    num_workers: PositiveInt | None = None
    use_gpu: bool | None = None


class Backend(ConfigSection):
    type: Literal["local", "ray"] = "local"
    trainer: Workers = Field(default_factory=Workers)


class Config(ConfigSection):
    model_type: str = "ecd"
    input_features: list[Any]
    output_features: list[Any]
    trainer: Any = None
    preprocessing: Any = None
    defaults: dict[str, Any] = {}
    hyperopt: Hyperopt | None = None
    backend: Backend | None = None

    @property
    def features(self) -> list[Any]:
        return self.input_features + self.output_features

    def tokenizer_of(self, feature: Any) -> str | None:
        """The name or folder of the feature's pretrained tokenizer, if it has one."""
        return getattr(getattr(feature, "encoder", None), "pretrained_model_name_or_path", None)

    def metrics_of(self, output: str) -> tuple[str, ...]:
        if output == COMBINED:
            return ("loss",)
        types = {feature.name: feature.type for feature in self.output_features}
        if output not in types:
            raise UserError(f"There is no output feature {output!r}.{suggestion(output, types)}")
        target = FEATURE_TYPES_BY_MODEL[self.model_type or "ecd"][types[output]].target
        assert target
        return target.metrics

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", serialize_as_any=True)


class EcdConfig(Config):
    combiner: Any = None


class Prompt(ConfigSection):
    template: str | None = None
    task: str | None = None


class Adapter(Typed):
    r: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: PositiveInt | PositiveFloat | None = None
    dropout: Dropout = 0.05
    target_modules: Paths | None = None


class Generation(ConfigSection):
    max_new_tokens: PositiveInt = 32
    do_sample: bool = True
    temperature: NonNegativeFloat = 0.1
    top_k: NonNegativeInt = 50
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    num_beams: Count = 1
    repetition_penalty: PositiveFloat = 1.0


class LlmConfig(Config):
    base_model: Text
    prompt: Prompt = Field(default_factory=Prompt)
    adapter: Any = None
    generation: Generation = Field(default_factory=Generation)

    def tokenizer_of(self, feature: Any) -> str | None:
        return self.base_model


def read_config(content: dict[str, Any]) -> Config:
    model_type = content.get("model_type") or "ecd"
    if model_type not in ("ecd", "llm"):
        raise unsupported("model_type", model_type, ("ecd", "llm"))
    llm = model_type == "llm"
    preprocessing = mapping(content.get("preprocessing"), "preprocessing")
    split = of_type(_SPLITS, preprocessing.get("split"), "preprocessing.split")
    parts = _read_features(content, model_type) | {
        "preprocessing": checked(Preprocessing, preprocessing | {"split": split}, "preprocessing"),
        "trainer": checked(LlmTrainer if llm else Trainer, content.get("trainer"), "trainer"),
    }
    if llm:
        parts |= _read_llm_sections(content, parts)
    else:
        parts["combiner"] = of_type(COMBINERS, content.get("combiner"), "combiner")
    config = checked(LlmConfig if llm else EcdConfig, content | parts, "")
    hyperopt = config.hyperopt and config.hyperopt.with_defaults()
    return config.model_copy(update={"trainer": _trainer_with_defaults(config), "hyperopt": hyperopt})


def _read_features(content: dict[str, Any], model_type: str) -> dict[str, Any]:
    defaults, found = mapping(content.get("defaults"), "defaults"), {}
    for key in ("input_features", "output_features"):
        listed = content.get(key)
        if not isinstance(listed, list) or len(listed) > MAX_FEATURES:
            raise UserError(f"The config needs {key!r}: a list of up to {MAX_FEATURES:,} {{name, type}}.")
        active = [one for one in listed if mapping(one, key).get("active") is not False]
        found[key] = [read_feature(one, defaults, FEATURE_TYPES_BY_MODEL[model_type], key) for one in active]
        if not active:
            raise UserError(f"{key} names no feature.")
    (name, count), *_ = Counter(one.name for listed in found.values() for one in listed).most_common(1)
    if count > 1:
        raise UserError(f"Two features are named {name!r}. Rename one, and give its 'column'.")
    if any(one.name == COMBINED for one in found["output_features"]):
        raise UserError(f"{COMBINED!r} names the sum of the outputs' losses. Rename that feature.")
    return found


def _read_llm_sections(content: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    if len(parts["input_features"]) != 1 or len(parts["output_features"]) != 1:
        raise UserError("An llm has one text input and one text output. Join columns with prompt.template.")
    if content.get("quantization"):
        raise UserError("'quantization' of the base model is not supported yet.")
    if content.get("adapter") is None:
        return {}
    adapter = of_type({"lora": Adapter}, content["adapter"], "adapter")
    return {"adapter": adapter.model_copy(update={"alpha": adapter.alpha or 2 * adapter.r})}


def _trainer_with_defaults(config: Config) -> Trainer:
    trainer = config.trainer
    output, metric = trainer.validation_field, trainer.validation_metric
    names = [feature.name for feature in config.output_features]
    output = output or next((name for name in names if metric in config.metrics_of(name)), names[0])
    metrics = config.metrics_of(output)
    if metric not in (None, *metrics):
        raise unsupported(f"trainer.validation_metric, for {output}", metric, metrics)
    rate = trainer.learning_rate
    if rate in ("auto", None):
        encoders = [one.encoder for one in config.input_features if config.tokenizer_of(one)]
        tunes = any(getattr(encoder, "trainable", False) for encoder in encoders)
        rate = _FINE_TUNING_RATE if tunes else type(trainer).model_fields["learning_rate"].default
    filled = {"validation_field": output, "validation_metric": metric or metrics[0], "learning_rate": rate}
    return trainer.model_copy(update=filled)

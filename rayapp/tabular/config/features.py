"""The feature types, with the preprocessing, encoders, decoders, losses and metrics of each."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from rayapp.errors import UserError
from rayapp.recipe.loading import checked
from rayapp.recipe.section import Text
from rayapp.tabular.config import layers
from rayapp.tabular.config.layers import Decoder, Typed
from rayapp.tabular.config.section import Choices, ConfigSection, mapping, of_type, unsupported

UNKNOWN = "<UNK>"
COMBINED = "combined"
NUMERIC_TYPES = ("number", "vector", "date")
"""The types whose cells are parsed into numbers. The others stay text."""

_DEFAULT_MODELS = {
    "bert": ("google-bert/bert-base-uncased", "cls_pooled"),
    "roberta": ("FacebookAI/roberta-base", "cls_pooled"),
    "xlmroberta": ("FacebookAI/xlm-roberta-base", "cls_pooled"),
    "distilbert": ("distilbert/distilbert-base-uncased", "sum"),
    "gpt2": ("openai-community/gpt2", "sum"),
    "t5": ("google-t5/t5-small", "sum"),
}


class FeaturePreprocessing(ConfigSection):
    missing_value_strategy: Literal[
        "fill_with_const", "fill_with_mode", "fill_with_mean", "fill_with_false", "bfill", "ffill", "drop_row"
    ] = "fill_with_const"
    fill_value: Any = None
    missing_values: list[str] | None = None


class DatePreprocessing(FeaturePreprocessing):
    datetime_format: Text | None = None


class NumberPreprocessing(FeaturePreprocessing):
    fill_value: float = 0.0
    normalization: Literal["zscore", "minmax", "log1p", "iq"] | None = "zscore"


class BinaryPreprocessing(FeaturePreprocessing):
    fallback_true_label: Any = None


class CategoryPreprocessing(FeaturePreprocessing):
    fill_value: Any = UNKNOWN
    lowercase: bool = False
    most_common: PositiveInt = 10_000


class SetPreprocessing(CategoryPreprocessing):
    tokenizer: Literal["space", "space_punct", "characters", "comma", "underscore", "hf_tokenizer"] = "space"


class SequencePreprocessing(SetPreprocessing):
    most_common: PositiveInt = 20_000
    max_sequence_length: Annotated[int, Field(ge=3)] | None = 256
    padding: Literal["right"] = "right"


class Feature(ConfigSection):
    name: Text
    type: str
    column: Text
    active: bool = True
    preprocessing: Any = None


class InputFeature(Feature):
    encoder: Any = None


class OutputFeature(Feature):
    decoder: Any = None
    loss: Any = None


class ThresholdedOutput(OutputFeature):
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5


class CategoryOutput(OutputFeature):
    top_k: PositiveInt = 3


class OutputType(NamedTuple):
    """What a feature type offers as an output. The first decoder, loss and metric are the defaults."""

    decoders: Choices
    losses: tuple[str, ...]
    metrics: tuple[str, ...]
    feature: type[OutputFeature] = OutputFeature


class FeatureType(NamedTuple):
    preprocessing: type[FeaturePreprocessing]
    encoders: Choices
    target: OutputType | None = None
    preprocessing_defaults: dict[str, Any] = {}


_ERRORS = ("mean_squared_error", "mean_absolute_error")
_ROOT_ERRORS = ("root_mean_squared_error", "root_mean_squared_percentage_error")
_MEAN_ERRORS = (*_ERRORS, "mean_absolute_percentage_error")
_NUMBER_OUTPUT = OutputType({"regressor": Decoder}, _ERRORS, (*_MEAN_ERRORS, *_ROOT_ERRORS, "r2", "loss"))
_VECTOR_OUTPUT = OutputType({"projector": Decoder}, _ERRORS, (*_MEAN_ERRORS, "r2", "loss"))
_BINARY_OUTPUT = OutputType(
    {"regressor": Decoder},
    ("binary_weighted_cross_entropy",),
    ("roc_auc", "accuracy", "precision", "recall", "specificity", "loss"),
    ThresholdedOutput,
)
_CATEGORY_OUTPUT = OutputType(
    {"classifier": Decoder},
    ("softmax_cross_entropy",),
    ("accuracy", "accuracy_micro", "hits_at_k", "roc_auc", "loss"),
    CategoryOutput,
)
_SET_OUTPUT = OutputType(
    {"classifier": Decoder}, ("sigmoid_cross_entropy",), ("jaccard", "loss"), ThresholdedOutput
)
_SEQUENCE_OUTPUT = OutputType(
    {"generator": layers.Generator},
    ("sequence_softmax_cross_entropy",),
    ("loss", "token_accuracy", "sequence_accuracy", "perplexity"),
)
_LLM_OUTPUT = OutputType(
    {"text_extractor": Typed},
    ("next_token_softmax_cross_entropy",),
    ("loss", "perplexity", "next_token_perplexity"),
)

_PASSTHROUGH: Choices = {"passthrough": Typed}
_SCALAR_ENCODERS: Choices = {**_PASSTHROUGH, "dense": layers.Dense}
_CATEGORY_ENCODERS: Choices = {"dense": layers.CategoryEmbedding, "onehot": Typed, "sparse": Typed}
_SEQUENCE_ENCODERS: Choices = {
    "embed": layers.TokenEmbedding,
    "parallel_cnn": layers.ParallelCnn,
    "rnn": layers.Rnn,
}
_PRETRAINED_ENCODERS = dict.fromkeys(["auto_transformer", *_DEFAULT_MODELS], layers.Pretrained)
_TEXT_ENCODERS: Choices = {"parallel_cnn": layers.ParallelCnn, **_SEQUENCE_ENCODERS, **_PRETRAINED_ENCODERS}

FEATURE_TYPES = {
    "number": FeatureType(NumberPreprocessing, _SCALAR_ENCODERS, _NUMBER_OUTPUT),
    "binary": FeatureType(
        BinaryPreprocessing, _SCALAR_ENCODERS, _BINARY_OUTPUT, {"missing_value_strategy": "fill_with_false"}
    ),
    "category": FeatureType(CategoryPreprocessing, _CATEGORY_ENCODERS, _CATEGORY_OUTPUT),
    "sequence": FeatureType(SequencePreprocessing, _SEQUENCE_ENCODERS, _SEQUENCE_OUTPUT),
    "text": FeatureType(
        SequencePreprocessing, _TEXT_ENCODERS, _SEQUENCE_OUTPUT, {"tokenizer": "space_punct"}
    ),
    "set": FeatureType(SetPreprocessing, {"embed": layers.SetEmbedding}, _SET_OUTPUT),
    "bag": FeatureType(SetPreprocessing, {"embed": layers.SetEmbedding}),
    "date": FeatureType(DatePreprocessing, {"embed": layers.Dense, **_PASSTHROUGH}),
    "vector": FeatureType(FeaturePreprocessing, {"dense": layers.Dense, **_PASSTHROUGH}, _VECTOR_OUTPUT),
}
# A config with these types can be inferred and rendered, but not trained.
UNTRAINABLE_TYPES = {
    "timeseries": FeatureType(FeaturePreprocessing, {"parallel_cnn": Typed}),
    "h3": FeatureType(FeaturePreprocessing, {"embed": Typed}),
    "audio": FeatureType(FeaturePreprocessing, {"parallel_cnn": Typed}),
    "image": FeatureType(FeaturePreprocessing, {"stacked_cnn": Typed}),
}
FEATURE_TYPES_BY_MODEL = {
    "ecd": FEATURE_TYPES | UNTRAINABLE_TYPES,
    "llm": {"text": FeatureType(FeaturePreprocessing, _PASSTHROUGH, _LLM_OUTPUT, {"fill_value": ""})},
}


def read_feature(
    content: Any, defaults: dict[str, Any], types: dict[str, FeatureType], section: str
) -> Feature:
    """Check one entry of `input_features` or `output_features`, and fill in its defaults."""
    given, is_output = mapping(content, section), section == "output_features"
    if not (name := given.get("name")) or not (type_name := given.get("type")):
        raise UserError(f"{section}: every feature has a 'name' and a 'type', unlike {content!r:.80}.")
    usable = [one for one in types if types[one].target or not is_output]
    if type_name not in usable:
        raise unsupported(f"{section}: the type of {name}", type_name, usable)
    kind, shared = types[type_name], mapping(defaults.get(type_name), f"defaults.{type_name}")

    def merged(key: str) -> dict[str, Any]:
        own, common = mapping(given.get(key), f"{name}.{key}"), mapping(shared.get(key), f"defaults.{key}")
        same_type = own.get("type") is None or common.get("type") in (None, own["type"])
        return common | own if same_type else own

    parts = {"column": name if given.get("column") in (None, "", "null") else given["column"]}
    if target := kind.target if is_output else None:
        # As in Ludwig, `defaults` does not preprocess outputs: filling their cells would invent targets.
        unscaled = {"normalization": None} if type_name == "number" else {}
        shared = shared | {"preprocessing": {"missing_value_strategy": "drop_row"} | unscaled}
        parts["decoder"] = of_type(target.decoders, merged("decoder"), f"{name}.decoder")
        parts["loss"] = of_type(dict.fromkeys(target.losses, layers.Loss), merged("loss"), f"{name}.loss")
    else:
        encoder = merged("encoder")
        if model := _DEFAULT_MODELS.get(str(encoder.get("type"))):
            encoder = {"pretrained_model_name_or_path": model[0], "reduce_output": model[1]} | encoder
        parts["encoder"] = of_type(kind.encoders, encoder, f"{name}.encoder")

    where = f"{name}.preprocessing"
    preprocessing = checked(kind.preprocessing, kind.preprocessing_defaults | merged("preprocessing"), where)
    strategy = preprocessing.missing_value_strategy
    if {"fill_with_mean": "number", "fill_with_false": "binary"}.get(strategy, type_name) != type_name:
        raise UserError(f"{where}: {strategy} cannot fill a feature of the type {type_name}.")
    pretrained = isinstance(parts.get("encoder"), layers.Pretrained)
    if getattr(preprocessing, "tokenizer", None) == "hf_tokenizer" and not pretrained:
        raise UserError(f"{where}: 'hf_tokenizer' is supported only with a pretrained encoder.")
    parts["preprocessing"] = preprocessing
    return checked(target.feature if target else InputFeature, given | parts, str(name))

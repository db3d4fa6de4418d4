"""The types of feature, and what each may be encoded, decoded and scored with."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from rayapp.errors import UserError
from rayapp.recipe.loading import checked
from rayapp.recipe.section import Text
from rayapp.tabular.config import layers
from rayapp.tabular.config.parts import Part, mapping, of_type, unsupported

UNKNOWN = "<UNK>"
COMBINED = "combined"

_PUBLISHED = {
    "bert": {"pretrained_model_name_or_path": "google-bert/bert-base-uncased", "reduce_output": "cls_pooled"},
    "roberta": {"pretrained_model_name_or_path": "FacebookAI/roberta-base", "reduce_output": "cls_pooled"},
    "xlmroberta": {
        "pretrained_model_name_or_path": "FacebookAI/xlm-roberta-base",
        "reduce_output": "cls_pooled",
    },
    "distilbert": {"pretrained_model_name_or_path": "distilbert/distilbert-base-uncased"},
    "gpt2": {"pretrained_model_name_or_path": "openai-community/gpt2"},
    "t5": {"pretrained_model_name_or_path": "google-t5/t5-small"},
}


class Cells(Part):
    missing_value_strategy: Literal[
        "fill_with_const", "fill_with_mode", "fill_with_mean", "fill_with_false", "bfill", "ffill", "drop_row"
    ] = "fill_with_const"
    fill_value: Any = None
    missing_values: list[str] | None = None


class Dates(Cells):
    datetime_format: Text | None = None


class Numbers(Cells):
    fill_value: float = 0.0
    normalization: Literal["zscore", "minmax", "log1p", "iq"] | None = "zscore"


class Truths(Cells):
    fallback_true_label: Any = None


class Labels(Cells):
    fill_value: Any = UNKNOWN
    lowercase: bool = False
    most_common: PositiveInt = 10_000


class Items(Labels):
    tokenizer: Literal["space", "space_punct", "characters", "comma", "underscore", "hf_tokenizer"] = "space"


class Tokens(Items):
    most_common: PositiveInt = 20_000
    max_sequence_length: Annotated[int, Field(ge=3)] | None = 256
    padding: Literal["right"] = "right"


class Feature(Part):
    name: Text
    type: str
    column: Text
    active: bool = True
    preprocessing: Any = None


class Input(Feature):
    encoder: Any = None


class Output(Feature):
    decoder: Any = None
    loss: Any = None


class Thresholded(Output):
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5


class Ranked(Output):
    top_k: PositiveInt = 3


class Target(NamedTuple):
    """A type's use as an output. In each list the first is the default."""

    decoders: dict[str, type[Part]]
    losses: tuple[str, ...]
    metrics: tuple[str, ...]
    feature: type[Output] = Output


class Kind(NamedTuple):
    preprocessing: type[Cells]
    encoders: dict[str, type[Part]]
    target: Target | None = None
    defaults: dict[str, Any] | None = None
    """Of its preprocessing, where they are not the class's."""


_PLAIN_OR_DENSE: dict[str, type[Part]] = {"passthrough": layers.Plain, "dense": layers.Dense}
_OF_TOKENS: dict[str, type[Part]] = {
    "embed": layers.TokenEmbedding,
    "parallel_cnn": layers.ParallelCnn,
    "rnn": layers.Recurrent,
}
_ERRORS = ("mean_squared_error", "mean_absolute_error")
_GENERATED = Target(
    {"generator": layers.Generator},
    ("sequence_softmax_cross_entropy",),
    ("loss", "token_accuracy", "sequence_accuracy", "perplexity"),
)
KINDS = {
    "number": Kind(
        Numbers,
        _PLAIN_OR_DENSE,
        Target(
            {"regressor": layers.Decoder},
            _ERRORS,
            (
                *_ERRORS,
                *("mean_absolute_percentage_error", "root_mean_squared_error"),
                *("root_mean_squared_percentage_error", "r2", "loss"),
            ),
        ),
    ),
    "binary": Kind(
        Truths,
        _PLAIN_OR_DENSE,
        Target(
            {"regressor": layers.Decoder},
            ("binary_weighted_cross_entropy",),
            ("roc_auc", "accuracy", "precision", "recall", "specificity", "loss"),
            Thresholded,
        ),
        {"missing_value_strategy": "fill_with_false"},
    ),
    "category": Kind(
        Labels,
        {"dense": layers.LabelEmbedding, "onehot": layers.Plain, "sparse": layers.Plain},
        Target(
            {"classifier": layers.Decoder},
            ("softmax_cross_entropy",),
            ("accuracy", "accuracy_micro", "hits_at_k", "roc_auc", "loss"),
            Ranked,
        ),
    ),
    "sequence": Kind(Tokens, _OF_TOKENS, _GENERATED),
    "text": Kind(
        Tokens,
        {"parallel_cnn": layers.ParallelCnn}
        | _OF_TOKENS
        | dict.fromkeys(["auto_transformer", *_PUBLISHED], layers.Pretrained),
        _GENERATED,
        {"tokenizer": "space_punct"},
    ),
    "set": Kind(
        Items,
        {"embed": layers.ItemEmbedding},
        Target({"classifier": layers.Decoder}, ("sigmoid_cross_entropy",), ("jaccard", "loss"), Thresholded),
    ),
    "bag": Kind(Items, {"embed": layers.ItemEmbedding}),
    "date": Kind(Dates, {"embed": layers.Dense, "passthrough": layers.Plain}),
    "vector": Kind(
        Cells,
        {"dense": layers.Dense, "passthrough": layers.Plain},
        Target(
            {"projector": layers.Decoder}, _ERRORS, (*_ERRORS, "mean_absolute_percentage_error", "r2", "loss")
        ),
    ),
}
# A config may be inferred and rendered with these, and not trained.
UNTRAINED_KINDS = {
    name: Kind(Cells, {encoder: layers.Plain})
    for name, encoder in {
        "timeseries": "parallel_cnn",
        "h3": "embed",
        "audio": "parallel_cnn",
        "image": "stacked_cnn",
    }.items()
}
LLM_KINDS = {
    "text": Kind(
        Cells,
        {"passthrough": layers.Plain},
        Target(
            {"text_extractor": layers.Plain},
            ("next_token_softmax_cross_entropy",),
            ("loss", "perplexity", "next_token_perplexity"),
        ),
        {"fill_value": ""},
    )
}


def read_feature(content: Any, defaults: dict[str, Any], kinds: dict[str, Kind], output: bool) -> Any:
    section = "output_features" if output else "input_features"
    given = mapping(content, section)
    if not (name := given.get("name")) or not (kind_name := given.get("type")):
        raise UserError(f"{section}: every feature has a 'name' and a 'type', unlike {content!r:.80}.")
    usable = [one for one, kind in kinds.items() if kind.target or not output]
    if kind_name not in usable:
        raise unsupported(f"{section}: the type of {name}", kind_name, usable)
    kind, shared = kinds[kind_name], mapping(defaults.get(kind_name), f"defaults.{kind_name}")

    if output:  # As in Ludwig: what fills an input's missing cells is not to invent targets.
        shared = shared | {"preprocessing": None}

    def merged(key: str) -> dict[str, Any]:
        own, common = mapping(given.get(key), f"{name}.{key}"), mapping(shared.get(key), f"defaults.{key}")
        same_type = own.get("type") is None or common.get("type") in (None, own["type"])
        return common | own if same_type else own

    first = dict(kind.defaults or {})
    if output:
        first |= {"missing_value_strategy": "drop_row"} | (
            {"normalization": None} if kind_name == "number" else {}
        )
    parts = {
        "preprocessing": checked(kind.preprocessing, first | merged("preprocessing"), f"{name}.preprocessing")
    }
    if output:
        assert kind.target
        decoders, losses = kind.target.decoders, kind.target.losses
        parts["decoder"] = of_type(decoders, merged("decoder"), f"{name}.decoder")
        parts["loss"] = of_type(dict.fromkeys(losses, layers.Loss), merged("loss"), f"{name}.loss")
    else:
        encoder = merged("encoder")
        published = _PUBLISHED.get(str(encoder.get("type")), {})
        parts["encoder"] = of_type(kind.encoders, published | encoder, f"{name}.encoder")
    column = name if given.get("column") in (None, "", "null") else given["column"]
    feature_class = kind.target.feature if kind.target and output else Input
    feature = checked(feature_class, given | parts | {"column": column}, str(name))
    _require_fitting_preprocessing(feature)
    return feature


def _require_fitting_preprocessing(feature: Any) -> None:
    strategy, where = feature.preprocessing.missing_value_strategy, f"{feature.name}.preprocessing"
    if {"fill_with_mean": "number", "fill_with_false": "binary"}.get(strategy, feature.type) != feature.type:
        raise UserError(f"{where}: {strategy} cannot fill a feature of the type {feature.type}.")
    pretrained = isinstance(getattr(feature, "encoder", None), layers.Pretrained)
    if getattr(feature.preprocessing, "tokenizer", None) == "hf_tokenizer" and not pretrained:
        raise UserError(f"{where}: 'hf_tokenizer' is supported only with a pretrained encoder.")

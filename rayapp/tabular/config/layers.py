"""The keys of encoders, the combiner and decoders."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from rayapp.recipe.section import Text
from rayapp.tabular.config.parts import Activation, Dropout, Layers, Part, Size

Reduction = Literal["sum", "mean", "avg", "max", "last", "concat"] | None


class Plain(Part):
    type: str


class Layer(Part):
    output_size: Size | None = None


class Stacked(Plain):
    """With fully connected layers."""

    num_fc_layers: Layers = 0
    output_size: Size = 256
    fc_layers: Annotated[list[Layer], Field(max_length=256)] | None = None
    activation: Activation = "relu"
    dropout: Dropout = 0.0

    @property
    def widths(self) -> list[int]:
        if self.fc_layers is None:
            return [self.output_size] * self.num_fc_layers
        return [layer.output_size or self.output_size for layer in self.fc_layers]


class Dense(Plain):
    num_layers: Layers = 1
    output_size: Size = 256
    activation: Activation = "relu"
    dropout: Dropout = 0.0


class LabelEmbedding(Plain):
    embedding_size: Size = 50
    dropout: Dropout = 0.0


class ItemEmbedding(Stacked):
    embedding_size: Size = 50
    output_size: Size = 10


class TokenEmbedding(Plain):
    embedding_size: Size = 256
    reduce_output: Reduction = "sum"
    dropout: Dropout = 0.0


class Filter(Part):
    filter_size: Annotated[int, Field(ge=1, le=256)] | None = None
    num_filters: Size | None = None


class ParallelCnn(Stacked):
    embedding_size: Size = 256
    num_filters: Size = 256
    filter_size: Annotated[int, Field(ge=1, le=256)] = 3
    num_conv_layers: Annotated[int, Field(ge=1, le=256)] | None = None
    conv_layers: Annotated[list[Filter], Field(min_length=1, max_length=256)] | None = None
    reduce_output: Reduction = "sum"
    num_fc_layers: Layers | None = None  # type: ignore[assignment]

    @property
    def widths(self) -> list[int]:
        return [512, 256] if self.num_fc_layers is None and self.fc_layers is None else super().widths

    @property
    def filters(self) -> list[tuple[int, int]]:
        """The tokens that each convolution spans, and its channels."""
        if listed := self.conv_layers:
            return [
                (one.filter_size or self.filter_size, one.num_filters or self.num_filters) for one in listed
            ]
        spans = [self.filter_size] * self.num_conv_layers if self.num_conv_layers else [2, 3, 4, 5]
        return [(span, self.num_filters) for span in spans]


class Recurrent(Stacked):
    embedding_size: Size = 256
    cell_type: Literal["rnn", "gru", "lstm"] = "rnn"
    state_size: Size = 256
    num_layers: Annotated[int, Field(ge=1, le=256)] = 1
    bidirectional: bool = False
    reduce_output: Reduction = "last"


class Pretrained(Plain):
    pretrained_model_name_or_path: Text
    trainable: bool = False
    reduce_output: Literal["cls_pooled", "sum", "mean", "avg", "max", "last", "concat"] | None = "sum"


class Decoder(Plain):
    num_fc_layers: Layers = 0
    fc_output_size: Size = 256
    fc_activation: Activation = "relu"
    fc_dropout: Dropout = 0.0


class Generator(Decoder):
    cell_type: Literal["rnn", "gru", "lstm"] = "gru"
    num_layers: Annotated[int, Field(ge=1, le=256)] = 1
    state_size: Size = 256


class Loss(Plain):
    weight: NonNegativeFloat = 1.0

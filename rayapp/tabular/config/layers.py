"""The settings of encoders, decoders and losses."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat

from rayapp.recipe.section import Text
from rayapp.tabular.config.section import ConfigSection

Size = Annotated[int, Field(ge=1, le=1 << 16)]
Count = Annotated[int, Field(ge=1, le=256)]
NumLayers = Annotated[int, Field(ge=0, le=256)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["relu", "leakyRelu", "elu", "gelu", "silu", "tanh", "sigmoid"] | None
Reduction = Literal["sum", "mean", "avg", "max", "last", "concat"] | None
CellType = Literal["rnn", "gru", "lstm"]


class FcLayers(NamedTuple):
    """The fully connected layers that a section asks for. Ludwig names their keys differently in each."""

    widths: Sequence[int] = ()
    activation: Activation = None
    dropout: float = 0.0


class Typed(ConfigSection):
    type: str

    def fc(self) -> FcLayers:
        return FcLayers()


class FcLayer(ConfigSection):
    output_size: Size | None = None


class FcSizes(Typed):
    num_fc_layers: NumLayers = 0
    output_size: Size = 256
    fc_layers: Annotated[list[FcLayer], Field(max_length=256)] | None = None

    def widths(self) -> list[int]:
        if self.fc_layers is None:
            return [self.output_size] * self.num_fc_layers
        return [layer.output_size or self.output_size for layer in self.fc_layers]


class FullyConnected(FcSizes):
    activation: Activation = "relu"
    dropout: Dropout = 0.0

    def fc(self) -> FcLayers:
        return FcLayers(self.widths(), self.activation, self.dropout)


class Dense(Typed):
    num_layers: NumLayers = 1
    output_size: Size = 256
    activation: Activation = "relu"
    dropout: Dropout = 0.0

    def fc(self) -> FcLayers:
        return FcLayers([self.output_size] * self.num_layers, self.activation, self.dropout)


class CategoryEmbedding(Typed):
    embedding_size: Size = 50
    dropout: Dropout = 0.0


class SetEmbedding(FullyConnected):
    embedding_size: Size = 50
    output_size: Size = 10
    reduce_output: ClassVar[Reduction] = "sum"


class TokenEmbedding(Typed):
    embedding_size: Size = 256
    reduce_output: Reduction = "sum"
    dropout: Dropout = 0.0


class ConvLayer(ConfigSection):
    filter_size: Count | None = None
    num_filters: Size | None = None


class ParallelCnn(FullyConnected):
    embedding_size: Size = 256
    num_filters: Size = 256
    filter_size: Count = 3
    num_conv_layers: Count | None = None
    conv_layers: Annotated[list[ConvLayer], Field(min_length=1, max_length=256)] | None = None
    reduce_output: Reduction = "sum"
    num_fc_layers: NumLayers | None = None  # type: ignore[assignment]

    def widths(self) -> list[int]:
        return [512, 256] if self.num_fc_layers is None and self.fc_layers is None else super().widths()

    def filters(self) -> list[tuple[int, int]]:
        """Each convolution's kernel size and number of channels."""
        sizes = [self.filter_size] * self.num_conv_layers if self.num_conv_layers else [2, 3, 4, 5]
        layers = self.conv_layers or [ConvLayer(filter_size=size) for size in sizes]
        return [(one.filter_size or self.filter_size, one.num_filters or self.num_filters) for one in layers]


class Rnn(FullyConnected):
    embedding_size: Size = 256
    cell_type: CellType = "rnn"
    state_size: Size = 256
    num_layers: Count = 1
    bidirectional: bool = False
    reduce_output: Reduction = "last"


class Pretrained(Typed):
    pretrained_model_name_or_path: Text
    trainable: bool = False
    reduce_output: Literal["cls_pooled", "sum", "mean", "avg", "max", "last", "concat"] | None = "sum"


class Decoder(Typed):
    num_fc_layers: NumLayers = 0
    fc_output_size: Size = 256
    fc_activation: Activation = "relu"
    fc_dropout: Dropout = 0.0

    def fc(self) -> FcLayers:
        return FcLayers([self.fc_output_size] * self.num_fc_layers, self.fc_activation, self.fc_dropout)


class Generator(Decoder):
    cell_type: CellType = "gru"
    num_layers: Count = 1
    state_size: Size = 256


class Loss(Typed):
    weight: NonNegativeFloat = 1.0

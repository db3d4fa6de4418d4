"""The whole network, and its weights as a file."""

from collections.abc import Iterable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rayapp.errors import UserError, brief
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.model.decoders import Decoded, decoder_for
from rayapp.tabular.model.encoders import encoder_for
from rayapp.tabular.model.layers import Stack
from rayapp.tabular.model_folder import ModelFolder


class Network(nn.Module):
    def __init__(self, config: Any, metadata: Metadata, pretrained_weights: bool) -> None:
        super().__init__()
        inputs, outputs, combiner = config.input_features, config.output_features, config.combiner
        self.encoders = {one.name: encoder_for(one, metadata[one.name], pretrained_weights) for one in inputs}
        self.input_features = _registered(self.encoders)
        width = sum(encoder.width for encoder in self.encoders.values())
        self.combiner = Stack(width, combiner.widths, combiner.activation, combiner.dropout)
        self.decoders = {
            one.name: decoder_for(one, metadata[one.name], self.combiner.width) for one in outputs
        }
        self.output_features = _registered(self.decoders)

    def forward(self, rows: Rows) -> dict[str, Decoded]:
        encoded = [encoder(rows.columns[name]) for name, encoder in self.encoders.items()]
        hidden = self.combiner(torch.cat(encoded, 1))
        return {name: decoder(hidden, rows.columns.get(name)) for name, decoder in self.decoders.items()}

    def save(self, folder: ModelFolder) -> None:
        for number, encoder in enumerate(self.encoders.values()):
            if save_outline := getattr(encoder, "save_outline", None):
                save_outline(folder.encoder(number))
        weights = {name: weight.detach().cpu().contiguous() for name, weight in self.named_parameters()}
        folder.write_weights(safetensors.torch.save(weights, {"format": "pt"}))

    def load(self, folder: ModelFolder) -> None:
        try:
            saved = safetensors.torch.load(folder.read_weights())
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {folder.weights}: {brief(error)}.") from None
        own = dict(self.named_parameters())
        if odd := _shapes(own.items()) ^ _shapes(saved.items()):
            name, shape = min(odd)
            raise UserError(
                f"{folder.weights} is of another model: only one of them has {name} of {list(shape)}."
            )
        for name, weight in own.items():
            weight.data.copy_(saved[name])


def load_network(folder: ModelFolder) -> Network:
    network = Network(folder.config(), folder.metadata(), pretrained_weights=False)
    network.load(folder)
    return network.eval()


def _registered(modules: dict[str, Any]) -> nn.ModuleDict:
    """A feature's name may hold dots, or be one of torch's own, such as `type`."""
    return nn.ModuleDict(
        {f"{number}_{name.replace('.', '_')}": modules[name] for number, name in enumerate(modules)}
    )


def _shapes(weights: Iterable[tuple[str, Tensor]]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(weight.shape)) for name, weight in weights}

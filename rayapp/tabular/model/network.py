"""The encoders, the combiner and the decoders as one module, which saves and loads its weights."""

from typing import Any

import safetensors.torch
import torch
from torch import nn

from rayapp.errors import UserError, brief
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.model.decoders import Decoder, DecoderOutput, GeneratorDecoder
from rayapp.tabular.model.encoders import build_encoder
from rayapp.tabular.model.layers import FcStack
from rayapp.tabular.model_folder import ModelFolder


class Network(nn.Module):
    def __init__(self, config: Any, metadata: Metadata, pretrained: bool) -> None:
        super().__init__()
        self.outputs, self.metadata, inputs = config.output_features, metadata, config.input_features
        self.encoders = {one.name: build_encoder(one, metadata[one.name], pretrained) for one in inputs}
        self.input_features = _module_dict(self.encoders)
        self.combine = config.combiner.build([encoder.width for encoder in self.encoders.values()])
        # The combiner's fully connected layers. Saved models have them under this name.
        self.combiner = FcStack(self.combine.width, config.combiner.fc())
        self.decoders: dict[str, Decoder] = {}
        for one in self.outputs:
            decoder = GeneratorDecoder if one.decoder.type == "generator" else Decoder
            self.decoders[one.name] = decoder(one, metadata[one.name], self.combiner.width)
        self.output_features = _module_dict(self.decoders)

    def forward(self, rows: Rows) -> dict[str, DecoderOutput]:
        encoded = [encoder(rows.columns[name]) for name, encoder in self.encoders.items()]
        hidden = self.combiner(self.combine(encoded))
        return {name: decoder(hidden, rows.columns.get(name)) for name, decoder in self.decoders.items()}

    @torch.no_grad()
    def predict(self, rows: Rows, batch_size: int) -> dict[str, DecoderOutput]:
        batches = list(map(self, rows.chunks(batch_size)))
        return {name: _concatenated([one[name] for one in batches]) for name in self.decoders}

    def save(self, folder: ModelFolder) -> None:
        for number, encoder in enumerate(self.encoders.values()):
            if save := getattr(encoder, "save_config_and_tokenizer", None):
                save(folder.encoder(number))
        weights = {name: weight.detach().cpu().contiguous() for name, weight in self.named_parameters()}
        folder.write_weights(safetensors.torch.save(weights, {"format": "pt"}))

    def load(self, folder: ModelFolder) -> None:
        try:
            saved = safetensors.torch.load(folder.read_weights())
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {folder.weights}: {brief(error)}.") from None
        own = dict(self.named_parameters())
        if unmatched := _shapes(own) ^ _shapes(saved):
            name, shape = min(unmatched)
            cause = f"only one of them has {name} of {list(shape)}"
            raise UserError(f"{folder.weights} is of another model: {cause}.")
        for name, weight in own.items():
            weight.data.copy_(saved[name])


def load_network(folder: ModelFolder) -> Network:
    network = Network(folder.config(), folder.metadata(), pretrained=False)
    network.load(folder)
    return network.eval()


def _concatenated(batches: list[DecoderOutput]) -> DecoderOutput:
    fields: Any = (None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))
    return DecoderOutput(*fields)


def _module_dict(modules: dict[str, Any]) -> nn.ModuleDict:
    """Number the keys, since a feature's name may hold dots or be an attribute of torch's, like `type`."""
    keys = (f"{number}_{name.replace('.', '_')}" for number, name in enumerate(modules))
    return nn.ModuleDict(dict(zip(keys, modules.values(), strict=True)))


def _shapes(weights: dict[str, Any]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(weight.shape)) for name, weight in weights.items()}

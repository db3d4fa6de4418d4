"""Hugging Face models, as the encoder of a text or as an llm. B: rows, T: tokens in the longest row."""

import tempfile
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel

from rayapp import storage
from rayapp.data.adapter_folders import adapter_config, base_of, full_model_location
from rayapp.errors import UserError
from rayapp.models.build import silence_transformers
from rayapp.models.config import context_length
from rayapp.models.inference import load_on_cpu
from rayapp.models.kernels import hub_kernels_allowed, without_hub_kernels
from rayapp.models.key_mapping import missing_message, unused_message
from rayapp.models.metadata import cannot_load
from rayapp.models.pretrained import load_pretrained, on_stderr
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.data.tokens import pretrained_tokenizer
from rayapp.tabular.model.layers import ArrayModule, Reduction
from rayapp.tabular.model_folder import ModelFolder


class PretrainedEncoder(ArrayModule):
    def __init__(self, settings: Any, metadata: dict[str, Any], with_weights: bool) -> None:
        super().__init__()
        self._name, self._trainable = settings.pretrained_model_name_or_path, settings.trainable
        cls_pooled = settings.reduce_output == "cls_pooled"
        model = load_bare_model(self._name, with_weights, needs_pooler=cls_pooled and not self._trainable)
        self._config, max_length = model.config, metadata["max_sequence_length"]
        if max_length > (context := context_length(self._config)[1] or max_length):
            raise UserError(
                f"{self._name} reads {context} tokens at most. Lower preprocessing.max_sequence_length."
            )
        self.transformer = model.get_encoder() if self._config.is_encoder_decoder else model
        self.transformer.requires_grad_(self._trainable)
        self._pooled = cls_pooled and getattr(model, "pooler", None) is not None
        self.reduction = Reduction(settings.reduce_output, self._config.hidden_size, max_length)
        self.width = self.reduction.width

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.transformer.train(mode and self._trainable)
        return self

    def forward(self, rows: Ragged) -> Tensor:
        ids_BT, mask_BT = rows.padded(getattr(self._config, "pad_token_id", None) or 0), rows.mask()
        output = self.transformer(input_ids=self.longs(ids_BT), attention_mask=self.longs(mask_BT))
        if self._pooled:
            return output.pooler_output
        return self.reduction(self.unpad(output.last_hidden_state, mask_BT), rows)

    def save_config_and_tokenizer(self, uri: str) -> None:
        """The weights are saved with the rest of the network."""
        with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
            self._config.save_pretrained(folder)
            pretrained_tokenizer(self._name).save_pretrained(folder)
            storage.upload_model(folder, uri)


def load_bare_model(name: str, with_weights: bool, needs_pooler: bool = False) -> Any:
    """Load a model without its head, from safetensors only and without running its code."""
    silence_transformers()
    if with_weights and (adapter := adapter_config(name)):
        from rayapp.models.adapters import merge_adapter

        if adapter.get("task_type") == "CAUSAL_LM" or base_of(name) == name:
            return load_pretrained(name, trust_remote_code=False).base_model
        return merge_adapter(load_bare_model(str(base_of(name)), True, needs_pooler), name)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    folder = storage.local_copy(full_model_location(name), with_weights)
    try:
        config = without_hub_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        with hub_kernels_allowed(False):
            if not with_weights:
                return AutoModel.from_config(config, **options)
            options |= {"use_safetensors": True, "use_kernels": False, "output_loading_info": True}
            model, report = AutoModel.from_pretrained(folder, config=config, **options)
    except Exception as error:  # The hub, the file system and each model class fail in their own ways.
        raise cannot_load(name, error) from None
    # A missing pooler starts from random weights, which only a trainable encoder can learn.
    optional = ("decoder.",) * config.is_encoder_decoder + ("pooler.",) * (not needs_pooler)
    if missing := [key for key in report["missing_keys"] if not key.startswith(optional)]:
        raise UserError(missing_message(name, model, missing, report["unexpected_keys"]))
    parts = tuple(f"{part}." for part in (model.base_model_prefix, *dict(model.named_children())))
    # Other unexpected weights belong to the head that is left out.
    if unused := [key for key in report["unexpected_keys"] if key.startswith(parts)]:
        on_stderr(unused_message(name, model, unused))
    return model


def load_llm(folder: ModelFolder, config: Any) -> Any:
    model = load_on_cpu(folder.llm_without_adapter(config), trust_remote_code=False)
    if not (config.adapter and config.trainer.type == "finetune"):
        return model
    from rayapp.models.adapters import merge_adapter

    return merge_adapter(model, folder.llm_weights)

"""A Hugging Face model as the encoder of a text. B: rows, T: tokens of the longest, H: width."""

import tempfile
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel

from rayapp import storage
from rayapp.data.adapter_folders import adapter_config, base_of, whole_model
from rayapp.data.tokenize.tokenizer import explain_load_failure
from rayapp.errors import UserError
from rayapp.models.build import silence_transformers
from rayapp.models.config import context_length
from rayapp.models.kernels import hub_kernels_allowed, without_hub_kernels
from rayapp.models.pretrained import load_pretrained, on_stderr
from rayapp.models.stored_names import missing_message, unused_message
from rayapp.tabular.data.rows import Ragged
from rayapp.tabular.data.tokens import pretrained_tokenizer
from rayapp.tabular.model.encoders import Encoder
from rayapp.tabular.model.layers import Reduction


class Pretrained(Encoder):
    def __init__(self, settings: Any, facts: dict[str, Any], with_weights: bool) -> None:
        super().__init__()
        self._name, self._trainable = settings.pretrained_model_name_or_path, settings.trainable
        whole = load_bare_model(
            self._name,
            with_weights,
            needs_pooler=settings.reduce_output == "cls_pooled" and not self._trainable,
        )
        self._config, longest = whole.config, facts["max_sequence_length"]
        if longest > (context := context_length(self._config)[1] or longest):
            raise UserError(
                f"{self._name} reads {context} tokens at most. Lower preprocessing.max_sequence_length."
            )
        self.transformer = whole.get_encoder() if self._config.is_encoder_decoder else whole
        self.transformer.requires_grad_(self._trainable)
        self._pooled = settings.reduce_output == "cls_pooled" and getattr(whole, "pooler", None) is not None
        self.reduction = Reduction(settings.reduce_output, self._config.hidden_size, longest)
        self.width = self.reduction.width

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.transformer.train(mode and self._trainable)
        return self

    def forward(self, rows: Ragged) -> Tensor:
        ids_BT, mask_BT = rows.padded(getattr(self._config, "pad_token_id", None) or 0), rows.mask()
        output = self.transformer(input_ids=self.whole(ids_BT), attention_mask=self.whole(mask_BT))
        if self._pooled:
            return output.pooler_output
        hidden_NH = output.last_hidden_state.flatten(0, 1).index_select(
            0, self.whole(np.flatnonzero(mask_BT))
        )
        return self.reduction(hidden_NH, rows)

    def save_outline(self, uri: str) -> None:
        """All but the weights, which are saved with the rest of the network."""
        with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
            self._config.save_pretrained(folder)
            pretrained_tokenizer(self._name).save_pretrained(folder)
            storage.upload_model(folder, uri)


def load_bare_model(name: str, with_weights: bool, needs_pooler: bool = False) -> Any:
    """From safetensors only, and without any code of its own. A pooler that it lacks is a new head."""
    silence_transformers()
    if with_weights and (adapter := adapter_config(name)):
        from rayapp.models.adapters import merge_adapter

        if adapter.get("task_type") == "CAUSAL_LM" or base_of(name) == name:
            return load_pretrained(name, trust_remote_code=False).base_model
        return merge_adapter(load_bare_model(str(base_of(name)), True, needs_pooler), name)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    folder = storage.local_copy(whole_model(name), with_weights)
    try:
        config = without_hub_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        with hub_kernels_allowed(False):
            if not with_weights:
                return AutoModel.from_config(config, **options)
            model, report = AutoModel.from_pretrained(
                folder,
                config=config,
                use_safetensors=True,
                use_kernels=False,
                output_loading_info=True,
                **options,
            )
    except Exception as error:  # The hub, the file system and each model class fail in their own ways.
        raise UserError(f"Cannot load the model {name}: {explain_load_failure(error)}") from None
    spared = ("decoder.",) * config.is_encoder_decoder + ("pooler.",) * (not needs_pooler)
    if missing := [key for key in report["missing_keys"] if not key.startswith(spared)]:
        raise UserError(missing_message(name, model, missing, report["unexpected_keys"]))
    parts = tuple(f"{part}." for part in (model.base_model_prefix, *dict(model.named_children())))
    if unused := [
        key for key in report["unexpected_keys"] if key.startswith(parts)
    ]:  # The rest is its old head.
        on_stderr(unused_message(name, model, unused))
    return model

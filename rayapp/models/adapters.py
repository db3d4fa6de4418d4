"""Merges a stored peft adapter, of any kind, into its base model."""

import copy
import re
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_file
from rayapp.errors import UserError, brief
from rayapp.models.build import create
from rayapp.models.config import use_causal_class
from rayapp.models.logits import logits_agree, sample_logits
from rayapp.models.metadata import adapter_shapes
from rayapp.recipe import Model

# With resized embeddings, peft stores some of what it trains under several names.
_DUPLICATE_KEY = re.compile(r"\.(modules_to_save|original_module|lm_head\.token_adapter)\.")


def merge_adapter(model: Any, location: str) -> Any:
    """Returns the merged model. A multimodal model's adapter may be for its language model only."""
    names, config = adapter_shapes(location), copy.deepcopy(model.config)
    use_causal_class(config)
    if config.architectures == model.config.architectures or any("language_model" in key for key in names):
        return _merge(model, location)
    language = create(config, Model(pretrained=location), "meta")
    decoder = model.get_decoder()  # Llama 4's has the head too.
    language.model, language.lm_head = getattr(decoder, "model", decoder), model.get_output_embeddings()
    model.set_output_embeddings(_merge(language, location).lm_head)
    return model


def _merge(model: Any, location: str) -> Any:
    """Refuses an adapter that lacks weights, has unused ones, or changes the logits when merged."""
    folder = storage.local_copy(str(find_file(location, ADAPTER_WEIGHTS)).rpartition("/")[0])
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            adapted, targets_stacks = _add_blank_adapter(model, folder)
            _require_fit(adapted, adapted.load_adapter(folder, "default", torch_device="cpu"), targets_stacks)
            _untie_if_adapted(model)
            expected = sample_logits(model)
            merged = adapted.merge_and_unload(safe_merge=True)
            if not logits_agree(expected, sample_logits(merged), half_precision=model.dtype != torch.float32):
                raise ValueError("merged, it gives other logits")
    except Exception as error:  # Each of peft's methods fails in its own way.
        raise UserError(f"Cannot merge the adapter {location} into its base: {brief(error)}") from None
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_(True).eval()


def _add_blank_adapter(model: Any, folder: str) -> tuple[Any, bool]:
    """Returns the peft model, and whether the adapter's config targets stacks of experts."""
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        targets_stacks = bool(getattr(config, "target_parameters", None))
        kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
        return kind(model, config), targets_stacks
    except (KeyError, TypeError) as error:
        raise ValueError(f"{ADAPTER_CONFIG} has a value that peft does not take: {error}") from None


def _require_fit(adapted: Any, report: Any, targets_stacks: bool) -> None:
    # From the names of the other layers, peft may infer adapters for experts that never had any.
    stacks = [name for name, layer in adapted.named_modules() if isinstance(layer, ParamWrapper)]
    inferred = {f"{name}.lora_{part}.default.weight" for name in stacks for part in "AB"}
    missing = set(report.missing_keys)
    if missing and (targets_stacks or missing != inferred):
        raise ValueError(f"it lacks {min(missing)}")
    if unused := [key for key in report.unexpected_keys if not _DUPLICATE_KEY.search(key)]:
        raise ValueError(f"the base has no place for {min(unused)}")


def _untie_if_adapted(model: Any) -> None:
    """Unties the head from the embeddings, so that merging into one leaves the other unchanged."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and any(isinstance(one, BaseTunerLayer) for one in (embeddings, head)):
        plain = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        if type(plain) is torch.nn.Linear:
            plain.weight = torch.nn.Parameter(plain.weight.clone())

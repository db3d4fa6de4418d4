"""Merging somebody's stored peft adapter into its base."""

import copy
import re
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, file_of
from rayapp.errors import UserError, brief
from rayapp.models.access import adapter_shapes
from rayapp.models.build import create
from rayapp.models.checking import logits_agree, sample_logits
from rayapp.models.config import use_causal_class
from rayapp.recipe import Model

# With resized embeddings, peft stores some of what it trains under several names.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module|lm_head\.token_adapter)\.")


def merge_adapter(model: Any, location: str) -> Any:
    """Also one that was made for the language model alone, of a model with a tower."""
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
    """All of the adapter must fit the model, and none of it may be left as peft drew it."""
    folder = storage.local_copy(str(file_of(location, ADAPTER_WEIGHTS)).rpartition("/")[0])
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            adapted, names_stacks = _with_blank_adapter(model, folder)
            _require_fit(adapted, adapted.load_adapter(folder, "default", torch_device="cpu"), names_stacks)
            _untie_if_adapted(model)
            expected = sample_logits(model)
            merged = adapted.merge_and_unload(safe_merge=True)
            if not logits_agree(expected, sample_logits(merged), halved=model.dtype != torch.float32):
                raise ValueError("merged, it gives other logits")
    except Exception as error:  # Each of peft's methods fails in its own way.
        raise UserError(f"Cannot merge the adapter {location} into its base: {brief(error)}") from None
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_(True).eval()


def _with_blank_adapter(model: Any, folder: str) -> tuple[Any, bool]:
    """With whether its config names stacks of experts."""
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        names_stacks = bool(getattr(config, "target_parameters", None))
        kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
        return kind(model, config), names_stacks
    except (KeyError, TypeError) as error:
        raise ValueError(f"{ADAPTER_CONFIG} has a value that peft does not take: {error}") from None


def _require_fit(adapted: Any, report: Any, names_stacks: bool) -> None:
    # From the names of the other layers, peft may infer adapters for experts that never had any.
    stacks = [name for name, layer in adapted.named_modules() if isinstance(layer, ParamWrapper)]
    inferred = {f"{name}.lora_{part}.default.weight" for name in stacks for part in "AB"}
    missing = set(report.missing_keys)
    if missing and (names_stacks or missing != inferred):
        raise ValueError(f"it lacks {min(missing)}")
    if unused := [key for key in report.unexpected_keys if not _SPARE_COPY.search(key)]:
        raise ValueError(f"the base has no place for {min(unused)}")


def _untie_if_adapted(model: Any) -> None:
    """What is merged into the embeddings must not change a head that shares them, nor the other way round."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and any(isinstance(one, BaseTunerLayer) for one in (embeddings, head)):
        plain = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        if type(plain) is torch.nn.Linear:
            plain.weight = torch.nn.Parameter(plain.weight.clone())

"""Keeps transformers from fetching compiled kernels from the hub, unless remote code is trusted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from rayapp.errors import UserError
from rayapp.models.patching import patched
from rayapp.recipe.model import TORCH_ATTENTIONS

_LOCAL_ATTENTIONS = (None, *TORCH_ATTENTIONS)
_LOCAL_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")
_DEQUANTIZABLE = ("mxfp4", "fp8")
# transformers calls the second to learn whether flash attention is available, as when it imports GPT-Neo.
_FETCHERS = ("transformers.integrations.hub_kernels.get_kernel_hub", "kernels.get_kernel")


def without_hub_kernels(config: Any) -> Any:
    """Removes a stored config's requests for hub kernels. torch then computes the same function."""
    if config._attn_implementation not in _LOCAL_ATTENTIONS:
        config._attn_implementation = None
    if config._experts_implementation not in _LOCAL_EXPERTS:
        config._experts_implementation = None
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") in _DEQUANTIZABLE:
        quantization["dequantize"] = True
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            without_hub_kernels(part)
    return config


@contextmanager
def hub_kernels_allowed(trust_remote_code: bool) -> Iterator[None]:
    """Wraps the creation of a model. Some, such as RWKV, fetch a kernel whatever `use_kernels` says."""
    with ExitStack() as patches:
        for fetcher in () if trust_remote_code else _FETCHERS:
            patches.enter_context(patched(fetcher, _refuse))
        yield


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise UserError(f"it would fetch and run the kernel {name} from the hub, which needs trust_remote_code")

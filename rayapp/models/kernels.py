"""transformers fetches compiled kernels from the hub and runs them. That is remote code like any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from rayapp.errors import UserError

_LOCAL_ATTENTIONS = (None, "sdpa", "eager", "flex_attention")
_LOCAL_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")
_DEQUANTIZABLE = ("mxfp4", "fp8")


def without_hub_kernels(config: Any) -> Any:
    """Drops a stored config's wishes for them. The same function is then computed by torch."""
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
    """Around making a model: some ask for a kernel whatever `use_kernels` says, as RWKV does."""
    from transformers.integrations import hub_kernels

    fetch = hub_kernels.get_kernel_hub
    if not trust_remote_code:
        hub_kernels.get_kernel_hub = _refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = fetch


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise UserError(f"it would fetch and run the kernel {name} from the hub, which needs trust_remote_code")

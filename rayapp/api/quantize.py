"""`quantize`: write a copy of a model with weights of 8 or 4 bits."""

import os
from collections.abc import Sequence

from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, listed
from rayapp.pipeline.quantize import Quantized, quantize_model


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    bits: int = 8,
    group_size: int | None = None,
    calibration: Paths = (),
    calibration_tokens: int | None = None,
    skip: Sequence[str] = (),
    text: Paths = (),
    overwrite: bool = False,
    local: bool = False,
    trust_remote_code: bool = False,
) -> Quantized:
    """Stores the attention and MLP projections in 8 or 4 `bits`, except those that `skip` names.

    `group_size` weights share a scale: by default 32, and with 0 a whole output channel. With `calibration`,
    files of text or conversations, GPTQ chooses the rounding.

    It works in this process. Only the perplexity of `text` is measured on Ray, unless `local`.
    """
    options = {"bits": bits, "group_size": group_size, "calibration": listed(calibration), "skip": skip}
    options |= {} if calibration_tokens is None else {"calibration_tokens": calibration_tokens}
    with command() as progress:
        paths = os.fspath(model), os.fspath(output)
        return quantize_model(*paths, options, listed(text), overwrite, local, trust_remote_code, progress)

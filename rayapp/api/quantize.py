"""`quantize`: write a copy of a model with int8 weights."""

import os
from collections.abc import Sequence

from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, listed
from rayapp.pipeline.quantize import Quantized, quantize_model


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    skip: Sequence[str] = (),
    text: Paths = (),
    overwrite: bool = False,
    local: bool = False,
    trust_remote_code: bool = False,
) -> Quantized:
    """Stores the attention and MLP projections as int8, except those that `skip` names.

    It works in this process. Only the perplexity of `text` is measured on Ray, unless `local`.
    """
    with command() as progress:
        paths = os.fspath(model), os.fspath(output)
        return quantize_model(*paths, skip, listed(text), overwrite, local, trust_remote_code, progress)

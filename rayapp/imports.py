"""Importing large libraries faster, and without their noise."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses the collector, which would scan the million lasting objects of Ray or torch again and again."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # Frozen garbage is never freed, so not on every call.
            gc.freeze()
        if was_enabled:
            gc.enable()


def hide_torchao_warnings() -> None:
    """transformers imports torchao if it is installed, which then complains of kernels that rayapp never uses."""
    logging.getLogger("torchao").addFilter(lambda record: record.levelno > logging.WARNING)
    logging.getLogger("torch.utils._pytree").addFilter(
        lambda record: "is an Enum subclass" not in record.getMessage()
    )

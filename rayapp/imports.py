"""Importing large libraries faster."""

import gc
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

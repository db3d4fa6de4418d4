"""Temporary changes to other libraries, where they offer no hook or argument."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ModuleView:
    """A module with some attributes replaced, for a function of transformers that reads them."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        self._module = module
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def patched(target: str, value: object) -> Iterator[None]:
    """Replaces the attribute of a module or class that has the dotted name `target`."""
    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = vars(owner)[name]  # `getattr` would unwrap a staticmethod.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def environment_flag(name: str, value: str = "true") -> Iterator[None]:
    """Sets an environment variable, for the time of the block."""
    original, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if original is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = original

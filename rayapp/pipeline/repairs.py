"""Running a verb again after it has met a damaged file of tokens, which is then rebuilt."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from rayapp import storage
from rayapp.data.shards.blocks import DamagedTokens
from rayapp.reporting.text import printable
from rayapp.runs.start import Start

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

damaged_files: ContextVar[frozenset[str]] = ContextVar("damaged_files", default=frozenset())
"""Names of the damaged files in the shards' folder. They count as absent, and stay until a rebuilt file replaces them."""


def repairing(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a verb that can resume. Damage to a rebuilt file is an error, unless training has saved since."""

    @functools.wraps(verb)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        token = damaged_files.set(frozenset())
        try:
            while True:
                try:
                    return verb(*arguments, **options)
                except DamagedTokens as error:
                    if (name := error.uri.rpartition("/")[2]) in damaged_files.get():
                        raise
                    damaged_files.set(damaged_files.get() | {name})
                    print(printable(f"{error.finding} Rebuilding it."), file=sys.stderr)
                    if name.endswith(".order"):  # Its name is not known until the order is opened.
                        storage.remove(error.uri)
        finally:
            damaged_files.reset(token)

    return run


@contextmanager
def forgetting_repairs_once_saved(start: Start) -> Iterator[None]:
    """Wraps training. If it has saved, what was rebuilt has served, so damage is new and may be repaired too."""
    try:
        yield
    except DamagedTokens:
        if (newest := start.run.checkpoints().newest()) and newest.step > start.taken:
            damaged_files.set(frozenset())
        raise

"""What every public verb runs inside: its progress output, and storage errors turned into UserError."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rayapp import storage
from rayapp.errors import Stopped, UserError, brief
from rayapp.pipeline.scratch import scratch_scope
from rayapp.reporting.progress import Progress


@contextmanager
def command() -> Iterator[Progress]:
    with storage_errors_explained(), scratch_scope(), Progress(sys.stdout) as progress:
        yield progress


@contextmanager
def storage_errors_explained() -> Iterator[None]:
    """A folder that is read-only, full or gone is for the user to mend."""
    try:
        yield
    except (BrokenPipeError, UserError, Stopped):
        raise
    except Exception as error:
        full = storage.is_full(error)
        if not (full or isinstance(error, OSError)):
            raise
        remedy = " Make room and run the same command again: what was complete is intact." * full
        raise UserError(f"Cannot use the storage: {brief(error).rstrip('.')}.{remedy}") from error

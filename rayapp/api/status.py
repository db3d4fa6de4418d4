"""`rayapp.status`."""

import os

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.status import DEFAULT_STORAGE, StatusReader
from rayapp.runs.status import Status


def status(folder: str | os.PathLike[str] = DEFAULT_STORAGE) -> Status | list[Status]:
    """How a run, a sweep or a trial is doing, or for a storage a list of all in it. It only reads."""
    with storage_errors_explained():
        return StatusReader(os.fspath(folder)).read()

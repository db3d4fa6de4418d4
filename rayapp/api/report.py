"""`report`: one HTML page about runs or sweeps."""

import logging
import os

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.report import report_on
from rayapp.reporting.text import printable


def report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> str:
    """Write a self-contained HTML page about runs, sweeps or whole storages, and return its path.

    It goes to `output`, or else to report.html: in the folder if only one is named, and otherwise here.
    """
    with storage_errors_explained():
        names = [os.fspath(run) for run in runs]
        return report_on(names, None if output is None else os.fspath(output), _warn)


def _warn(message: str) -> None:
    logging.getLogger("rayapp").warning("Warning: %s", printable(message))

"""`report`: one HTML page about runs or sweeps."""

import os

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.report import find_folders, write_report


def report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> str:
    """Write a self-contained HTML page about the folders of runs or sweeps, and return its path.

    It goes to `output`, or else to report.html: in the folder if there is one, and otherwise here.
    """
    with storage_errors_explained():
        folders = find_folders([os.fspath(run) for run in runs])
        return write_report(folders, None if output is None else os.fspath(output))

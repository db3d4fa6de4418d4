"""`report`: one page about runs or sweeps."""

import os

from rayapp import storage
from rayapp.errors import UserError
from rayapp.pipeline.inputs import storage_faults_explained
from rayapp.runs.folder import RunFolder
from rayapp.sweeps.ledger import Ledger

MAX_FOLDERS = 200


def report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> str:
    """Write a self-contained HTML page about the folders of runs or sweeps, and return its path.

    It goes to `output`, or else to report.html: in the folder if there is one, and otherwise here.
    """
    if not 0 < len(runs) <= MAX_FOLDERS:
        raise UserError(f"A report takes 1 to {MAX_FOLDERS} runs or sweeps, not {len(runs):,}.")
    with storage_faults_explained():
        folders = list(dict.fromkeys(_locate(os.fspath(name)) for name in runs))
        default = folders[0].path("report.html") if len(folders) == 1 else "report.html"
        uri = storage.lasting(default if output is None else os.fspath(output))
        if not uri.lower().endswith((".html", ".htm")):
            raise UserError(f"The output is a page, so its name ends in .html, unlike {output}.")
        from rayapp.reporting.page import page  # matplotlib takes a second.

        sweeps = [ledger for ledger in map(Ledger, folders) if ledger.exists()]
        trained = [folder for folder in folders if storage.exists(folder.path("run.json"))]
        storage.write_bytes(uri, page(trained, sweeps).encode())
    return uri


def _locate(name: str) -> RunFolder:
    for uri in dict.fromkeys(place(name).rstrip("/") for place in (storage.absolute, storage.lasting)):
        if storage.exists(storage.join(uri, "trial.json")):
            return RunFolder(uri, sweep=RunFolder(uri.rsplit("/", 2)[0]))
        if any(storage.exists(storage.join(uri, file)) for file in ("run.json", "sweep.json")):
            return RunFolder(uri)
    raise UserError(f"{name} is not the folder of a run or a sweep, such as runs/NAME.")

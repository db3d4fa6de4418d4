"""Find the folders that a report is about, and write its page."""

from rayapp import storage
from rayapp.errors import UserError
from rayapp.pipeline.stages import scores_of
from rayapp.runs.folder import RunFolder
from rayapp.sweeps.folder import SweepFolder

MAX_FOLDERS = 200


def find_folders(names: list[str]) -> list[RunFolder]:
    if not 0 < len(names) <= MAX_FOLDERS:
        raise UserError(f"A report takes 1 to {MAX_FOLDERS} runs or sweeps, not {len(names):,}.")
    return list(dict.fromkeys(map(_find_folder, names)))


def write_report(folders: list[RunFolder], output: str | None = None) -> str:
    default = folders[0].path("report.html") if len(folders) == 1 else "report.html"
    uri = storage.lasting(default if output is None else output)
    if not uri.lower().endswith((".html", ".htm")):
        raise UserError(f"The output is a page, so its name ends in .html, unlike {output}.")
    from rayapp.reporting.page import render_page  # Importing matplotlib takes a second.

    sweeps = [sweep for sweep in map(SweepFolder, folders) if sweep.exists()]
    runs = [folder for folder in folders if storage.exists(folder.path("run.json"))]
    storage.write_bytes(uri, render_page(runs, sweeps, list(map(scores_of, runs))).encode())
    return uri


def _find_folder(name: str) -> RunFolder:
    for uri in dict.fromkeys(place(name).rstrip("/") for place in (storage.absolute, storage.lasting)):
        if storage.exists(storage.join(uri, "trial.json")):
            return RunFolder(uri, sweep=RunFolder(uri.rsplit("/", 2)[0]))
        if any(storage.exists(storage.join(uri, file)) for file in ("run.json", "sweep.json")):
            return RunFolder(uri)
    raise UserError(f"{name} is not the folder of a run or a sweep, such as runs/NAME.")

"""Find the folders that a report is about, read them, and write its page."""

import itertools
from collections import Counter
from collections.abc import Callable, Container

from rayapp import storage
from rayapp.errors import UserError
from rayapp.pipeline.stages import scores_of
from rayapp.reporting.curves import points_for
from rayapp.reporting.differences import tokenizer_warning
from rayapp.reporting.history import History
from rayapp.runs.folder import RunFolder
from rayapp.sweeps.folder import SweepFolder
from rayapp.sweeps.results import ranked

MAX_FOLDERS = 200
_TRIALS_DRAWN = 40


def report_on(names: list[str], output: str | None, warn: Callable[[str], None]) -> str:
    """Each name is the folder of a run, a sweep or a trial, or a storage that holds some."""
    found = dict(map(_find_folders, names))
    folders = list(dict.fromkeys(itertools.chain(*found.values())))
    if not 0 < len(folders) <= MAX_FOLDERS:
        remedy = " Name fewer, for example with a pattern such as runs/lr-*." * bool(folders)
        raise UserError(f"A report takes 1 to {MAX_FOLDERS} runs or sweeps, not {len(folders):,}.{remedy}")
    default = storage.join(*found, "report.html") if len(found) == 1 else "report.html"
    unnamed = [folder for folder in folders if folder.uri not in found]
    return write_report(folders, default if output is None else output, warn, optional=unnamed)


def write_report(
    folders: list[RunFolder],
    output: str | None = None,
    warn: Callable[[str], None] = lambda _: None,
    optional: Container[RunFolder] = (),
) -> str:
    """An `optional` folder that cannot be read is left out, with a warning."""
    uri = storage.lasting(folders[0].path("report.html") if output is None else output)
    if not uri.lower().endswith((".html", ".htm")):
        raise UserError(f"The output is a page, so its name ends in .html, unlike {output}.")
    from rayapp.reporting.page import render_page  # Importing matplotlib takes a second.

    names = Counter(folder.name for folder in folders)
    runs, scores, sweeps, warnings = [], [], {}, []
    for folder in folders:
        try:
            if (sweep := SweepFolder(folder)).exists():
                sweeps[sweep] = _best_trials(sweep)
            if storage.exists(folder.path("run.json")):
                label, own = folder.name if names[folder.name] == 1 else folder.uri, scores_of(folder)
                runs.append(History(folder, label, points_for(len(folders))))
                scores.append(own)
        except UserError as error:
            if folder not in optional or (folder is folders[-1] and not (runs or sweeps)):
                raise
            warnings.append(f"{folder.name} is left out. {error}")
    if not (runs or sweeps):
        raise UserError(f"{folders[0].uri} has not begun to train, so there is nothing to report.")
    warnings += filter(None, [tokenizer_warning([*runs, *itertools.chain(*sweeps.values())])])
    for warning in warnings:
        warn(warning)
    storage.write_bytes(uri, render_page(runs, scores, sweeps, warnings).encode())
    return uri


def _best_trials(sweep: SweepFolder) -> list[History]:
    sweep.frozen()  # Raises if it is damaged.
    started = (
        run for run in map(sweep.run_of, ranked(sweep.trials())) if storage.exists(run.path("run.json"))
    )
    drawn = list(itertools.islice(started, _TRIALS_DRAWN))
    return [History(run, run.name, points_for(len(drawn))) for run in drawn]


def _find_folders(name: str) -> tuple[str, list[RunFolder]]:
    """The place that a name stands for, and the runs and sweeps there."""
    for uri in dict.fromkeys(place(name).rstrip("/") for place in (storage.absolute, storage.lasting)):
        if folder := _folder_at(uri):
            return uri, [folder]
        inside = (_folder_at(storage.join(uri, child)) for child in storage.list_names(uri))
        if folders := list(filter(None, inside)):
            return uri, folders
    raise UserError(f"{name} is not the folder of a run or a sweep, such as runs/NAME, and holds none.")


def _folder_at(uri: str) -> RunFolder | None:
    if storage.exists(storage.join(uri, "trial.json")):
        return RunFolder(uri, sweep=RunFolder(uri.rsplit("/", 2)[0]))
    if any(storage.exists(storage.join(uri, file)) for file in ("run.json", "sweep.json")):
        return RunFolder(uri)
    return None

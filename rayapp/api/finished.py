"""Checking and repairing what a finished run has left: its model folders, summary and metrics."""

from rayapp import storage
from rayapp.errors import Damaged
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.exports import check_export
from rayapp.runs.folder import RunFolder
from rayapp.runs.metrics import merge_metrics, metrics_faults
from rayapp.runs.start import Start


def check_exports(run: RunFolder, recipe: Recipe, progress: Progress) -> None:
    for folder in run.exports(recipe):
        for name in check_export(folder):
            progress.note(f"Warning: {storage.join(folder, name)} has been edited since rayapp wrote it.")


def must_export_again(start: Start, recipe: Recipe, progress: Progress) -> bool:
    try:
        check_exports(start.run, recipe, progress)
    except Damaged as error:
        if not start.checkpoint:
            remedy = "The last checkpoint has been deleted, so it cannot be exported again."
            raise Damaged(error.uri, error.cause, f"{remedy} {error.remedy or 'Restore it.'}") from None
        progress.note(f"{error.finding} Exporting it again from the checkpoint of step {start.taken:,}.")
        return True
    return False


def set_damaged_exports_aside(run: RunFolder, recipe: Recipe, progress: Progress) -> None:
    """They are kept, since they may have been changed on purpose."""
    for folder in filter(storage.exists, run.exports(recipe)):
        try:
            check_export(folder)
        except Damaged:
            storage.move_folder(folder, f"{folder}.damaged")
            progress.note(f"What was left of it is in {folder}.damaged, which may be deleted.")


def forget_damaged_summary(run: RunFolder, progress: Progress) -> None:
    try:
        run.result()
    except Damaged as error:
        if not run.checkpoints().newest():
            raise Damaged(
                error.uri, error.cause, "Restore it, or choose another name to start afresh."
            ) from None
        progress.note(f"{error.finding} Making it again from the last checkpoint.")
        storage.remove(error.uri)


def repair_metrics(run: RunFolder, steps: int, progress: Progress) -> None:
    if faults := metrics_faults(run, steps, finished=True):
        merge_metrics(run, steps)
        for fault in faults:
            progress.note(f"{fault.finding} It has been rebuilt from the other copy.")

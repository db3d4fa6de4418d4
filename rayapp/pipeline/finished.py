"""Checking and repairing what a finished run has left: its model folders, summary and metrics."""

from rayapp import storage
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import Damaged
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.changes import changes
from rayapp.runs.checkpoints import MARKER
from rayapp.runs.exports import check_export, edited_message
from rayapp.runs.folder import RunFolder, without_last_checkpoint
from rayapp.runs.metrics import merge_metrics, metrics_faults
from rayapp.runs.segments import Segments
from rayapp.runs.start import Start


def check_exports(run: RunFolder, recipe: Recipe, progress: Progress) -> None:
    for folder in run.exports(recipe):
        for name in check_export(folder):
            progress.note(f"Warning: {edited_message(folder, name)}")


def must_export_again(start: Start, recipe: Recipe, progress: Progress) -> bool:
    try:
        check_exports(start.run, recipe, progress)
    except Damaged as error:
        if not start.checkpoint:
            raise without_last_checkpoint(error) from None
        progress.note(f"{error.finding} Exporting it again from the checkpoint of step {start.taken:,}.")
        return True
    return False


def set_changed_exports_aside(run: RunFolder, recipe: Recipe, progress: Progress) -> None:
    """Back up edited or damaged exports before they are overwritten. The change may have been on purpose."""
    for folder in filter(storage.exists, run.exports(recipe)):
        try:
            edited = check_export(folder)
        except Damaged:
            if run.result():  # Otherwise its writing was cut short.
                storage.move_folder(folder, f"{folder}.damaged")
                progress.note(f"What was left of it is in {folder}.damaged, which may be deleted.")
            continue
        for name in edited:
            file, copy = storage.join(folder, name), storage.join(f"{folder}.edited", name)
            storage.write_bytes(copy, storage.read_bytes(file))
            progress.note(f"Warning: {file} will be written again. Your edit of it is kept as {copy}.")


def require_harmless_restart(run: RunFolder, recipe: Recipe, corpus: Corpus) -> None:
    """Refuse to restart a run that has lost its checkpoints if its input has changed since."""
    lost = run.checkpoints().unfinished()
    # A run that was killed during its first save has one segment of metrics.
    if not (lost and (Segments(run).count > 1 or storage.exists(run.path("model")))):
        return
    frozen = run.frozen()
    if not changes(frozen.recipe, recipe) and frozen.corpus.sources != corpus.sources:
        raise Damaged(
            storage.join(lost[0].uri, MARKER),
            "",
            "There is no other checkpoint, and the input no longer gives the shards that the run began with. "
            f"Restore it, or delete {run.path('checkpoints')} to start afresh.",
        )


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

"""Record how a job is doing and how it ends, for `rayapp status` and in its log."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from rayapp import storage
from rayapp.errors import Stopped, UserError, brief
from rayapp.pipeline.signals import interrupt_on_sigterm
from rayapp.reporting.progress import Progress
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.runs.status import RUN_FILE, SWEEP_FILE
from rayapp.runs.status_tracker import StatusTracker
from rayapp.runs.status_writer import StatusWriter

_INTERRUPTS = KeyboardInterrupt, SystemExit  # Ray answers SIGTERM with the second.


@contextmanager
def recording_run(start: Start, lease: Lease, progress: Progress) -> Iterator[None]:
    """Enter once the recipe is known to be one that may continue the run."""
    finished = storage.exists(start.run.path("summary.json"))
    with closing(StatusWriter(lease.claim)) as writer:
        try:
            with _recording(writer, start.run.path(RUN_FILE), start.taken, finished, progress):
                yield
        except _INTERRUPTS:
            progress.note(f"Stopped. With the same command, {progress.status.resume_point()}.")
            raise


class SweepRecording(ExitStack):
    """Records nothing before `begin`, so that a refused recipe leaves the status as it is."""

    def __init__(self, lease: Lease, progress: Progress) -> None:
        super().__init__()
        self._folder, self._progress = lease.claim.run, progress
        self.writer = self.enter_context(closing(StatusWriter(lease.claim)))

    def begin(self) -> None:
        finished = storage.exists(self._folder.path("best.yaml"))
        self.enter_context(
            _recording(self.writer, self._folder.path(SWEEP_FILE), 0, finished, self._progress)
        )


@contextmanager
def _recording(
    writer: StatusWriter, uri: str, taken: int, finished: bool, progress: Progress
) -> Iterator[None]:
    """What is `finished` keeps its status if the job gives up before it has changed anything."""
    status = progress.status = writer.track(uri, taken)
    progress.on_stopping = writer.write_soon
    try:
        with interrupt_on_sigterm():
            yield
    except BaseException as error:
        if finished and not status.began_training:
            writer.restore(uri, status.previous)
        elif isinstance(error, (Stopped, *_INTERRUPTS)):
            status.end("stopped")
        elif isinstance(error, UserError):
            status.end("failed", str(error))
        else:
            status.end("failed", f"{type(error).__name__}: {brief(error)}")
        raise
    else:
        status.end("finished")
    finally:
        progress.status = StatusTracker(status.saved)  # Later notes are not the record's.

"""Folders that last until the command ends, such as the model that is made of a checkpoint."""

import atexit
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

from rayapp import storage
from rayapp.runs.folder import RunFolder


class Scratch:
    def __init__(self) -> None:
        self.models: dict[str, str] = {}
        """The folder for each name. A name keeps its meaning during a command, even if its run goes on."""
        self._runs: dict[str, RunFolder] = {}
        self._cleanup = ExitStack()

    def folder_for(self, run: RunFolder) -> str:
        """A new local folder. It is inside the run if possible: /tmp may be small, and other nodes cannot see it."""
        if storage.is_local(run.uri):
            with suppress(OSError):  # The run may be read-only.
                return self._new_folder(run.uri)
        self._runs[folder := self._new_folder(None)] = run
        return folder

    def for_all_nodes(self, location: str) -> str:
        """Uploads a folder that was made for a run in a bucket. Any other location stays as it is."""
        if not (run := self._runs.get(location)) or storage.is_local(run.uri):
            return location
        if location not in self.models:
            self.models[location] = self._cleanup.enter_context(storage.scratch_folder(run.uri))
            storage.upload_folder(location, self.models[location])
        return self.models[location]

    def remove(self) -> None:
        with suppress(OSError):  # What is left behind harms nothing.
            self._cleanup.close()

    def _new_folder(self, inside: str | None) -> str:
        folder = tempfile.TemporaryDirectory(".partial", ".rayapp-", inside, ignore_cleanup_errors=True)
        return self._cleanup.enter_context(folder)


_current: ContextVar[Scratch | None] = ContextVar("scratch", default=None)


@contextmanager
def scratch_scope() -> Iterator[Scratch]:
    token = _current.set(scratch := Scratch())
    try:
        yield scratch
    finally:
        _current.reset(token)
        scratch.remove()


def current_scratch() -> Scratch:
    """That of the running command. Outside of one, the folders last as long as the process."""
    if not (scratch := _current.get()):
        atexit.register((scratch := Scratch()).remove)
    return scratch

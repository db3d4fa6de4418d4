"""TensorBoard event files in the run folder."""

import os
import shutil
import tempfile
import time

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from rayapp import storage
from rayapp.runs.events import StepDone
from rayapp.runs.scalars import scalars

_FLUSH_SECONDS = 10


class TensorBoard:
    def __init__(self, uri: str, taken: int) -> None:
        self._uri = uri
        self._folder = uri if storage.is_local(uri) else tempfile.mkdtemp(prefix="rayapp-")
        os.makedirs(self._folder, exist_ok=True)
        # Not SummaryWriter: its thread dies on a full disk, and training would wait for it forever.
        self._writer = EventsWriter(os.path.join(self._folder, "events"), f".{taken}")
        self._flushed_at = time.monotonic()
        # Steps that an interrupted attempt logged after its last checkpoint are hidden.
        self._write(taken + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, done: StepDone) -> None:
        self.add_scalars(done.step, scalars(done))

    def add_scalars(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self._write(step, summary=Summary(value=values))

    def flush(self) -> None:
        self._writer.flush()
        if self._folder != self._uri:
            storage.upload_folder(self._folder, self._uri)

    def close(self) -> None:
        self._writer.close()
        if self._folder != self._uri:
            shutil.rmtree(self._folder)

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self._flushed_at = time.monotonic()
            self._writer.flush()

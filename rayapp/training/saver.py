"""Checkpoints that are written while training goes on."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch
from torch import Tensor

from rayapp import storage
from rayapp.errors import UserError
from rayapp.models.state_dict import local
from rayapp.runs.checkpoints import Checkpoints
from rayapp.threads import in_background
from rayapp.training.checkpoints import Layout, Position, write_file, write_marker
from rayapp.training.chunks import FILES_AT_ONCE
from rayapp.training.group import SLOWEST_WORKER, WorkerGroup
from rayapp.training.reporter import Reporter

_GRACE_SECONDS = 60


class Saver:
    """Saves one checkpoint at a time. Each worker writes its tensors, and rank 0 then writes the marker."""

    def __init__(
        self,
        state: Callable[..., dict[str, Tensor]],
        group: WorkerGroup,
        checkpoints: Checkpoints,
        reporter: Reporter,
    ) -> None:
        self._state, self._group, self._checkpoints, self._reporter = state, group, checkpoints, reporter
        group.barrier("loaded")
        self._layout = Layout.of(state(blank=True), group)
        # A connection of its own, since waiting on the group's would hold up the main thread's calls.
        self._store = group.store.clone() if group.store and group.size > 1 else None  # type: ignore[attr-defined]
        self._copies: dict[str, Tensor] = {}
        self._writing: Future[None] | None = None

    def save(self, position: Position, wait: bool) -> None:
        """Unless told to wait, it returns as soon as the tensors are copied."""
        self.finish()
        self._group.barrier(f"saving/{position.step}")  # One may have waited long for its last upload.
        uri = self._group.broadcast(self._checkpoints.new(position.step))
        state = self._state()
        tensors = {name: local(state[name]) for keys in self._layout.files.values() for name in keys.values()}
        if wait:
            self._write(uri, tensors, position)
        else:
            self._copy(tensors)
            self._writing = in_background(lambda: self._write(uri, self._copies, position))

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._writing and self._writing.done():
            self.finish()

    @contextmanager
    def finishing_on_error(self) -> Iterator[None]:
        """If training fails, give a save that is under way the time to complete."""
        try:
            yield
        except Exception as error:
            # After any other error, another worker's files may never come.
            if self._writing and (self._group.size == 1 or isinstance(error, UserError)):
                wait([self._writing], _GRACE_SECONDS)
            raise

    def finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _copy(self, tensors: dict[str, Tensor]) -> None:
        """Copy to CPU buffers, which are reused since allocating takes longer than copying."""
        for name, tensor in tensors.items():
            if name not in self._copies:
                self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor, non_blocking=True)
        if self._group.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _write(self, uri: str, tensors: dict[str, Tensor], position: Position) -> None:
        def write(file: str) -> str:
            chunks = {key: tensors[name] for key, name in self._layout.files[file].items()}
            return write_file(storage.join(uri, file), chunks)

        # A disk is kept busy by one writer, and an object store is not.
        with ThreadPoolExecutor(1 if storage.is_local(uri) else FILES_AT_ONCE) as pool:
            checksums = dict(zip(self._layout.files, pool.map(write, self._layout.files), strict=True))
        if self._group.rank:
            assert self._store
            self._store.set(f"{uri}/{self._group.rank}", json.dumps(checksums))
            return
        self._reporter.saving(position.step)
        write_marker(uri, position, self._layout, checksums | self._checksums_of_others(uri))
        self._checkpoints.prune(position.step)
        self._reporter.saved(position.step)

    def _checksums_of_others(self, uri: str) -> dict[str, str]:
        if not self._store:
            return {}
        keys = [f"{uri}/{rank}" for rank in range(1, self._group.size)]
        self._store.wait(keys, SLOWEST_WORKER)
        checksums = {
            file: one for sent in self._store.multi_get(keys) for file, one in json.loads(sent).items()
        }
        for key in keys:
            self._store.delete_key(key)
        return checksums


class Unsaved:
    """Takes the place of a Saver in a run without checkpoints."""

    def save(self, position: Position, wait: bool) -> None: ...

    def check(self) -> None: ...

    def finish(self) -> None: ...

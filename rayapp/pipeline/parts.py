"""For commands that write token files of their own: each piece of input becomes one part of each output."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, Generic, NamedTuple, TypeVar

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.data.prepare.tasks import ShardTask
from rayapp.data.read.files import InputFile
from rayapp.data.tokenize.encoders import Encode
from rayapp.reporting.progress import Progress

Result = TypeVar("Result")
PartWriter = Callable[[ShardTask, Encode, Sequence[IO[bytes]]], Result]
"""Tokenizes a task's piece into the open files, one for each output."""


class Part(NamedTuple, Generic[Result]):
    input: InputFile
    """The file that its piece begins in."""
    uris: list[str]
    result: Result


def write_parts(
    write: PartWriter[Result], outputs: int, tasks: list[ShardTask], cluster: Cluster, progress: Progress
) -> list[Part[Result]]:
    """Writes the parts into the tasks' folder, and returns them in the order of the tasks."""
    inputs = [tasks[0].piece.spans[0].file.uri, tasks[-1].piece.spans[-1].file.uri]
    parts: dict[int, Part[Result]] = {}
    progress.begin("part", len(tasks))
    write_one = functools.partial(_write_part, write, outputs)
    for number, part in cluster.map(write_one, list(enumerate(tasks)), inputs):
        parts[number] = part
        progress.advance(len(parts))
    progress.end()
    return [parts[number] for number in range(len(tasks))]


@storage.retrying
def _write_part(
    write: PartWriter[Result], outputs: int, job: tuple[int, ShardTask]
) -> tuple[int, Part[Result]]:
    number, task = job
    uris = [storage.join(task.tokens_folder, f"part-{number}-{output}") for output in range(outputs)]

    def write_with(backend: str, encode: Encode) -> Result:
        with ExitStack() as stack:
            return write(task, encode, [stack.enter_context(storage.atomic_writer(uri)) for uri in uris])

    return number, Part(task.piece.spans[0].file, uris, task.run(write_with))

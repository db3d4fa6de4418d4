"""The one retry loop of training. It is the same on Ray, with `--local`, and in a sweep's trial."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol, TypeVar

from rayapp.errors import UserError
from rayapp.runs.events import EventHandler
from rayapp.training.worker import Worker

Result = TypeVar("Result")
WorkerFunction = Callable[[Worker], Result | None]
"""What every worker runs. It returns None if it was asked to stop before the end."""


class Runner(Protocol):
    def __call__(self, function: WorkerFunction[Result], /) -> Result | None:
        """Run the function once on a group of workers, and return rank 0's result."""


class Restart(Exception):
    """The same function must run again, because the nodes have changed or the workers met a transient error."""


def _reraise(error: UserError) -> NoReturn:
    raise error


class Fitter(Protocol):
    def runner(self, on_event: EventHandler, stop: threading.Event, inputs: Sequence[str]) -> Runner: ...

    def fit(
        self,
        function: WorkerFunction[Result],
        on_event: EventHandler,
        stop: threading.Event,
        inputs: Sequence[str] = (),
        recover: Callable[[UserError], WorkerFunction[Result]] = _reraise,
    ) -> Result | None:
        """Run the function on every worker until rank 0 returns a result. Return None if `stop` is set first.

        `recover` turns an error into the function to run next, or raises it.
        """
        run_once = self.runner(on_event, stop, inputs)
        while True:
            try:
                return run_once(function)
            except Restart:
                pass
            except UserError as error:
                function = recover(error)
            gc.collect()  # The failed attempt's tensors may be in this process.

"""Between the driver and its workers while they train. `ray.train.report` would halt every worker."""

from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Any] = []
        self._stop = False

    def post(self, event: Any) -> None:
        self._events.append(event)

    def stop_requested(self) -> bool:
        return self._stop

    def collect(self, stop: bool) -> list[Any]:
        self._stop = stop
        events, self._events = self._events, []
        return events

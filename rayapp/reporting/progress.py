"""A live bar on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable
from typing import IO, Self

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.text import Text

from rayapp.reporting.text import duration, headline, printable, task_headline
from rayapp.runs.events import Event, Saved, Scored, Started, StepDone
from rayapp.runs.status_tracker import StatusTracker

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_TO_ESTIMATE = 2


class Progress:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._bar: Bar | None = None
        self._live: Live | None = None
        self._title, self._total, self._first = "", 0, 0
        self._began = self._printed = self._drawn = 0.0
        self.training = False
        """Whether training has started, so that Ctrl-C has something to save."""
        self.status = StatusTracker()
        """It is told all that is shown."""
        self.on_stopping: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def note(self, text: str) -> None:
        self.status.add(text)
        if self._live:
            self._live.console.out(printable(text), highlight=False)
        else:
            print(printable(text), file=self._stream, flush=True)
        self._printed = time.monotonic()

    def begin(self, title: str, total: int, done: int = 0) -> None:
        self.end()
        self._title, self._total, self._first = title, total, done
        self._began = self._printed = time.monotonic()
        if title == "shard":
            self.status.enter("tokenizing")
            self.status.add(f"{title} {done:,}/{total:,}")
        if self._stream.isatty():
            columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[detail]}")
            self._bar = Bar(*columns)
            self._bar.add_task(f"{title} {done:,}/{total:,}", total=total, completed=done, detail="")
            self._start_live(self._bar)

    def advance(self, done: int, detail: str = "", always_print: bool = False) -> None:
        now = time.monotonic()
        count = f"{self._title} {done:,}/{self._total:,}"
        if (elapsed := now - self._began) >= _SECONDS_TO_ESTIMATE:
            if self._title == "step" and (started := self.status.started):
                left = started.seconds_left(elapsed, self._first, done)
            else:
                left = elapsed / (done - self._first) * (self._total - done)
            detail = f"{detail}  {duration(left)} left".strip()
        self.status.add(f"{count}  {detail}".strip())
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=count, completed=done, detail=detail)
        elif always_print or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self.note(f"{count}  {detail}")

    def end(self) -> None:
        if self._live:
            self._live.stop()
        self._bar = self._live = None

    def show_live(self, draw: Callable[[int], str], log_line: Callable[[], str]) -> None:
        """On a terminal, redraw a text of at most so many lines in place. In a log, print a line now and then."""
        now = time.monotonic()
        if not self._stream.isatty():
            if now - self._printed >= _SECONDS_BETWEEN_LINES:
                self.note(log_line())
        elif now - self._drawn >= _SECONDS_BETWEEN_FRAMES:
            live = self._live or self._start_live(None)
            self.redraw(draw(max(4, live.console.height - 3)))
            self._drawn = now

    def redraw(self, text: str) -> None:
        """Replace the text that was drawn before. Only for a terminal."""
        live = self._live or self._start_live(None)
        live.update(Text(printable(text), no_wrap=True, overflow="ellipsis"), refresh=True)

    def stopping(self, message: str) -> None:
        """The job may be killed in a moment, so its status cannot wait for the next turn."""
        self.on_stopping()
        self.note(message)

    def _start_live(self, bar: Bar | None) -> Live:
        console = Console(file=self._stream)
        self._live = Live(bar, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
        self._live.start(refresh=True)
        return self._live

    def show(self, event: Event) -> None:
        if isinstance(event, str):
            self.note(event)
        elif isinstance(event, Started):
            self.training = True
            resumed = f", from step {event.taken:,}" if event.taken else ""
            self.note(f"Training {event.description}{resumed}")
            self.begin("step", event.steps, event.taken)
        elif isinstance(event, StepDone):
            self._show_step(event)
        elif isinstance(event, Scored):
            self.note(f"step {event.step:,}  {task_headline(event.scores)}")
        elif isinstance(event, Saved) and self.status.record.phase == "stopping":
            # At once, since the job may be killed while its workers end.
            self.note(f"Saved the checkpoint of step {event.step:,}.")
        self.status.add(event)

    def _show_step(self, event: StepDone) -> None:
        share = f" ({event.peak_flops_share:.0%} of peak)" if event.peak_flops_share else ""
        speed = f"{event.tokens_per_second:,.0f} tokens/s{share}"
        loss = "skipped" if event.skipped else f"loss {event.loss:.3f}"
        detail = f"{loss}{headline(event.metrics)}  {speed}  {event.peak_memory_bytes / 2**30:.1f} GiB"
        self.advance(event.step, detail, always_print=event.step in (self._first + 1, self._total))
        if event.validation_loss_by_source and event.step < self._total:
            losses = "  ".join(f"{name} {loss:.3f}" for name, loss in event.validation_loss_by_source.items())
            metrics = headline(event.validation_metrics)
            self.note(f"step {event.step:,}/{self._total:,}  validation loss: {losses}{metrics}")
        if scored := [sample for sample in event.samples if "reward" in sample]:
            best = max(scored, key=lambda sample: sample["reward"])
            sample = f"reward {best['reward']:.3g}: {best['completion']!r:.200}"
            self.note(f"step {event.step:,}  best of a group, {sample}")

"""What a verb says, at the level that was asked for."""

import os
import sys
from typing import Any

from rayapp.reporting.progress import Progress
from rayapp.reporting.text import printable, table
from rayapp.runs.events import EpochDone, Started, StepDone


class Console(Progress):
    def __init__(self, level: str) -> None:
        self._quiet = level in ("critical", "error", "warning")
        super().__init__(open(os.devnull, "w", encoding="utf-8") if self._quiet else sys.stdout)  # noqa: SIM115
        # Taken now, since Ray's output is later diverted to a file.
        self._warnings = None if level in ("critical", "error") else sys.stderr

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._quiet:
            self._stream.close()

    def warn(self, text: str) -> None:
        if self._warnings:
            print(f"warning: {printable(text)}", file=self._warnings, flush=True)

    def follow(self, trainer: Any, event: Any) -> None:
        if isinstance(event, EpochDone):
            self.note(f"epoch {event.epoch}  {headline(event, trainer)}")
        elif isinstance(event, StepDone):
            self.advance(event.step, f"loss {event.loss:.3f}")
        elif isinstance(event, str | Started):
            self.show(event)

    def figures(self, figures: dict[str, dict[str, Any]]) -> None:
        for output, metrics in figures.items():
            rows = [[name, f"{figure:.4f}"] for name, figure in metrics.items() if isinstance(figure, float)]
            self.note("\n" + table([output, ""], rows))


def headline(done: EpochDone, trainer: Any) -> str:
    output, metric = trainer.validation_field, trainer.validation_metric
    return f"{output} {metric}: " + "  ".join(
        f"{split} {outputs[output][metric]:.4f}" for split, outputs in done.figures.items()
    )

"""Progress, metrics and warnings of table models, for the user."""

import io
import sys
from typing import Any

from rayapp.errors import first_few
from rayapp.reporting.progress import Progress
from rayapp.reporting.text import printable, table
from rayapp.runs.events import EpochDone, Event, StepDone
from rayapp.tabular.config.section import ConfigSection, ignored_keys
from rayapp.tabular.config.trainer import Trainer


class Console(Progress):
    def __init__(self, shows_progress: bool, shows_warnings: bool) -> None:
        super().__init__(sys.stdout if shows_progress else io.StringIO())
        # Taken now, since Ray's output is later diverted to a file.
        self._warnings = sys.stderr if shows_warnings else io.StringIO()

    def warn(self, text: str) -> None:
        print(f"warning: {printable(text)}", file=self._warnings, flush=True)

    def warn_of_ignored_keys(self, config: ConfigSection, subject: str = "These keys") -> None:
        if keys := list(dict.fromkeys(ignored_keys(config))):
            self.warn(f"{subject} are not supported, and have no effect: {first_few(keys, 12)}.")

    def show_training(self, trainer: Trainer, event: Event) -> None:
        if isinstance(event, EpochDone):
            self.note(f"epoch {event.epoch}  {epoch_summary(event, trainer)}")
        elif isinstance(event, StepDone):
            self.advance(event.step, f"loss {event.loss:.3f}")
        else:
            self.show(event)

    def show_metrics(self, by_output: dict[str, dict[str, Any]]) -> None:
        for output, metrics in by_output.items():
            rows = [[name, f"{value:.4f}"] for name, value in metrics.items() if isinstance(value, float)]
            self.note("\n" + table([output, ""], rows))


def epoch_summary(done: EpochDone, trainer: Any) -> str:
    """The validation metric on each split."""
    output, metric = trainer.validation_field, trainer.validation_metric
    scores = (f"{split} {outputs[output][metric]:.4f}" for split, outputs in done.metrics.items())
    return f"{output} {metric}: {'  '.join(scores)}"

"""Which steps make no update: those that the recipe lists, and with `train.skip_spikes` those that spike."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rayapp.data.order.batches import WorkerBatch
from rayapp.errors import Diverged
from rayapp.recipe import Train
from rayapp.recipe.train_values import as_ranges
from rayapp.runs.skips import Skips
from rayapp.runs.spikes import CLEAR, SEVERE, SpikeDetector
from rayapp.training.trainer import Trainer, accept_if_finite

SPIKES_BEFORE_CHECK = 2
_RECURRING_SPIKES, _RECURRING_WITHIN = 3, 200


class Skipper:
    """Every worker has one. They see the same losses and norms, and so decide alike."""

    def __init__(
        self,
        train: Train,
        taken: int,
        records: Iterable[dict[str, Any]] = (),
        skips: Skips | None = None,
        on_spike: Callable[[Skips, str], None] = lambda skips, message: None,
        batch_of: Callable[[int], WorkerBatch | None] = lambda step: None,
    ) -> None:
        """`records` are the latest lines of metrics.jsonl, and `skips` the decisions of earlier attempts.

        `batch_of` reads this worker's rows of an earlier step again.
        """
        self._settings, self._listed, self._uses_loss = (
            train.skip_spikes,
            as_ranges(train.skip_steps),
            not train.spec.samples,
        )
        self._skips, self._on_spike = skips or Skips(), on_spike
        sizes = itertools.pairwise(sorted(train.batch_sizes.items()))
        self._smaller_batch_at = {start + 1 for (_, before), (start, size) in sizes if size < before}
        self._detector, self._in_a_row = SpikeDetector(self._uses_loss), 0
        self._last_update, self._last_spike, self._spike_was_finite = taken, 0, True
        for record in records:
            self._begin(record["step"])
            if not record.get("skipped"):
                self._accept(record["step"], record["loss"], record["grad_norm"])
            elif record["step"] in self._skips.spikes:
                self._in_a_row += 1
        self._last_batch = batch_of(self._last_update) if self._settings else None

    def accepts(self, step: int, loss: float, grad_norm: float) -> bool:
        self._begin(step)
        place = bisect.bisect_right(self._listed, step, key=lambda one: one.start)
        if (place and step in self._listed[place - 1]) or self._skips.rolled_past(step):
            return False
        if self._settings and self._in_a_row < self._settings.max_in_a_row:
            decided = step in self._skips.spikes
            if decided or self._deviations(step, loss, grad_norm) >= self._settings.threshold:
                self._skips.spikes += [] if decided else [step]
                self._in_a_row, self._last_spike = self._in_a_row + 1, step
                self._spike_was_finite = math.isfinite(loss + grad_norm)
                message = f"Skipping step {step:,}, with a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}."
                self._on_spike(self._skips, message)
                return False
        accept_if_finite(step, loss, grad_norm)
        self._accept(step, loss, grad_norm)
        return True

    def check_model(self, step: int, batch: WorkerBatch, trainer: Trainer, last: bool) -> None:
        """Raise Diverged if spikes come from the model and not the text: then the last good batch spikes too."""
        if step == self._last_update:
            self._last_batch = batch
        due = step == self._last_spike and (last or self._in_a_row == SPIKES_BEFORE_CHECK)
        if not (due and self._settings and self._last_batch is not None):
            return
        if not self._uses_loss:  # Scoring the batch again would give a reward, whatever the weights.
            if not self._spike_was_finite:
                raise Diverged(f"The gradient of the loss at step {step:,} is not finite")
            return
        try:
            (loss,) = trainer.evaluate({"": self._last_batch}).losses.values()
        except Diverged:
            loss = math.nan
        can_go_back = len(self._skips.rollbacks) < self._settings.max_rollbacks
        if math.isnan(loss) or (
            can_go_back and self._detector.deviations(loss, 0) >= self._settings.threshold
        ):
            raise Diverged(
                f"After the update of step {self._last_update:,}, the loss on its own batch is {loss:.4g}"
            )

    @contextmanager
    def blaming_last_update(self, step: int) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            raise Diverged(error.finding, error.remedy, range(self._last_update, step + 1)) from None

    def _begin(self, step: int) -> None:
        if step in self._smaller_batch_at:  # Its gradient is longer, and its loss noisier.
            self._detector = SpikeDetector(self._uses_loss)

    def _deviations(self, step: int, loss: float, grad_norm: float) -> float:
        """Mild spikes that keep coming are rare text. Were it always skipped, it would never be learnt."""
        if not (deviations := self._detector.deviations(loss, grad_norm, CLEAR)):
            return 0.0
        recent = {one for one in self._skips.spikes if step - _RECURRING_WITHIN < one < self._last_update}
        if sum(one - 1 not in recent for one in recent) < _RECURRING_SPIKES:
            return deviations
        return self._detector.deviations(loss, grad_norm, SEVERE)

    def _accept(self, step: int, loss: float, grad_norm: float) -> None:
        if self._settings and self._in_a_row >= self._settings.max_in_a_row:  # The level has moved.
            self._detector = SpikeDetector(self._uses_loss)
        self._detector.add(loss, grad_norm)
        self._in_a_row, self._last_update = 0, step

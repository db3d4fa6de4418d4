"""The one training loop."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

from rayapp.data.order.batches import WorkerBatch
from rayapp.errors import RewardFailed
from rayapp.runs.activity import Phase, begin_phase
from rayapp.runs.events import StepDone
from rayapp.training.checkpoints import Position
from rayapp.training.hardware import peak_memory_bytes
from rayapp.training.monitoring import Monitor
from rayapp.training.reporter import Reporter
from rayapp.training.saver import Saver, Unsaved
from rayapp.training.trainer import Trainer, Validation


def train(
    trainer: Trainer,
    batches: Iterator[WorkerBatch],
    validation: Mapping[str, WorkerBatch],
    reporter: Reporter,
    saver: Saver | Unsaved,
    monitor: Monitor,
    position: Position,
    also_validate: Collection[int] = (),
    sample: Callable[[int, bool, bool], None] | None = None,
) -> tuple[Position, Validation | None]:
    """Train until the last step or a stop. Returns the position reached, and that step's validation if there was one.

    `sample` is given each step, whether it was validated, and whether it ends the run.
    """
    (settings, steps, _), skipper, validations = monitor.schedule, monitor.skipper, monitor.validations
    scores = None
    saved_at, saved_step = time.monotonic(), position.step

    def flags() -> list[bool]:
        """Clocks and signals differ between workers, so these go into the step's all-reduce."""
        minutes = (time.monotonic() - saved_at) / 60
        stop = reporter.stop_requested()
        return [stop, stop and reporter.abandoned(), minutes >= (settings.checkpoint_minutes or math.inf)]

    def save_and_raise(error: RewardFailed) -> NoReturn:
        begin_phase(Phase.CHECKPOINT, position.step)
        if position.step > saved_step:
            saver.save(position, wait=True)
        saver.finish()
        trainer.group.leave_together("failed")  # The first worker to raise has the others ended.
        saved = f"\nStep {position.step:,} is saved, and the same command resumes from it." * bool(
            position.step
        )
        raise RewardFailed(f"{error}{saved}") from None

    for step in range(position.step + 1, steps + 1):
        begin_phase(Phase.STEP, step)
        began = time.monotonic()
        batch = next(batches)
        waited = time.monotonic() - began

        rate = monitor.schedule.learning_rate(step)
        validate = step == steps or step in also_validate or _due(step, settings.eval_every)
        with skipper.blaming_last_update(step):
            try:
                totals = trainer.step(step, batch, rate, flags, settings.batch_size_at(step), skipper.accepts)
            except RewardFailed as error:
                save_and_raise(error)
            stop, abandoned, overdue = totals.flags
            speed = totals.tokens / (time.monotonic() - began)
            skipper.check_model(step, batch, trainer, last=step == steps)
            scores, failure = None, None
            if validate:
                begin_phase(Phase.VALIDATION, step)
                try:
                    scores = trainer.evaluate(validation)
                except RewardFailed as error:  # The step has been taken, and is reported before it is saved.
                    failure = error
                trainer.require_finite_weights(step)
        position = replace(position, step=step, tokens=position.tokens + totals.tokens)

        peak = trainer.peak_tokens_per_second
        done = StepDone(
            step=step,
            loss=totals.loss,
            learning_rate=rate,
            workers=trainer.group.size,
            tokens_per_second=speed,
            batch_hash=totals.batch_hash,
            grad_norm=totals.grad_norm,
            data_wait_seconds=waited,
            peak_memory_bytes=peak_memory_bytes(trainer.group.device),
            peak_flops_share=peak and speed / peak,
            validation_loss_by_source=scores.losses if scores else None,
            metrics=totals.metrics,
            validation_metrics=scores.metrics if scores else {},
            samples=totals.samples,
            loss_by_source=totals.loss_by_source,
            tokens=position.tokens,
            skipped=totals.skipped,
        )
        reporter.step_done(done)
        if scores:
            validations.add(done.record())
        ended = step == steps or (validate and validations.exhausted) or reporter.converged()
        if sample:  # Before the checkpoint, so that no saved step lacks its replies.
            sample(step, validate, ended)
        if failure:
            save_and_raise(failure)
        if abandoned and not ended:
            begin_phase(Phase.CHECKPOINT, step)
            saver.finish()
            break
        last = stop or ended
        saver.check()
        if last or overdue or _due(step, settings.checkpoint_every) or monitor.must_save(step, validate):
            begin_phase(Phase.CHECKPOINT, step)
            saver.save(position, wait=last)
            saved_at, saved_step = time.monotonic(), step
        if last:
            break
    begin_phase(Phase.FINISHING, position.step)
    return position, scores


def _due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0

"""One attempt at a run, on one worker: load the checkpoint, run the loop, export the model."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

from rayapp.data.order.batches import WorkerBatch
from rayapp.errors import Diverged, UserError
from rayapp.models import build
from rayapp.models.config import config_for_tokenizer
from rayapp.models.counting import count_parameters
from rayapp.models.export import export_trained
from rayapp.objectives.model_checks import NanOutputs
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.events import Started, mean_loss, validation_record
from rayapp.runs.results import RunResult
from rayapp.runs.step_scores import AwaitingScores
from rayapp.training import checkpoints, hardware, loop
from rayapp.training.checkpoints import Position
from rayapp.training.group import WorkerGroup, joined
from rayapp.training.job import TrainingJob
from rayapp.training.monitoring import Monitor
from rayapp.training.parallel import whole_weights
from rayapp.training.reporter import Reporter, RunReporter
from rayapp.training.restoring import load_over_base
from rayapp.training.sampling import Sampler
from rayapp.training.saver import Saver
from rayapp.training.setup import Setup, set_up
from rayapp.training.sizing import fit_to_workers
from rayapp.training.trainer import Trainer, Validation
from rayapp.training.worker import Worker

_LONGEST_EXPORT = timedelta(days=2)


def attempt(
    job: TrainingJob,
    worker: Worker,
    checkpoint: Checkpoint | None,
    stream: Callable[[int, int], Iterator[WorkerBatch]],
) -> RunResult | None:
    """Returns None if the workers were asked to stop before the last step.

    `stream` gives the batches of one part of the rows, given its number and the number of parts.
    """
    cluster = job.recipe.cluster
    sharded = cluster.parallelism in ("fsdp", "hybrid") or (
        cluster.parallelism == "auto" and worker.workers > 1
    )
    with joined(worker, cluster.gpu_memory_limit, sharded) as group:
        build.silence_transformers()
        config = config_for_tokenizer(job.recipe, job.reader.tokenizer)
        recipe, layout, size = fit_to_workers(job, config, worker, group)
        job, group = replace(job, recipe=recipe), group.laid_out(layout)
        batches = stream(group.data.rank, group.data.size)
        # No local variable may hold the trainer: it must be freed before the group is destroyed.
        return _train(job, worker, group, batches, *_restore(job, config, worker, group, size, checkpoint))


def _train(
    job: TrainingJob,
    worker: Worker,
    group: WorkerGroup,
    batches: Iterator[WorkerBatch],
    setup: Setup,
    position: Position,
) -> RunResult | None:
    recipe, reader, steps = job.recipe, job.reader, job.reader.order.steps
    trainer, model, description = setup
    validation = reader.read_validation(group.data.rank, group.data.size)
    started = Started(
        position.step,
        steps,
        description,
        trainer.micro_batch_size,
        count_parameters(model),
        reader.order.batches,
    )

    with (
        hardware.memory_errors_explained(trainer.micro_batch_size),
        RunReporter(worker, job, started) if group.rank == 0 else nullcontext(Reporter(worker)) as reporter,
    ):
        monitor = Monitor.of(job, worker, group, position.step)
        sampler = Sampler(job, trainer, worker.post) if recipe.train.samples else None
        if position.step == job.branch_step:
            position = replace(
                position, initial_validation=_validate_at_start(job, trainer, validation, monitor)
            )
            if sampler:
                sampler.sample(position.step)
        sample = sampler.after_step if sampler else None
        saved = replace(job.run.checkpoints(recipe.train.keep_checkpoints), pinned=monitor.pinned)
        saver, scores = Saver(trainer.state, group, saved, reporter), None
        if not monitor.validations.exhausted:
            with saver.finishing_on_error():
                position, scores = loop.train(
                    trainer,
                    batches,
                    validation,
                    reporter,
                    saver,
                    monitor,
                    position,
                    job.also_validate,
                    sample,
                )
        if position.step < steps and not monitor.validations.exhausted:
            return None
        best = _best_step(job, monitor, group)
        if best and best != position.step:
            _load_weights(job, trainer, best)
            scores = None
        scores = scores or trainer.evaluate(validation)  # An earlier attempt may have taken the last step.

    initial = Validation(**position.initial_validation or {"losses": {}, "metrics": {}})
    result = RunResult(
        job.run.uri,
        position.step,
        position.tokens,
        mean_loss(scores.losses),
        *scores,
        initial_validation_loss=mean_loss(initial.losses),
        initial_validation_loss_by_source=initial.losses,
        initial_validation_metrics=initial.metrics,
        best_step=best,
        stopped_early=position.step < steps,
    )
    _export(job, model, group, result)
    return result


def _best_step(job: TrainingJob, monitor: Monitor, group: WorkerGroup) -> int | None:
    if not (job.step_scores and job.recipe.best_task):
        return monitor.validations.best_step() if monitor.validations.keeps_best else None
    scores, saved = job.step_scores, job.run.checkpoints().steps() if group.rank == 0 else []
    waiting, best = group.broadcast((scores.waiting(saved), scores.best(saved)) if saved else ([], None))
    if waiting:
        raise AwaitingScores
    if not best:
        raise UserError(f"train.keep_best: no checkpoint has a score for {job.recipe.best_task}.")
    return best


def _validate_at_start(
    job: TrainingJob, trainer: Trainer, validation: dict[str, WorkerBatch], monitor: Monitor
) -> dict[str, dict[str, float]] | None:
    """It also finds a wrong `train.keep_best` now, and not at the first validation."""
    if not validation and (monitor.validations.keeps_best or job.recipe.train.early_stop):
        raise UserError(
            "train.keep_best and train.early_stop go by validation, and nothing is held out. "
            "Give a source 'validation' files, or set data.split."
        )
    try:
        scores = trainer.evaluate(validation)
    except Diverged:  # The first step will say so.
        return None
    if scores.losses:
        monitor.validations.cost(validation_record(*scores))
    return scores._asdict()


def _load_weights(job: TrainingJob, trainer: Trainer, step: int) -> None:
    group = trainer.group
    group.barrier("ended")  # Rank 0 may still be completing the last checkpoint.
    checkpoint = group.broadcast(job.run.checkpoints().at(step) if group.rank == 0 else None)
    if not checkpoint:
        raise UserError(
            f"The best checkpoint, of step {step:,}, has been deleted. Run again to export the next best."
        )
    checkpoints.load(checkpoint.uri, trainer.objective.saved_weights())
    group.barrier("best")


def _restore(
    job: TrainingJob,
    config: Any,
    worker: Worker,
    group: WorkerGroup,
    size: int,
    checkpoint: Checkpoint | None,
) -> tuple[Setup, Position]:
    """Build the trainer, with micro-batches of `size` rows, and load the checkpoint into it."""
    recipe, reader = job.recipe, job.reader
    note = worker.post if group.rank == 0 else lambda _: None
    # A branch may have another optimizer, or weights that its parent's checkpoint lacks.
    resume_from = checkpoint.uri if checkpoint and checkpoint != job.branch_point else None
    with hardware.memory_errors_explained(0):
        try:
            setup = set_up(recipe, config, reader, group, size, resume_from, note)
        except NanOutputs:
            if not (checkpoint and resume_from):
                raise
            step = checkpoint.step  # It was saved after a harmful update, before the next loss showed that.
            raise Diverged(f"The checkpoint of step {step:,} gives NaN", "", range(step, step + 1)) from None
        if not checkpoint:
            return setup, Position()
        state, objective = setup.trainer.state(blank=True), setup.trainer.objective
        for name in objective.saved_weights() if resume_from else ():  # `set_up` has loaded them.
            del state[name]
        optional = objective.extra_state if resume_from else state
        position = load_over_base(checkpoint, state, optional, ", or choose another name to start afresh")
        setup.trainer.loaded(state)
        return setup, position


def _export(job: TrainingJob, model: Any, group: WorkerGroup, result: RunResult) -> None:
    run, recipe, weights = job.run, job.recipe, whole_weights(model, group)
    if group.rank == 0:
        folders = run.tokens_folder, run.path("model"), run.path("adapter")
        export_trained(
            model, weights, recipe.model, job.reader.tokenizer, *folders, dtype=recipe.export.dtype
        )
        run.finish(result)
    else:
        deque(weights, maxlen=0)  # Takes part in each all-gather.
    # NCCL takes a worker that waits long to leave its group for one that hangs.
    group.leave_together("exported", _LONGEST_EXPORT)

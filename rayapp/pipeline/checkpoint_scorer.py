"""`evaluate.every`: score checkpoints while their run goes on."""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace

from rayapp.cluster import Cluster, Devices
from rayapp.errors import TooFewGpus, brief
from rayapp.models.child_process import Cancelled, call_in_child
from rayapp.pipeline.fitting import fit
from rayapp.pipeline.task_scoring import ScoringJob
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.events import Event, EventHandler, Fault, Saved, Scored, Started
from rayapp.runs.results import RunResult
from rayapp.runs.step_scores import AwaitingScores, StepScores
from rayapp.threads import in_background
from rayapp.training.job import TrainingJob

# A larger model would take a CPU longer than any run's interval.
_MOST_PARAMETERS_ON_THE_DRIVER = 500_000_000
_SECONDS_BETWEEN_LOOKS = 30
_TRIES = 2
_LONG_QUEUE = 4


def fit_and_score(
    job: TrainingJob, cluster: Cluster, on_event: EventHandler, stop: threading.Event
) -> RunResult | None:
    """Train, and score checkpoints meanwhile. Those that are left are the last stage's, unless one may be the best."""
    scores = StepScores(job.run, job.recipe, job.reader.order.steps)
    job, scorer = (
        replace(job, step_scores=scores),
        CheckpointScorer(scores, cluster, on_event, job.claim.require_held),
    )

    def watch(event: Event) -> None:
        on_event(event)
        scorer.notice(event)

    with scorer.beside_training(stop), suppress(AwaitingScores):
        return fit(job, cluster, watch, stop)
    scorer.score_remaining(stop)
    return None if stop.is_set() else fit(job, cluster, on_event, stop)


class CheckpointScorer:
    def __init__(
        self, scores: StepScores, cluster: Cluster, on_event: EventHandler, require_lease: Callable[[], None]
    ) -> None:
        """The recipe of `scores` has its base located. `on_event` is also called from another thread."""
        self._scores, self._cluster, self._on_event, self._require_lease = (
            scores,
            cluster,
            on_event,
            require_lease,
        )
        self._job = ScoringJob.of(scores.run, scores.recipe)
        self._saved = scores.run.checkpoints()
        self._wake, self._ending, self._cancel = threading.Event(), threading.Event(), threading.Event()
        self._parameters, self._warned = 0, False
        self._failed: list[Checkpoint] = []

    def notice(self, event: Event) -> None:
        if isinstance(event, Started):
            self._parameters = event.parameters[0]
        if isinstance(event, Started) or (isinstance(event, Saved) and self._scores.is_due(event.step)):
            self._wake.set()

    @contextmanager
    def beside_training(self, stop: threading.Event) -> Iterator[None]:
        """At the end it completes the checkpoint that it has begun, unless the run was stopped or has failed."""
        thread: Future[None] = in_background(self._keep_scoring)
        try:
            yield
            self._ending.set()
            self._wake.set()
            while not (thread.done() or stop.wait(0.1)):
                pass
        finally:
            for event in self._ending, self._cancel, self._wake:
                event.set()
            thread.exception()
        thread.result()

    def score_remaining(self, stop: threading.Event) -> None:
        """Once training has ended, on all of its workers."""
        gpus = 1
        while (waiting := self._waiting()) and not stop.is_set():
            self._on_event(f"Scoring {len(waiting):,} more checkpoint{'s' * (len(waiting) > 1)}")
            try:
                for scored in self._cluster.map_on_devices(
                    self._job.on_devices, waiting, [self._scores.run.uri], gpus
                ):
                    self._record(scored)
                    if stop.is_set():
                        return
            except TooFewGpus as error:
                gpus = error.needed

    def _waiting(self) -> list[Checkpoint]:
        by_step = {one.step: one for one in reversed(self._saved.complete())}
        return [by_step[step] for step in self._scores.waiting(list(by_step))]

    def _keep_scoring(self) -> None:
        self._wake.wait()  # Until the workers have started, what they are about to take looks spare.
        while not self._ending.is_set():
            self._wake.clear()
            try:
                progressed = self._score_next()
            except Cancelled:
                return
            except OSError:  # Training meets the same outage, and reports it.
                progressed = False
            if not progressed:
                self._wake.wait(_SECONDS_BETWEEN_LOOKS)

    def _score_next(self) -> bool:
        if not (waiting := self._waiting()):
            return False
        if len(waiting) >= _LONG_QUEUE and not self._warned:
            self._warned = True
            self._on_event(
                f"Warning: {len(waiting)} checkpoints are kept until they are scored. To keep fewer, leave a worker "
                "spare, raise evaluate.every or lower evaluate.tasks.items."
            )
        checkpoint = waiting[0]
        try:
            scored = self._score(checkpoint)
        except Cancelled:
            raise
        except TooFewGpus:  # It waits for the end of training.
            return False
        except Exception as error:  # Training goes on, whatever has become of the worker that scored.
            self._failed.append(checkpoint)
            if self._cancel.is_set() or self._failed.count(checkpoint) < _TRIES:
                return True
            self._on_event(Fault(f"Warning: step {checkpoint.step:,} could not be scored. {brief(error)}"))
            scored = Scored(checkpoint.step, {}, [])
        # The run may have gone back meanwhile.
        if scored and self._saved.at(checkpoint.step) == checkpoint:
            self._record(scored)
        return scored is not None

    def _score(self, checkpoint: Checkpoint) -> Scored | None:
        work = functools.partial(self._job.checkpoint, checkpoint)
        if scored := self._cluster.run_on_spare(work, self._cancel):
            return scored
        if self._parameters > _MOST_PARAMETERS_ON_THE_DRIVER:
            return None
        on_cpu = functools.partial(work, Devices(("cpu",), 1))
        return call_in_child(on_cpu, "Scoring", self._cancel, CUDA_VISIBLE_DEVICES="")

    def _record(self, scored: Scored) -> None:
        self._require_lease()
        self._scores.write(scored)
        if scored.scores:
            self._on_event(scored)


def prune_scored(scores: StepScores, result: RunResult, last_constant_step: int | None) -> None:
    """Remove the checkpoints of a finished run that were kept only until they had been scored."""
    saved, keep = scores.run.checkpoints(), scores.recipe.train.keep_checkpoints
    if keep != "all":
        steps = saved.steps()
        kept = {*steps[-keep:], *scores.waiting(steps), result.model_step, last_constant_step}
        saved.remove_all(but=lambda step: step in kept or not scores.is_due(step))

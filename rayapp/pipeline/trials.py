"""A sweep's trials as the cluster runs them and the user sees them."""

import functools
from dataclasses import replace

from rayapp.cluster import Failure, TrialFunction
from rayapp.errors import UserError
from rayapp.pipeline.fitting import create_job, fit
from rayapp.pipeline.flops import counting_flops
from rayapp.pipeline.task_scoring import ScoringJob, train_and_score
from rayapp.recipe import Recipe
from rayapp.reporting.leaderboard import leaderboard
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import TrackedRun, Trackers
from rayapp.runs.events import Event, Fault, FlopsCounted, Saved, Started
from rayapp.runs.lease import Lease
from rayapp.runs.results import RunResult
from rayapp.runs.start import Start
from rayapp.runs.status import RUN_FILE, TRIAL_STATES
from rayapp.runs.status_tracker import StatusTracker
from rayapp.runs.status_writer import StatusWriter
from rayapp.sweeps.folder import UNFINISHED, SweepFolder, Trial
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.results import describe, write_table
from rayapp.sweeps.space import ranking_settings


class RecipeSearch(RecipeScheduler):
    """Adds each trial's training job, and the lease, progress and trackers, to the scheduler."""

    def __init__(
        self,
        folder: SweepFolder,
        planner: TrialPlanner,
        first_recipe: Recipe,
        lease: Lease,
        progress: Progress,
        trackers: Trackers,
        status_writer: StatusWriter,
    ) -> None:
        """`first_recipe` is the one that the sweep began with."""
        super().__init__(folder, planner, self._show_end)
        self._first_recipe = first_recipe
        self._lease, self._progress, self._trackers = lease, progress, trackers
        self._tracked: dict[str, TrackedRun] = {}
        self._status_writer = status_writer
        self._statuses: dict[str, StatusTracker] = {}

    def next(self) -> str | None:
        self._lease.require_held()
        return super().next()

    def begin(self, name: str) -> TrialFunction[RunResult]:
        train, plan = self._training(name), self.plans[name]
        if not plan.task or self.halted:
            return train
        run = self.folder.run_of(self.in_flight[name])
        evaluate = plan.recipe.evaluate.model_copy(update={"tasks": ranking_settings(plan.recipe, plan.task)})
        job = ScoringJob.of(run, plan.recipe.model_copy(update={"evaluate": evaluate}))
        return functools.partial(train_and_score, train, job, plan.task)

    def _training(self, name: str) -> TrialFunction[RunResult]:
        self._lease.require_held()
        if self.halted:
            return functools.partial(_return, None)
        plan, run = self.plans[name], self.folder.run_of(self.in_flight[name])
        self.mark_running(name)
        self._tracked[name] = self._trackers.open(plan.recipe, run)
        if result := run.result():  # The sweep was killed before it could record this.
            return counting_flops(functools.partial(_return, result), plan)
        try:
            recipe = plan.recipe.continuing(self._first_recipe)
            start = Start.of(recipe, run)
            self._statuses[name] = self._status_writer.track(run.path(RUN_FILE), start.taken)
            self._statuses[name].enter("starting")
            job = create_job(recipe, plan.corpus, start, self._lease.claim)
        except UserError as error:  # It fails this trial, and not the sweep.
            return functools.partial(_raise, error)
        keeps_all = plan.recipe.train.keep_checkpoints == "all"
        abandoned = None if keeps_all else functools.partial(self.folder.has_ended, name)
        job = replace(job, also_validate=tuple(plan.rungs), abandoned=abandoned)
        return counting_flops(functools.partial(fit, job), plan)

    def handle_event(self, name: str, event: Event) -> None:
        self._lease.require_held()
        super().handle_event(name, event)
        if isinstance(event, FlopsCounted):
            return
        self._tracked[name].add(event)
        if name in self._statuses:  # A trial that had finished training has none.
            self._statuses[name].add(event)
        if isinstance(event, str):
            self._progress.note(f"{name}: {event}")
        elif isinstance(event, Started):
            self._progress.training = True
            self._progress.status.enter("training")
            resumed = f", from step {event.taken:,}" if event.taken else ""
            self._progress.note(f"{name} started: {describe(self.in_flight[name].values)}{resumed}")
        elif isinstance(event, Saved) and self.interrupted.is_set():
            self._progress.note(f"{name}: Saved the checkpoint of step {event.step:,}.")
        self._progress.show_live(self._live_table, self._log_line)

    def end(self, name: str, result: RunResult | None, failure: Failure | None) -> None:
        self._lease.require_held()
        trial = self.in_flight[name]
        super().end(name, result, failure)
        if tracked := self._tracked.pop(name, None):
            tracked.close(trial.status)
        if status := self._statuses.pop(name, None):
            if failure and trial.status == "paused":  # It will be tried again.
                status.add(Fault(trial.reason))
            status.end(TRIAL_STATES[trial.status], trial.reason)
        self._show_end(trial)
        write_table(self.folder, list(self.planner.space.parameters), self.trials)

    def resume_points(self) -> str:
        points = [status.resume_point(name) for name, status in self._statuses.copy().items()]
        return ", ".join(points) or "the sweep resumes with its next trial"

    def _show_end(self, trial: Trial) -> None:
        score = "" if trial.score is None else f", score {trial.score:.4f}"
        outcome = f"{trial.status.replace('_', ' ')} at step {trial.steps:,}{score}"
        if trial.status == "skipped":
            outcome = f"skipped: {describe(trial.values)}"
        self._progress.note(f"{trial.name} {outcome}. {trial.reason}".strip())

    def _live_table(self, lines: int) -> str:
        return f"{leaderboard(self.trials, list(self.planner.space.parameters), lines - 1)}\n{self._counts()}"

    def _log_line(self) -> str:
        running = [trial for trial in self.in_flight.values() if trial.status == "running"][:8]
        positions = [f"{one.name} at step {one.steps:,}/{self.plans[one.name].steps:,}" for one in running]
        return "; ".join([*positions, self._counts()])

    def _counts(self) -> str:
        ended = sum(trial.status not in UNFINISHED for trial in self.trials)
        return f"{ended:,} ended, {len(self.in_flight):,} under way, {self.left:,} to come"


def _return(result: RunResult | None, *_: object) -> RunResult | None:
    return result


def _raise(error: UserError, *_: object) -> None:
    raise error

"""A sweep's trials as the cluster runs them and the user sees them."""

import functools
from dataclasses import replace

from rayapp.cluster import Failure, Job
from rayapp.errors import UserError
from rayapp.pipeline.fitting import assign, fit
from rayapp.recipe import Recipe
from rayapp.reporting.leaderboard import show_end, show_event
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import TrackedRun, Trackers
from rayapp.runs.events import Event
from rayapp.runs.folder import RunResult
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps.folder import SweepFolder
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.results import write_table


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
    ) -> None:
        """`first_recipe` is the one that the sweep began with."""
        super().__init__(folder, planner, functools.partial(show_end, progress))
        self._first_recipe = first_recipe
        self._lease, self._progress, self._trackers = lease, progress, trackers
        self._tracked: dict[str, TrackedRun] = {}

    def next(self) -> str | None:
        self._lease.require_held()
        return super().next()

    def begin(self, name: str) -> Job:
        self._lease.require_held()
        if self.halted:
            return functools.partial(_return, None)
        plan, run = self.plans[name], self.folder.run_of(self.in_flight[name])
        self.mark_running(name)
        self._tracked[name] = self._trackers.open(plan.recipe, run)
        if result := run.result():  # The sweep was killed before it could record this.
            return functools.partial(_return, result)
        try:
            recipe = plan.recipe.continuing(self._first_recipe)
            job = assign(recipe, plan.corpus, Start.of(recipe, run), self._lease.claim)
        except UserError as error:  # It fails this trial, and not the sweep.
            return functools.partial(_raise, error)
        keeps_all = plan.recipe.train.keep_checkpoints == "all"
        abandoned = None if keeps_all else functools.partial(self.folder.has_ended, name)
        return functools.partial(fit, replace(job, also_validate=tuple(plan.rungs), abandoned=abandoned))

    def hear(self, name: str, event: Event) -> None:
        self._lease.require_held()
        super().hear(name, event)
        self._tracked[name].add(event)
        show_event(self._progress, self, name, event)

    def end(self, name: str, result: RunResult | None, failure: Failure | None) -> None:
        self._lease.require_held()
        trial = self.in_flight[name]
        super().end(name, result, failure)
        if tracked := self._tracked.pop(name, None):
            tracked.close(trial.status)
        show_end(self._progress, trial)
        write_table(self.folder, list(self.planner.space.parameters), self.trials)


def _return(result: RunResult | None, *_: object) -> RunResult | None:
    return result


def _raise(error: UserError, *_: object) -> None:
    raise error

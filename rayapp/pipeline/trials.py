"""A sweep's trials as the cluster runs them and the user sees them."""

import functools
from dataclasses import replace
from typing import Any

from rayapp.cluster import Failure, Job
from rayapp.errors import UserError
from rayapp.pipeline.fitting import assign, fit
from rayapp.recipe import Recipe
from rayapp.reporting.board import Board
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import Tracked, Trackers
from rayapp.runs.events import Started
from rayapp.runs.folder import RunResult
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps.director import Director
from rayapp.sweeps.ledger import Ledger
from rayapp.sweeps.plans import Plans
from rayapp.sweeps.results import write_table


class RecipeSearch:
    def __init__(
        self,
        ledger: Ledger,
        plans: Plans,
        first_recipe: Recipe,
        lease: Lease,
        progress: Progress,
        trackers: Trackers,
    ) -> None:
        """`first_recipe` is the one that the sweep began with."""
        self._first_recipe = first_recipe
        self._ledger, self._lease, self._progress, self._trackers = ledger, lease, progress, trackers
        self._keys = list(plans.space.parameters)
        self._tracked: dict[str, Tracked] = {}
        self._board = Board(progress, self._keys)
        self.director = Director(ledger, plans, self._board.announce)

    @property
    def has_more(self) -> bool:
        return bool(self.director.left) and not self.halted

    @property
    def halted(self) -> bool:
        return self.director.halted

    def next(self) -> str | None:
        self._lease.require_held()
        return trial.name if (trial := self.director.next()) else None

    def begin(self, name: str) -> Job:
        self._lease.require_held()
        if self.halted:
            return functools.partial(_already, None)
        trial, plan = self.director.in_flight[name]
        run = self._ledger.run_of(trial)
        self.director.begin(name)
        self._tracked[name] = self._trackers.open(plan.recipe, run)
        if result := run.result():  # The sweep was killed before it heard of this.
            return functools.partial(_already, result)
        try:
            recipe = plan.recipe.continuing(self._first_recipe)
            job = assign(recipe, plan.corpus, Start.of(recipe, run), self._lease.claim)
        except UserError as error:  # Of this trial alone.
            return functools.partial(_raise, error)
        keeps_all = plan.recipe.train.keep_checkpoints == "all"
        abandoned = None if keeps_all else functools.partial(self._ledger.has_ended, name)
        return functools.partial(fit, replace(job, also_validate=tuple(plan.rungs), abandoned=abandoned))

    def hear(self, name: str, event: Any) -> None:
        self._lease.require_held()
        self._progress.training |= isinstance(event, Started)
        self.director.hear(name, event)
        self._tracked[name].add(event)
        self._board.show(self.director, name, event)

    def must_stop(self, name: str) -> bool:
        return self.director.must_stop(name)

    def end(self, name: str, result: RunResult | None, failure: Failure | None) -> None:
        self._lease.require_held()
        trial, _ = self.director.in_flight[name]
        self.director.end(
            name, result, failure.error if failure else None, bool(failure and failure.retryable)
        )
        if tracked := self._tracked.pop(name, None):
            tracked.close(trial.status)
        self._board.announce(trial)
        write_table(self._ledger, self._keys, self.director.trials)


def _already(result: RunResult | None, *_: object) -> RunResult | None:
    return result


def _raise(error: UserError, *_: object) -> None:
    raise error

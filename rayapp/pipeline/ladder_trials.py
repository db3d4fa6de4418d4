"""A ladder's trials. Each goes on from where the next shorter one began to cool down, so no step is taken twice."""

from dataclasses import replace
from typing import Any

from rayapp.cluster import Failure
from rayapp.ladders.ladder import RATE, STEPS, Ladder
from rayapp.ladders.sampler import LadderSampler
from rayapp.pipeline.branching import with_branch_point
from rayapp.pipeline.trials import RecipeSearch
from rayapp.runs.results import RunResult
from rayapp.sweeps.folder import Trial, Values
from rayapp.sweeps.plans import TrialPlan


class LadderSearch(RecipeSearch):
    _sampler: LadderSampler

    def __init__(self, ladder: Ladder, *arguments: Any) -> None:
        """The other arguments are those of a RecipeSearch."""
        super().__init__(*arguments)
        self._ladder, self._sampler = ladder, LadderSampler(ladder, self.trials)

    @property
    def has_more(self) -> bool:
        return bool(self._queue or self._sampler.ready) and not self.halted

    def next(self) -> str | None:
        if name := super().next():
            self.plans[name] = self._as_branch(self.in_flight[name], self.plans[name])
        self._sampler.update(self.trials)
        return name

    def end(self, name: str, result: RunResult | None, failure: Failure | None) -> None:
        super().end(name, result, failure)
        self._sampler.update(self.trials)

    def remove_checkpoints(self, trial: Trial) -> None:
        """A chain keeps the last checkpoint before its longest cooldown, so that it can also grow later."""
        if trial.status != "completed":
            super().remove_checkpoints(trial)
        chain = self._chain(trial.values)
        if self._base.train.keep_checkpoints == "all" or any(one.name in self.in_flight for one in chain):
            return
        completed = [one for one in chain if one.status == "completed"]
        for one in completed:
            kept = {self._ladder.branch_step(one.values[STEPS])} if one is completed[-1] else set()
            self.folder.run_of(one).checkpoints().remove_all(but=kept.__contains__)

    def _take(self) -> Trial | None:
        trial = super()._take()
        if trial and (cause := self._diverged_before(trial)):
            self._set(trial, "skipped", f"It would go on from {cause.name}, which diverged.")
            self._on_skip(trial)
            trial = None
        if not trial:
            self._sampler.update(self.trials)
        return trial

    def _as_branch(self, trial: Trial, plan: TrialPlan) -> TrialPlan:
        """Without a checkpoint to branch from, a trial takes the same steps itself."""
        init_from, corpus, run = None, plan.corpus, self.folder.run_of(trial)
        if run.checkpoints().newest():
            frozen = run.frozen()
            init_from, corpus = frozen.recipe.train.init_from, frozen.corpus
        else:
            for shorter in reversed(self._shorter(trial)):
                parent, step = self.folder.run_of(shorter), self._ladder.branch_step(shorter.values[STEPS])
                usable = shorter.status == "completed" and step < self._ladder.branch_step(plan.steps)
                if usable and parent.checkpoints().at(step):
                    init_from = f"{parent.uri}@{step}"
                    corpus = with_branch_point(corpus, parent.frozen(), step)
                    break
        train = plan.recipe.train.model_copy(update={"init_from": init_from})
        return replace(plan, recipe=plan.recipe.model_copy(update={"train": train}), corpus=corpus, rungs={})

    def _diverged_before(self, trial: Trial) -> Trial | None:
        return next((one for one in self._shorter(trial) if one.status == "diverged"), None)

    def _shorter(self, trial: Trial) -> list[Trial]:
        return [one for one in self._chain(trial.values) if one.values[STEPS] < trial.values[STEPS]]

    def _chain(self, values: Values) -> list[Trial]:
        """The trials of one width and rate, shortest first."""
        keys = self._ladder.width_key, RATE
        chain = (one for one in self.trials if all(one.values[key] == values[key] for key in keys))
        return sorted(chain, key=lambda one: one.values[STEPS])

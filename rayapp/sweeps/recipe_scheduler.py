"""The scheduler of a recipe's sweep. It samples and scores trials, and stores each change so as to resume."""

from collections.abc import Callable

from rayapp import storage
from rayapp.cluster import Failure
from rayapp.errors import Damaged, Diverged, UserError, brief
from rayapp.runs.checkpoints import DamagedCheckpoint
from rayapp.runs.events import Event, FlopsCounted, Saved, Started, StepDone
from rayapp.runs.results import RunResult
from rayapp.runs.step_scores import latest_scores
from rayapp.sweeps import asha
from rayapp.sweeps.folder import RETRYABLE, UNFINISHED, SweepFolder, Trial
from rayapp.sweeps.plans import TrialPlan, TrialPlanner
from rayapp.sweeps.samplers import Sampler
from rayapp.sweeps.scheduler import Scheduler


class RecipeScheduler(Scheduler):
    def __init__(self, folder: SweepFolder, planner: TrialPlanner, on_skip: Callable[[Trial], None]) -> None:
        self.folder, self.planner, self._on_skip = folder, planner, on_skip
        self.plans: dict[str, TrialPlan] = {}
        """The plans of the trials in flight."""
        self._settings, self._base = planner.space.settings, planner.space.base
        self._uses_asha, minutes = self._settings.scheduler == "asha", self._settings.minutes
        trials = folder.trials()
        queue = [trial for trial in trials if trial.status in (*UNFINISHED, *RETRYABLE)]
        stopped = [trial for trial in trials if trial.status == "stopped"]
        queue += asha.promotable(trials) if self._uses_asha else stopped
        super().__init__(trials, queue, self._base.cluster.max_failures, minutes and 60 * minutes)
        self._sampler = self._sampler_class()(self._settings, self._base.seed, planner.skip_reason, trials)

    @property
    def left(self) -> int:
        return super().left + self._sampler.left

    def next(self) -> str | None:
        if name := super().next():
            self.plans[name] = self.planner.plan(self.in_flight[name])
        return name

    def handle_event(self, name: str, event: Event) -> None:
        trial, plan = self.in_flight[name], self.plans[name]
        if isinstance(event, Started):
            trial.steps, trial.parameters = event.taken, event.parameters[0]
        elif isinstance(event, FlopsCounted):
            trial.flops_per_token = event.per_token
        elif isinstance(event, Saved):
            self._failures[name] = 0
            self._save(trial)
        elif isinstance(event, StepDone):
            trial.steps, trial.first_loss = (
                event.step,
                trial.first_loss or (0 if event.skipped else event.loss),
            )
            trial.tokens = event.tokens
            if event.validation_loss_by_source and trial.status == "running" and not plan.task:
                score = plan.score(event.validation_loss_by_source, event.validation_metrics)
                self._on_validation(trial, plan, event.step, score)

    def end(self, name: str, result: RunResult | None, failure: Failure | None) -> None:
        """A trial that was stopped has neither a result nor a failure."""
        trial, plan = self.in_flight.pop(name), self.plans.pop(name)
        # The storage would fail every other trial too, and damage says nothing about a trial's values.
        fatal = OSError, Damaged, DamagedCheckpoint
        if failure and isinstance(failure.error, fatal) and not failure.retryable:
            raise failure.error
        if result and not (plan.task or result.validation_loss_by_source):
            self._set(trial, "failed", "No completion of its last validation got a reward.")
        elif result and trial.status != "diverged":
            trial.steps = trial.scored_at = result.steps
            trial.tokens = result.tokens
            trial.score = self._final_score(trial, plan, result)
            self._set(trial, "completed")
        elif trial.status in UNFINISHED:
            self._retry_or_fail(trial, failure)
        else:
            self._save(trial)
        self.remove_checkpoints(trial)
        waiting = {trial.name for trial in self._queue} | self.in_flight.keys()
        self._queue += [trial for trial in asha.promotable(self.trials) if trial.name not in waiting]

    def remove_checkpoints(self, trial: Trial) -> None:
        """Remove them unless the trial may be resumed, since those of a dozen trials would fill a disk."""
        if trial.status not in (*UNFINISHED, *RETRYABLE) and self._base.train.keep_checkpoints != "all":
            self.folder.run_of(trial).checkpoints().remove_all()

    def _final_score(self, trial: Trial, plan: TrialPlan, result: RunResult) -> float:
        if plan.task:
            return latest_scores(self.folder.run_of(trial), most=1)[0].cost(plan.task)
        return plan.score(result.validation_loss_by_source, result.validation_metrics)

    def _on_validation(self, trial: Trial, plan: TrialPlan, step: int, score: float) -> None:
        trial.score, trial.scored_at, rung = score, step, plan.rungs.get(step)
        if plan.has_diverged(score, trial.first_loss):
            reason = f"Its score at step {step:,} is {score:,.1f}, far worse than guessing."
            self._set(trial, "diverged", reason)
            return
        behind = rung is not None and self._falls_behind(trial, rung, score, self._settings.reduction)
        self._set(trial, "stopped" if behind and self._uses_asha else "running")

    def _take(self) -> Trial | None:
        """The next trial of the queue, or else a new one. None if that had to be skipped."""
        if self._queue:
            return super()._take()
        if (values := self._sampler.sample(self.trials)) is None:
            return None
        trial = Trial(self.trials[-1].number + 1 if self.trials else 1, values)
        self.trials.append(trial)
        # Any files in its folder are left from a trial whose record was deleted.
        storage.remove_folder(self.folder.run_of(trial).uri)
        if reason := self.planner.skip_reason(values):
            self._set(trial, "skipped", reason)
            self._on_skip(trial)
            return None
        return trial

    def _sampler_class(self) -> type[Sampler]:
        if self._settings.search != "optuna":
            return Sampler
        from rayapp.sweeps.optuna_sampler import OptunaSampler

        return OptunaSampler

    def _reason(self, error: Exception) -> str:
        if isinstance(error, Diverged):  # Its advice is for a single run.
            return f"{error.finding}."
        return str(error) if isinstance(error, UserError) else brief(error)

    def _save(self, trial: Trial) -> None:
        trial.sweep_seconds = self.seconds
        self.folder.save(trial)

"""Ray Tune, as the driver sees it. Tune reserves, queues and reuses processes; a `Search` makes the decisions.

Tune's own state is thrown away: it is a pickle, and a restored scheduler would have forgotten its rungs.
"""

import functools
import logging
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic

import ray
from ray import tune
from ray.tune.execution import class_cache
from ray.tune.experiment import Trial
from ray.tune.search import Searcher, SearchGenerator

from rayapp.cluster.autoscaler import not_on_nodes
from rayapp.cluster.environment import WithCredentials, temporary_environment
from rayapp.cluster.fitter import Result
from rayapp.cluster.hangs import Hang
from rayapp.cluster.heartbeat import BEAT_SECONDS
from rayapp.cluster.interface import Failure, Search
from rayapp.cluster.mailbox import start_mailbox
from rayapp.cluster.nodes import Nodes
from rayapp.cluster.placement import TrialSlots, plural
from rayapp.cluster.ray_train import crash_failure
from rayapp.cluster.ray_trial import TrialActor, TrialUpdate
from rayapp.cluster.storage_check import StorageCheck
from rayapp.cluster.trial_capacity import TrialCapacity
from rayapp.cluster.watchdog import Watchdog

_FIRST_REMINDER_SECONDS = 20
_REMINDER_SECONDS = 60
WatchdogMaker = Callable[[Callable[[str], None]], Watchdog]


def run_trials(
    search: Search[Result],
    slots: TrialSlots,
    nodes: Nodes,
    storage_check: StorageCheck,
    new_watchdog: WatchdogMaker,
    scratch: str,
    note: Callable[[str], None],
) -> None:
    relay = _Relay(search, TrialCapacity(slots, nodes, note), storage_check, new_watchdog, note)
    settings = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots.count),
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
        # Or Tune would itself restart a preempted trial, which the search may have handed out again.
        "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }
    # It complains of missing the files that it was told not to write.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    with temporary_environment(settings), ExitStack() as cleanup:
        # Tune would put keys in the runtime environment, which Ray logs and shows.
        secrets = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if name.startswith("AWS_")}
        class_cache.ENV_VARS_TO_PROPAGATE -= secrets
        cleanup.callback(class_cache.ENV_VARS_TO_PROPAGATE.update, secrets)
        tune.Tuner(
            tune.with_resources(TrialActor, lambda config: _reservation(slots, config["avoided"])),
            tune_config=tune.TuneConfig(
                search_alg=_OpenEndedSearch(_Searcher(relay)),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["trial"],
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch,
                verbose=0,
                callbacks=[relay],
                stop=relay,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if relay.error:
        raise relay.error


def _reservation(slots: TrialSlots, avoided: list[str]) -> tune.PlacementGroupFactory:
    workers = [{slots.kind: slots.per_worker}] * slots.workers
    # With several workers the trial's own process reserves nothing, and Ray Train fills the bundles.
    return tune.PlacementGroupFactory(
        workers if slots.workers == 1 else [{}, *workers],
        strategy="STRICT_PACK" if slots.on_one_node else "PACK",
        bundle_label_selector=[not_on_nodes(set(avoided))] * slots.workers if avoided else None,
    )


def _keeping_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the search's first error, and do nothing after it. Tune would turn it into a traceback of its own."""

    @functools.wraps(method)
    def guarded(relay: "_Relay[Result]", *arguments: Any, **options: Any) -> Any:
        try:
            return None if relay.error else method(relay, *arguments, **options)
        except Exception as error:
            relay.error = error
            return None

    return guarded


class _Relay(tune.Callback, tune.Stopper, Generic[Result]):
    """Connects Tune's trials to the search's. A trial that is tried again is a new one to Tune."""

    def __init__(
        self,
        search: Search[Result],
        capacity: TrialCapacity,
        storage_check: StorageCheck,
        new_watchdog: WatchdogMaker,
        note: Callable[[str], None],
    ) -> None:
        self.search, self._capacity, self._storage_check, self._note = search, capacity, storage_check, note
        self._slots = capacity.slots
        self._names: dict[str, str] = {}
        self._running: dict[str, Trial] = {}
        self._mailbox, self._new_watchdog, self._watched_at = start_mailbox(), new_watchdog, 0.0
        self._watchdogs: dict[str, Watchdog] = {}
        """By name, so that a trial that is tried again keeps its pace."""
        self._hangs: dict[str, Hang] = {}
        self._remind_at = time.monotonic() + _FIRST_REMINDER_SECONDS
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles all that it is given, for a restore that never comes."""
        return object, ()

    def __call__(self, trial_id: str, result: Any) -> bool:
        """Tune never stops a single trial: the trial is asked to, and ends by itself."""
        return False

    def stop_all(self) -> bool:
        return bool(self.error) or (self.search.halted and not self._running)

    @_keeping_errors
    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if len(self._names) >= self._capacity.at_once or not (name := self.search.next()):
            return None
        self._names[trial_id] = name
        return {"trial": name, "avoided": sorted(self._capacity.avoided)}

    @_keeping_errors
    def on_trial_start(self, trial: Trial, **_: Any) -> None:
        name = self._names[trial.trial_id]
        job = WithCredentials(self.search.begin(name))
        self._running[trial.trial_id] = trial
        if name not in self._watchdogs:
            self._watchdogs[name] = self._new_watchdog(functools.partial(self.search.handle_event, name))
        self._watchdogs[name].reset()
        actor = trial.temporary_state.ray_actor
        actor.begin.remote(job, self._slots, self._storage_check, self._mailbox, trial.trial_id)

    @_keeping_errors
    def on_trial_result(self, trial: Trial, result: dict[str, Any], **_: Any) -> None:
        name = self._names[trial.trial_id]
        update: TrialUpdate[Result] = pickle.loads(result["update"])
        for event in update.events:
            self.search.handle_event(name, event)
        if update.ended:
            self._end(trial, update.result, update.failure)
        elif self.search.must_stop(name):
            trial.temporary_state.ray_actor.request_stop.remote()

    @_keeping_errors
    def on_trial_error(self, trial: Trial, **_: Any) -> None:
        if trial.trial_id in self._names:  # Otherwise it has ended, and retired its process.
            with open(trial.error_file, encoding="utf-8") as file:
                self._end(trial, None, crash_failure(RuntimeError(file.read()), self._slots.kind))

    @_keeping_errors
    def on_step_begin(self, **_: Any) -> None:
        now, slots = time.monotonic(), self._slots
        if self._running and now - self._watched_at >= BEAT_SECONDS:
            self._watched_at = now
            self._end_hung_trials(now)
        if self._running:
            self._remind_at = now + _FIRST_REMINDER_SECONDS
        elif now >= self._remind_at:
            self._remind_at = now + _REMINDER_SECONDS
            self._note(
                f"Waiting for {plural(slots.workers * slots.per_worker, f'free {slots.kind}')} for a trial."
            )

    def _end_hung_trials(self, now: float) -> None:
        """Tune reports each as an error, once its process has died."""
        latest = ray.get(self._mailbox.beats.remote(list(self._running)))
        for (trial_id, trial), beats in zip(self._running.items(), latest, strict=True):
            watchdog = self._watchdogs[self._names[trial_id]]
            if trial_id not in self._hangs and (hang := watchdog.check(beats, now)):
                self._hangs[trial_id] = hang
                ray.kill(trial.temporary_state.ray_actor)

    def _end(self, trial: Trial, result: Result | None, failure: Failure | None) -> None:
        name = self._names.pop(trial.trial_id)
        self._running.pop(trial.trial_id, None)
        if (hang := self._hangs.pop(trial.trial_id, None)) and result is None:
            failure = Failure(hang, retryable=True, node=hang.link and hang.link[0])
        self.search.end(name, result, failure and self._capacity.record(failure, name, len(self._running)))


class _Searcher(Searcher):
    def __init__(self, relay: _Relay[Result]) -> None:
        super().__init__()
        self.relay = relay

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self.relay.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None: ...

    def save(self, checkpoint_path: str) -> None: ...


class _OpenEndedSearch(SearchGenerator):
    def is_finished(self) -> bool:
        """Tune asks anew each time. While this is true, it keeps no idle process for a next trial."""
        return bool(self.searcher.relay.error) or not self.searcher.relay.search.has_more

"""Ray Tune, as the driver sees it. Tune reserves, queues and reuses processes; a `Search` makes the decisions.

Tune's own state is thrown away: it is a pickle, and a restored scheduler would have forgotten its rungs.
"""

import logging
import os
import pickle
import time
import uuid
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.tune.execution import class_cache
from ray.tune.search import Searcher, SearchGenerator

from rayapp.cluster.autoscaler import not_on_nodes
from rayapp.cluster.credentials import WithCredentials
from rayapp.cluster.interface import Failure, Nodes, Search
from rayapp.cluster.placement import Slots
from rayapp.cluster.ray_trial import News, TrialActor
from rayapp.cluster.storage_check import StorageCheck
from rayapp.cluster.trainer import unreported
from rayapp.cluster.trial_capacity import TrialCapacity

_FIRST_REMINDER_SECONDS = 20
_REMINDER_SECONDS = 60


def run_trials(
    search: Search,
    slots: Slots,
    nodes: Nodes,
    storage_check: StorageCheck | None,
    scratch: str,
    note: Callable[[str], None],
) -> None:
    relay = _Relay(search, TrialCapacity(slots, nodes, note), storage_check, note)
    settings = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots.count),
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
        # Or Tune would itself restart a preempted trial, which the search may have handed out again.
        "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }
    logging.getLogger("ray.tune.analysis").setLevel(
        logging.ERROR
    )  # It misses the files that it was told not to write.
    # Tune would put keys in the runtime environment, which Ray logs and shows.
    harmless = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    with patch.dict(os.environ, settings), patch.object(class_cache, "ENV_VARS_TO_PROPAGATE", harmless):
        tune.Tuner(
            tune.with_resources(TrialActor, lambda config: _reservation(slots, config["avoided"])),
            tune_config=tune.TuneConfig(
                search_alg=_Trials(_Suggestions(relay)),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["trial"],
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch,
                verbose=0,
                callbacks=[_Callbacks(relay)],
                stop=_Stopper(relay),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    relay.finish()


def _reservation(slots: Slots, avoided: list[str]) -> tune.PlacementGroupFactory:
    workers = [{slots.kind: slots.each}] * slots.workers
    # With several workers the trial's own process reserves nothing, and Ray Train fills the bundles.
    return tune.PlacementGroupFactory(
        workers if slots.workers == 1 else [{}, *workers],
        bundle_label_selector=[not_on_nodes(set(avoided))] * slots.workers if avoided else None,
    )


class _Relay:
    """Between Tune's trials and the search's. A trial that is tried again is a new one to Tune."""

    def __init__(
        self,
        search: Search,
        room: TrialCapacity,
        storage_check: StorageCheck | None,
        note: Callable[[str], None],
    ) -> None:
        self._search, self._room, self._storage_check, self._note = search, room, storage_check, note
        self._slots = room.slots
        self._names: dict[str, str] = {}
        self._begun: set[str] = set()
        self._error: Exception | None = None
        self._remind_at = time.monotonic() + _FIRST_REMINDER_SECONDS

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles all that it is given, for a restore that never comes."""
        return object, ()

    @property
    def has_more(self) -> bool:
        return not self._error and self._search.has_more

    @property
    def is_over(self) -> bool:
        return bool(self._error) or (self._search.halted and not self._begun)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Tune would turn the search's error into a traceback of its own."""
        try:
            return None if self._error else action(*arguments)
        except Exception as error:
            self._error = error
            return None

    def finish(self) -> None:
        if self._error:
            raise self._error

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if len(self._names) >= self._room.at_once or not (name := self._search.next()):
            return None
        self._names[trial_id] = name
        return {"trial": name, "avoided": sorted(self._room.avoided)}

    def begin(self, trial: Any) -> None:
        job = WithCredentials(self._search.begin(self._names[trial.trial_id]))
        self._begun.add(trial.trial_id)
        trial.temporary_state.ray_actor.begin.remote(job, self._slots, self._storage_check)

    def hear(self, trial: Any, news: News) -> None:
        name = self._names[trial.trial_id]
        for event in news.events:
            self._search.hear(name, event)
        if news.ended:
            self._end(trial, news.result, news.failure)
        elif self._search.must_stop(name):
            trial.temporary_state.ray_actor.halt.remote()

    def lose(self, trial: Any) -> None:
        if trial.trial_id not in self._names:  # It has ended, and retired its process.
            return
        with open(trial.error_file, encoding="utf-8") as file:
            failure = unreported(RuntimeError(file.read()), self._slots.kind)
        self._end(trial, None, failure)

    def remind(self) -> None:
        now, slots = time.monotonic(), self._slots
        if self._begun:
            self._remind_at = now + _FIRST_REMINDER_SECONDS
        elif now >= self._remind_at:
            self._remind_at = now + _REMINDER_SECONDS
            count = slots.workers * slots.each
            self._note(f"Waiting for {count} free {slots.kind}{'s' * (count > 1)} for a trial.")

    def _end(self, trial: Any, result: Any, failure: Failure | None) -> None:
        name = self._names.pop(trial.trial_id)
        self._begun.discard(trial.trial_id)
        self._search.end(name, result, failure and self._room.after(failure, name, len(self._begun)))


class _Suggestions(Searcher):
    def __init__(self, relay: _Relay) -> None:
        super().__init__()
        self.relay = relay

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self.relay.guarded(self.relay.suggest, trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None: ...

    def save(self, checkpoint_path: str) -> None: ...


class _Trials(SearchGenerator):
    def is_finished(self) -> bool:
        """Asked anew each time. While it holds, Tune keeps no idle process for a next trial."""
        return not self.searcher.relay.has_more


class _Callbacks(tune.Callback):
    def __init__(self, relay: _Relay) -> None:
        self._relay = relay

    def on_step_begin(self, **_: Any) -> None:
        self._relay.remind()

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self._relay.guarded(self._relay.begin, trial)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: Any) -> None:
        self._relay.guarded(self._relay.hear, trial, pickle.loads(result["news"]))

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        self._relay.guarded(self._relay.lose, trial)


class _Stopper(tune.Stopper):
    def __init__(self, relay: _Relay) -> None:
        self._relay = relay

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._relay.is_over

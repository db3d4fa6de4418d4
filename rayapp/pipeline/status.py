"""`status`: find runs and sweeps, and tell how they are doing from their files alone."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rayapp import storage
from rayapp.errors import UserError, brief
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import LeaseWatcher
from rayapp.runs.segments import MERGED
from rayapp.runs.status import (
    RUN_FILE,
    SWEEP_FILE,
    TRIAL_STATES,
    LastFault,
    Status,
    StatusRecord,
    after_silence,
    read_record,
)
from rayapp.runs.status_reader import Jobs, collecting, record_of_holder, run_status, status_of
from rayapp.sweeps.folder import UNFINISHED, SweepFolder

DEFAULT_STORAGE = "runs"
FOLLOW_SECONDS = 2.0
# While following, what has ended is read again this rarely.
_ENDED_SECONDS = 60
_AT_ONCE = 32
_OF_A_RUN = {RUN_FILE, "run.json", "summary.json", MERGED}

Found = Status | list[Status]
"""A list for a storage."""


def as_list(found: Found) -> list[Status]:
    return found if isinstance(found, list) else [found]


class StatusReader:
    def __init__(self, name: str) -> None:
        uri = storage.find(name)
        if not (uri or "/" in name):
            uri = storage.find(storage.join(DEFAULT_STORAGE, name))
        if not uri:
            raise UserError(
                f"There is no folder {name}. Name a run's folder, or the storage that holds runs."
            )
        self._name, self._uri = name, uri
        self._leases = LeaseWatcher()
        self._ended: dict[str, list[Status]] = {}

    def read(self) -> Found:
        uri, names = self._uri, set(storage.list_names(self._uri))
        above, _, last = uri.rpartition("/")
        if (
            above.endswith("/trials")
            and names & {"trial.json", *_OF_A_RUN}
            and (run := RunFolder.at(uri)).sweep
        ):
            return self._trial(run, Jobs(run.sweep, self._leases))
        if last == "trials" and any(
            storage.exists(storage.join(above, one)) for one in (SWEEP_FILE, "sweep.json")
        ):
            return self._sweep(Jobs(RunFolder(above), self._leases))
        if found := self._folder(uri, names):
            return max(found, key=lambda one: (one.state == "running", one.updated or 0))
        inside = [storage.join(uri, name) for name in sorted(names - {"tokens"})]
        found = self._each(self._folder_among_others, inside)
        if not found and names and "tokens" not in names:
            raise UserError(f"{self._name} is not the folder of a run or a sweep, and holds none.")
        return found

    def follow(self) -> Iterator[Found]:
        """Yields the status every few seconds. The last is the first with nothing running."""
        forgotten, found = time.monotonic(), self.read()
        while any_running(found):
            yield found
            time.sleep(FOLLOW_SECONDS)
            if time.monotonic() - forgotten > _ENDED_SECONDS:
                forgotten, self._ended = time.monotonic(), {}
            if not any_running(found := self.read()):
                # A job lets go of its run for a moment to rebuild a damaged shard, and another may have begun.
                time.sleep(FOLLOW_SECONDS / 2)
                self._ended = {}
                found = self.read()
        yield found

    def _each(self, read: Callable[[str], list[Status]], uris: list[str]) -> list[Status]:
        def read_unless_ended(uri: str) -> list[Status]:
            found = self._ended[uri] if uri in self._ended else read(uri)
            if not any_running(found):
                self._ended[uri] = found
            return found

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return [one for found in pool.map(read_unless_ended, uris) for one in found]

    def _folder_among_others(self, uri: str) -> list[Status]:
        try:
            return self._folder(
                uri, set(storage.list_names(uri)) - {RunFolder(uri).name}
            )  # A file lists itself.
        except ConnectionError:
            raise
        except OSError as error:
            return [
                Status(
                    RunFolder(uri).name, uri, "run", "unknown", warnings=[f"Cannot read it: {brief(error)}"]
                )
            ]

    def _folder(self, uri: str, names: set[str]) -> list[Status]:
        if not names & {"lease", "trials", "sweep.json", *_OF_A_RUN}:
            return []
        jobs = Jobs(RunFolder(uri), self._leases)
        is_sweep = "trials" in names and storage.exists(jobs.folder.path(SWEEP_FILE))
        is_sweep |= "sweep.json" in names
        is_run = names & _OF_A_RUN or (jobs.holder and not is_sweep)
        runs = [run_status(jobs.folder, *jobs.of(RUN_FILE))] if is_run else []
        return runs + ([self._sweep(jobs)] if is_sweep else [])

    def _sweep(self, jobs: Jobs) -> Status:
        folder, (record, holder, warnings) = jobs.folder, jobs.of(SWEEP_FILE)
        uris = [folder.path("trials", name) for name in SweepFolder(folder).trial_names()]
        trials = self._each(lambda uri: [self._trial(RunFolder(uri, folder), jobs)], uris)
        if not record:
            complete = storage.exists(folder.path("best.yaml")) and not any(
                one.state == "running" or (one.state != "finished" and one.last_checkpoint) for one in trials
            )
            record = record_of_holder(holder) or StatusRecord(state="finished" if complete else "stopped")
        status = status_of(folder, record, holder, warnings)
        running = [one for one in trials if one.state == "running"]
        counts = ", ".join(
            f"{count:,} {state}" for state, count in Counter(one.state for one in trials).items()
        )
        plain = trials and status.state != "failed" and status.phase in (None, "training")
        faults = filter(None, (one.last_fault for one in (status, *trials)))
        return replace(
            status,
            kind="sweep",
            message=f"Trials: {counts}" if plain else status.message,
            step=sum(one.step for one in trials),
            tokens_per_second=sum(one.tokens_per_second or 0 for one in running) or None,
            workers=sum(one.workers or 0 for one in running) or None,
            last_fault=max(faults, key=lambda fault: fault.time, default=None),
            trials=trials,
        )

    def _trial(self, run: RunFolder, jobs: Jobs) -> Status:
        """The sweep's record of a trial says how it ended, and its own status file how it is doing."""
        sweep, holder, _ = jobs.of(SWEEP_FILE)
        record = trial = None
        warnings: list[str] = []
        with collecting(warnings):
            record = read_record(run.path(RUN_FILE))
        with collecting(warnings):
            trial = SweepFolder(jobs.folder).read(run.name)
        if sweep and not (record and record.job == sweep.job):  # This job has not started it.
            holder = None
        if record and record.state == "running" and not (holder and holder.alive):
            asked_to_stop = sweep and sweep.job == record.job and sweep.state == "stopped"
            record = after_silence(replace(record, phase="stopping") if asked_to_stop else record)
        status = replace(run_status(run, record, holder, warnings), kind="trial")
        if not trial:
            return status
        begun = trial.status == "running" and status.state == "stopped"  # Its status file is yet to come.
        if (trial.status == "waiting" or begun) and sweep and sweep.state == "running":
            return replace(status, state="running", phase="starting", message=None)
        if trial.status in UNFINISHED and (record or trial.status != "paused"):
            return status
        state, fault = TRIAL_STATES[trial.status], status.last_fault
        if state == "failed" and not fault:
            fault = LastFault(trial.reason, trial.steps, status.updated or 0.0)
        outcome = "Stopped early, as it fell behind." if trial.status == "stopped" else trial.reason or None
        ended = replace(status, phase=None, seconds_left=None, seconds_since_step=None, host=None)
        return replace(
            ended, state=state, message=outcome, last_fault=fault, step=max(status.step, trial.steps)
        )


def any_running(found: Found) -> bool:
    return any(one.state == "running" for one in as_list(found))

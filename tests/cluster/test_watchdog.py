"""What counts as a hang or a slow node, and who is named, with scripted heartbeats and a clock that jumps."""

import pytest

from rayapp.cluster.hangs import Findings
from rayapp.cluster.heartbeat import Heartbeat, Stall, WorkerProcess
from rayapp.cluster.watchdog import Watchdog
from rayapp.runs.activity import Phase

SLEEPING, WAITING = Stall("in sleep", 5), Stall("in all_reduce", 6, waiting=True)
IN_BACKWARD = Stall("in backward", 6)


def beat(rank, now, step, phase=Phase.STEP, stall=None, workers=2, node=None, finished=Phase, work=(0, 0)):
    process = WorkerProcess(name := node or "abc"[rank], name, 100 + rank, 0, 0, 0)
    progress = 10 * step + phase
    return Heartbeat(rank, workers, process, now, phase, step, progress, frozenset(finished), *work, stall)


class Run:
    def __init__(self, hang_seconds=45, object_store=False):
        self.now, self.notes, self.findings, self.ended = 0, [], Findings(), []
        self.watchdog = Watchdog(hang_seconds, object_store, self.examine, self.notes.append)
        self.restart()

    def examine(self, beats, silent, end):
        self.ended += silent if end else []
        return self.findings

    def restart(self, step=0):
        self.watchdog.reset()
        self.step, self.beats, self.finished = step, {}, set()

    def spend(self, seconds, phase=Phase.STEP, stalls=(SLEEPING, WAITING), silent=()):
        """Return the seconds after which it was taken for a hang, if it was."""
        self.step += phase in (Phase.FIRST_STEP, Phase.STEP)
        for spent in range(seconds):
            self.now += 1
            for rank, stall in enumerate(stalls):
                if not (spent and rank in silent):
                    self.beats[rank] = beat(
                        rank,
                        self.now,
                        self.step,
                        phase,
                        stall if spent else None,
                        len(stalls),
                        None,
                        self.finished,
                    )
            if hang := self.watchdog.check(self.beats, self.now):
                self.message = str(hang)
                return spent
        self.finished.add(phase)
        return None

    def train(self, *step_seconds, **options):
        assert self.spend(step_seconds[0], Phase.FIRST_STEP, **options) is None
        assert [self.spend(seconds, **options) for seconds in step_seconds[1:]].count(None) == len(
            step_seconds
        ) - 1
        return self


def quick(**options):
    return Run(**options).train(*[1] * 8)


@pytest.mark.parametrize(
    ("stalls", "named"),
    [
        ((SLEEPING, WAITING), "Worker 0 on a hangs in step 9, with no progress for 45 s: it is in sleep."),
        ((IN_BACKWARD, SLEEPING), "Worker 1 on b hangs in step 9"),
        ((SLEEPING, SLEEPING), "Workers 0, 1 on a, b hang in step 9"),
        ((WAITING, WAITING), "The workers hang in step 9: all have waited for each other"),
    ],
)
def test_the_worker_that_the_others_wait_for_is_named(stalls, named):
    run = quick()
    assert run.spend(999, stalls=stalls) == 45
    assert run.message.startswith(named)


@pytest.mark.parametrize("phase", list(Phase))
def test_a_stopped_process_is_found_in_any_phase(phase):
    run = Run().train(*[200] * 8)
    run.findings = Findings({1}, {1: "in f"})
    assert run.spend(999, phase, (WAITING, None), silent=[1]) == 45
    assert "Worker 1 on b hangs" in run.message and "a signal has stopped its process 101 in f" in run.message


def test_holding_the_gil_is_a_hang_only_beyond_the_phases_time():
    run = quick()
    run.findings = Findings(places={0: "in f"})
    assert (run.spend(500, Phase.CHECKPOINT, silent=[0]), run.ended) == (None, [])
    assert (run.spend(999, silent=[0]), run.ended) == (45, [0])
    assert "native code" in run.message


def test_phases_that_take_long_are_no_hangs_and_are_reported():
    run = Run()
    assert run.spend(3000, Phase.STARTING) is None
    assert run.notes == ["Worker 0 on a has spent 5 minutes while starting. It is in sleep."]
    run.train(800, 1, 1, 1, 1, 1)
    for seconds, phase in (
        (800, Phase.VALIDATION),
        (3000, Phase.CHECKPOINT),
        (1, Phase.STEP),
        (2000, Phase.VALIDATION),
    ):
        assert run.spend(seconds, phase) is None
    assert run.spend(999) == 45  # None of them has made a step's limit longer.
    assert run.spend(9000, Phase.FINISHING) is None


def test_slow_and_uneven_steps_set_the_limit():
    run = Run().train(100, 30, 250, 20, 20, 20, 20, 600, 10)
    assert run.spend(9999) == 1800


def test_one_slow_step_is_forgotten_in_time():
    assert Run().train(1, 1, 1, 1, 1, 1, 40, *[1] * 100).spend(999) == 120
    assert Run().train(1, 1, 1, 1, 1, 1, 40, *[1] * 4100).spend(999) == 45


def test_fewer_workers_get_longer():
    run = Run().train(*[100] * 8)
    run.restart(8)
    assert run.train(*[1] * 8, stalls=[SLEEPING]).spend(999, stalls=[SLEEPING]) == 600


@pytest.mark.parametrize(
    ("sign", "object_store", "seconds"),
    [
        ("compiling", False, 1845),
        ("in_request", False, 1845),
        ("reading", True, 1845),
        ("reading", False, 45),
    ],
)
def test_compiling_and_a_stores_retries_are_waited_for_but_not_for_ever(sign, object_store, seconds):
    stalls = WAITING, SLEEPING._replace(**{sign: True})
    assert quick(object_store=object_store).spend(9999, stalls=stalls) == seconds


def test_time_in_which_the_driver_was_suspended_does_not_count():
    run = quick()
    assert run.watchdog.check(run.beats, run.now + 3600) is None


def test_a_slow_step_that_was_killed_gets_through_and_the_limit_returns():
    run, outcomes = quick(), []
    for _ in range(3):
        outcomes.append(run.spend(300))
        if outcomes[-1]:
            run.restart(6)
            run.train(1, 1)
    assert outcomes == [45, 135, None]
    run = quick()
    assert run.spend(999) == 45
    run.restart(6)
    assert run.train(*[1] * 10).spend(999) == 45


def test_it_can_be_turned_off():
    assert quick(hang_seconds=None).spend(9999, silent=[0]) is None


@pytest.mark.parametrize(
    ("seconds", "tokens", "until", "named"),
    [
        ((0.2, 0.2, 0.5), (8, 8, 8), 99, True),
        ((0.2, 0.2, 0.5), (8, 8, 8), 9, False),  # For a moment.
        ((0.2, 0.2, 0.4), (8, 8, 16), 99, False),  # It has more rows.
        ((0.2, 0.2, 0.2), (8, 8, 4), 99, False),  # It holds nobody up.
        ((0.02, 0.02, 0.05), (8, 8, 8), 99, False),  # Too little of the step to matter.
    ],
)
def test_a_steadily_slow_node_is_named_once(seconds, tokens, until, named):
    run, spent = Run(), [0, 0, 0]
    for step in range(1, 99):
        spent = [total + seconds[rank * (step < until)] for rank, total in enumerate(spent)]
        work = [(spent[rank], step * tokens[rank]) for rank in range(3)]
        run.watchdog.check(
            {rank: beat(rank, step, step, workers=3, work=work[rank]) for rank in range(3)}, step
        )
    expected = "The node c is slow: the forward passes of worker 2 take 2.5 times as long"
    assert [note[: len(expected)] for note in run.notes] == [expected] * named

"""The retry loop and the supervisor's decisions, with scripted nodes and workers and a clock that jumps."""

import errno
import functools
import threading
from types import SimpleNamespace

import pytest

from rayapp import UserError
from rayapp.cluster import supervisor
from rayapp.cluster.fitter import Fitter
from rayapp.cluster.hangs import Findings
from rayapp.cluster.interface import Failure
from rayapp.cluster.placement import Autoscaler, NodeStatus, WorkerRequest
from rayapp.cluster.ray_worker import failure_of
from rayapp.cluster.watchdog import Watchdog
from rayapp.errors import OutOfMemory, TooFewWorkers, UnfitNode
from rayapp.runs.events import Saved, Started
from tests.cluster.test_watchdog import SLEEPING, WAITING, beat

FAULT = Failure(RuntimeError("NCCL error"), retryable=True)


class World(threading.Event, Fitter):
    """The nodes, each with one GPU; the clock; and the user's wish to stop."""

    def __init__(self, nodes, script):
        super().__init__()
        self.training_began, self.links = False, []
        self.up, self.mute, self.draining, self.script = set(nodes), set(), set(), dict(script)
        self.now, self.attempts, self.told, self.asked, self.autoscaler = 0.0, [], [], [], None

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 5000, self.told
        for due in [due for due in self.script if due <= self.now]:
            self.script.pop(due)(self)

    wait = sleep

    def runner(self, on_event, stop, inputs):
        launch = functools.partial(Workers, self)
        watchdog = Watchdog(45, False, lambda *_: Findings(silent_links=self.links), on_event)
        return supervisor.Supervisor(self.wanted, self, launch, on_event, stop, 2, watchdog).run_once

    def exclude_until_linked(self, node, peer):
        self.draining.add(node)
        self.links = []

    def exclude(self, node):
        self.draining.add(node)

    def status(self, kind):
        total = dict.fromkeys(self.up - self.draining, 1)
        held = [node for attempt in self.attempts if not attempt.closed for node in attempt.nodes]
        return NodeStatus(set(self.up), self.draining, total, {node: int(node not in held) for node in total})

    def unreachable(self, nodes):
        return self.mute & set(nodes)

    def request(self, kind, count):
        if self.asked[-1:] != [count]:
            self.asked.append(count)

    def name(self, node):
        return node


class Workers:
    def __init__(self, world, function, placement):
        self.function = function
        self.world, self.nodes, self.began = world, placement.nodes, world.now
        self.ended = self.closed = self.saved = False
        self.result = self.failure = self.stuck = None
        self.beats, self.step = {}, 0
        self.pending = [Started(0, 9, "", 1)]
        world.attempts.append(self)

    def poll(self, stop):
        self.world.sleep(0.5)
        self.step += not self.stuck
        for rank, node in enumerate(self.nodes):
            stall = self.stuck and (SLEEPING if node == self.stuck else WAITING)
            self.beats[rank] = beat(
                rank, self.world.now, self.step, stall=stall, workers=len(self.nodes), node=node
            )
        self.saved = stop
        self.ended = stop or bool(self.result or self.failure)
        if self.world.now < self.began + 10 or self.world.mute & set(self.nodes):
            return []
        events, self.pending = self.pending, ["step"]
        return events

    def close(self):
        self.closed = True


def finish(world):
    world.attempts[-1].result = "model"


def fail(failure):
    return lambda world: setattr(world.attempts[-1], "failure", failure)


@pytest.fixture
def supervise(monkeypatch):
    def run(nodes, script, workers=(1, 3), autoscaler=None, **options):
        run.world = world = World(nodes, script)
        world.autoscaler = autoscaler
        monkeypatch.setattr(
            supervisor, "time", SimpleNamespace(monotonic=lambda: world.now, sleep=world.sleep)
        )
        world.wanted = WorkerRequest("GPU", *workers, workers[1])
        world.result = world.fit("first", world.told.append, world, **options)
        world.groups = ["".join(attempt.nodes) + "*" * attempt.saved for attempt in world.attempts]
        world.notes = [note for note in world.told if isinstance(note, str) and note != "step"]
        return world

    return run


def test_a_vanished_machine_is_left_behind_long_before_ray_gives_it_up(supervise):
    world = supervise("abc", {20: lambda world: world.mute.add("b"), 99: finish})
    assert (world.groups, world.result) == (["abc", "ac"], "model")
    assert world.attempts[1].began < 30


def test_growth_and_preemption_save_first(supervise):
    script = {20: lambda world: world.up.add("c"), 60: lambda world: world.draining.add("a"), 99: finish}
    assert supervise("ab", script).groups == ["ab*", "abc*", "bc"]


def test_nodes_that_trickle_in_do_not_restart_the_run_each_time(supervise):
    script = {12 + 5 * n: lambda world, n=n: world.up.add(str(n)) for n in range(3)} | {200: finish}
    assert supervise("abcdefgh", script, (1, 32)).groups == ["abcdefgh*", "012abcdefgh"]


def test_it_says_what_it_waits_for_and_asks_for_the_most(supervise):
    world = supervise("a", {100: lambda world: world.up.add("b"), 200: finish}, (2, 3), Autoscaler(None))
    waiting = "Waiting for 2 GPUs: the cluster has 1, of which 1 free. Its autoscaler has been asked for 3."
    assert world.notes == [waiting] * 2
    assert (world.groups, world.asked) == (["ab"], [3, 0, 1, 0])


def test_a_stop_while_waiting_starts_nothing(supervise):
    world = supervise("", {10: World.set})
    assert (world.result, world.groups) == (None, [])


def test_lost_nodes_are_never_too_many(supervise):
    def replace(world):
        world.up = {str(world.now)}

    assert len(supervise("a", dict.fromkeys(range(20, 200, 20), replace) | {300: finish}).groups) == 10


def test_faults_are_retried_until_too_many_come_without_a_checkpoint(supervise):
    script = dict.fromkeys([30, 60, 120, 150, 200], fail(FAULT))
    with pytest.raises(UserError, match=r"Giving up after 3 failures.*NCCL error"):
        supervise("a", script | {90: lambda world: world.attempts[-1].pending.append(Saved(5))})
    assert len(supervise.world.attempts) == 5


@pytest.mark.parametrize("error", [UserError("diverged"), RuntimeError("shapes differ")])
def test_a_mistake_is_not_retried(supervise, error):
    with pytest.raises(type(error), match=str(error)):
        supervise("ab", {20: fail(Failure(error, retryable=False))})
    assert len(supervise.world.attempts) == 1


def test_recovery_replaces_the_function_for_every_later_attempt(supervise):
    too_large = fail(Failure(OutOfMemory(8), retryable=False))
    script = {20: fail(FAULT), 40: too_large, 60: lambda world: world.up.remove("b"), 99: finish}
    world = supervise("ab", script, recover=lambda error: f"after {error.rows}")
    assert [attempt.function for attempt in world.attempts] == ["first", "first", "after 8", "after 8"]
    assert (world.groups, world.result) == (["ab", "ab", "ab", "a"], "model")


def test_a_node_whose_gpu_keeps_failing_is_left_out(supervise):
    broken = fail(failure_of(UnfitNode("no CUDA"), "b"))
    assert supervise("abc", {20: broken, 22: broken, 99: finish}).groups == ["abc", "abc", "ac"]
    with pytest.raises(UnfitNode):
        supervise("abc", {2: broken})


def hang(node):
    return lambda world: setattr(world.attempts[-1], "stuck", node)


def test_a_node_whose_workers_keep_hanging_is_left_out_if_there_are_others(supervise):
    script = {20: hang("b"), 99: hang("b"), 200: finish}
    world = supervise("abc", script)
    assert world.groups == ["abc", "abc", "ac"]
    assert world.notes[0].startswith(
        "Worker 1 on b hangs in step 39, with no progress for 45 s: it is in sleep."
    )
    assert supervise("abc", script, (3, 3)).groups == ["abc"] * 3


def test_hangs_count_as_failures(supervise):
    with pytest.raises(
        UserError, match=r"Giving up after 3 failures.*Worker 0 on a hangs.*cluster.hang_seconds"
    ):
        supervise("a", dict.fromkeys([20, 99, 199], hang("a")))


def test_one_end_of_a_silent_link_is_left_out(supervise):
    cut = {19: lambda world: world.links.extend([("a", "b"), ("b", "a")]), 20: hang("nobody"), 99: finish}
    world = supervise("abc", cut)
    assert world.groups == ["abc", "ac"]
    assert "the network link from b to a has gone silent" in world.notes[0]


def test_a_model_too_large_for_the_first_nodes_waits_for_more(supervise):
    too_large = fail(Failure(TooFewWorkers("too large"), retryable=False))
    script = {2: too_large, 50: lambda world: world.up.add("b"), 99: finish}
    assert supervise("a", script).groups == ["a", "ab"]
    with pytest.raises(TooFewWorkers):
        supervise("abc", {2: too_large})


def caused(error, cause):
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "retryable"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer"), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), True),
        (ConnectionError("Could not connect to the endpoint"), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (caused(UserError("Cannot load the model"), TimeoutError()), True),
        (caused(OutOfMemory(4), RuntimeError("CUDA error: out of memory")), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (UserError("gloo.txt is empty"), False),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
    ],
)
def test_which_errors_are_retryable(error, retryable):
    assert failure_of(error, "a").retryable == retryable

"""`python gloo_workers.py RECIPE SCENARIOS` trains on several processes, with no Ray."""

import faulthandler
import functools
import json
import multiprocessing
import os
import sys
import threading
import time
from contextlib import ExitStack, nullcontext, suppress
from datetime import timedelta

import rayapp
from rayapp.cluster.local import LocalCluster, LocalWorker
from rayapp.errors import RewardFailed
from rayapp.pipeline import train as verb
from rayapp.recipe.cluster import Cluster
from rayapp.training import attempt, compiling, group
from rayapp.training.optimizer import Optimizer

FORK = multiprocessing.get_context("fork")


class ForkedCluster(LocalCluster):
    def __init__(self, workers, scenario):
        super().__init__(Cluster())
        self.workers, self.scenario = workers, scenario

    def fit(self, function, on_event, stop, inputs, recover):
        rendezvous = [FORK.Queue() for _ in range(self.workers)]
        processes = [
            FORK.Process(target=self.work, args=(function, rank, rendezvous)) for rank in range(self.workers)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * self.workers
        return function.args[0].run.result()

    def work(self, function, rank, rendezvous):
        faulthandler.dump_traceback_later(120, exit=True)  # Rather than wait for a dead peer.
        stop = threading.Event()

        def on_event(event):
            if text := event if isinstance(event, str) else getattr(event, "description", None):
                print(text, flush=True)
            if getattr(event, "step", 0) + 1 == self.scenario.get("stop_at"):
                stop.set()

        def broadcast(value):
            for queue in rendezvous if rank == 0 else ():
                queue.put(value)
            return rendezvous[rank].get()

        worker = LocalWorker("cpu", 1, on_event, stop, ExitStack())
        worker.rank, worker.workers, worker.broadcast = rank, self.workers, broadcast
        worker.workers_on_node = self.scenario.get("on_node", self.workers)
        if "gradients" in self.scenario:
            keep_first_gradients(self.scenario["gradients"], rank)
        compiling.BACKEND = "eager"  # The graph is captured, and no code is generated.
        if "collective_seconds" in self.scenario:
            export_slowly(self.scenario["collective_seconds"])
        if "always_calls" in self.scenario:  # A random model writes no call.
            always_call(self.scenario["always_calls"])
        with suppress(RewardFailed) if "fails" in self.scenario else nullcontext():
            function(worker)


def always_call(name):
    from rayapp.objectives.tool_turns import ToolRunner

    reply = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": name, "arguments": {}}}],
    }
    ToolRunner._with_calls = lambda self, episode: reply if episode.reply[-1] in self._stop_ids else None


def export_slowly(collective_seconds):
    def export(model, weights, *arguments, **options):
        def late():
            yield next(weights)
            time.sleep(collective_seconds + 1)
            yield from weights

        real(model, late(), *arguments, **options)

    real, attempt.export_trained = attempt.export_trained, export
    group.join = functools.partial(group.join, timeout=timedelta(seconds=collective_seconds))


def keep_first_gradients(path, rank):
    from safetensors.torch import save_file

    def step(self, rate):
        gradients = {name: whole(weight.grad) for weight, name in self._names.items()}
        if rank == 0:
            save_file(gradients, path)
        Optimizer.step = real
        real(self, rate)

    real, Optimizer.step = Optimizer.step, step


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


if __name__ == "__main__":
    if sys.platform == "linux":
        # Or gloo's thread would interrupt the one that holds a connection's lock, and spin until that runs again.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for scenario in json.loads(sys.argv[2]):
        cluster = ForkedCluster(scenario["workers"], scenario)
        verb.connect = lambda *_, cluster=cluster, **__: nullcontext(cluster)
        try:
            rayapp.train(sys.argv[1], scenario["overrides"])
        except rayapp.Stopped:
            assert "stop_at" in scenario or "fails" in scenario

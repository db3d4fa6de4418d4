"""Real Ray nodes that fail: how soon training goes on after a node's death, and a soak of random faults."""

import argparse
import io
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from os import environ
from pathlib import Path

import rayapp
from benchmarks.measure import llama, read_metrics, report, write_recipe
from benchmarks.nodes import Nodes
from benchmarks.paced import Pace

STEPS_FOR_EACH_FAULT, PACE_SECONDS, MOST_NODES = 30, 0.25, 3


class Job:
    def __init__(self, recipe: Path, nodes: Nodes) -> None:
        self._command = [sys.executable, "-m", "benchmarks.paced", recipe.with_name("pace"), "train", recipe]
        self._variables = environ | nodes.variables
        self.first_steps: list[float] = []
        """When each group of workers had taken a step."""
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._variables, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._follow, args=(self.process,), daemon=True).start()

    def restart(self, number: int) -> None:
        self.process.send_signal(number)
        self.process.wait()
        self.start()

    def seconds_to_train_after(self, fault: Callable[[], object]) -> float:
        began, groups = time.monotonic(), len(self.first_steps)
        fault()
        while len(self.first_steps) == groups:
            if self.process.poll() is not None or time.monotonic() - began > 300:
                raise SystemExit("Training did not go on.")
            time.sleep(0.1)
        return self.first_steps[-1] - began

    def _follow(self, process: subprocess.Popen[str]) -> None:
        starting = False
        for line in process.stdout or ():
            print(f"    {line}", end="", file=sys.stderr)
            if starting and line.startswith("step"):
                self.first_steps.append(time.monotonic())
            starting = line.startswith("Training") or (starting and not line.startswith("step"))


def recovery(job: Job, nodes: Nodes, repeats: int) -> None:
    seconds = []
    for repeat in range(repeats):
        time.sleep(3)
        seconds.append(job.seconds_to_train_after(lambda: nodes.kill(nodes.workers[0])))
        if repeat < repeats - 1:
            job.seconds_to_train_after(nodes.add)
    report("seconds from a node's death to the next step", seconds, 1)


def soak(job: Job, nodes: Nodes, faults: int, seed: int, folder: Path) -> None:
    rng = random.Random(seed)

    def signal_worker(number: int) -> None:
        rng.choice(list(filter(None, map(nodes.trainer, nodes.workers)))).send_signal(number)

    def preempt() -> None:
        node = rng.choice(nodes.workers)
        nodes.give_notice(node)
        time.sleep(rng.uniform(0, 4))  # Sometimes too soon for the checkpoint.
        nodes.kill(node)

    def replace_during_restart() -> None:
        signal_worker(signal.SIGKILL)
        time.sleep(rng.uniform(2, 12))
        nodes.kill(rng.choice(nodes.workers))
        nodes.add()

    def cut_checkpoint() -> None:
        job.process.kill()
        job.process.wait()
        markers = sorted(folder.glob("runs/benchmark/checkpoints/*/checkpoint.json"))
        if len(markers) > 1:
            rng.choice(list(markers[-1].parent.glob("*.safetensors"))).write_bytes(b"cut")
        job.start()

    for number in range(1, faults + 1):
        time.sleep(rng.uniform(0.5, 3))
        kinds: dict[str, Callable[[], object]] = {
            "a worker is killed": lambda: signal_worker(signal.SIGKILL),
            "a worker gets SIGTERM": lambda: signal_worker(signal.SIGTERM),
            "the driver is killed": lambda: job.restart(signal.SIGKILL),
            "the driver gets SIGTERM": lambda: job.restart(signal.SIGTERM),
            "a node dies during a restart": replace_during_restart,
            "the driver is killed and a checkpoint cut": cut_checkpoint,
        }
        if len(nodes.workers) > 1:
            kinds |= {
                "a node dies": lambda: nodes.kill(rng.choice(nodes.workers)),
                "a node is preempted": preempt,
            }
        if len(nodes.workers) < MOST_NODES:
            kinds["a node arrives"] = nodes.add
        kind = rng.choice(list(kinds))
        print(f"{number}. {kind}: {job.seconds_to_train_after(kinds[kind]):.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recovery", "soak"])
    parser.add_argument("--nodes", type=int, default=MOST_NODES, help="at the start")
    parser.add_argument("--repeats", type=int, default=3, help="of the recovery")
    parser.add_argument("--faults", type=int, default=20, help="in the soak")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    steps = STEPS_FOR_EACH_FAULT * (options.faults if options.what == "soak" else 2 * options.repeats)
    with tempfile.TemporaryDirectory() as name, Nodes() as nodes:
        folder = Path(name)
        recipe = write_recipe(
            folder,
            seed=options.seed,
            tokenizer={"train": {"vocab_size": 300}},
            model={"architecture": llama(32) | {"num_hidden_layers": 2}},
            data={"sequence_length": 32, "sources": {"docs": "demo:docs"}},
            train={
                "steps": steps,
                "batch_size": 8,
                "learning_rate": 5e-4,
                "precision": "float32",
                "checkpoint_every": 4,
            },
            cluster={"workers": [1, MOST_NODES]},
        )
        with redirect_stdout(io.StringIO()):
            calm = read_metrics(Path(rayapp.train(recipe, ["name=calm"], local=True).folder))
        for _ in range(options.nodes):
            nodes.add()
        Pace(folder / "pace").set(PACE_SECONDS)
        job = Job(recipe, nodes)
        try:
            job.seconds_to_train_after(lambda: None)
            if options.what == "soak":
                soak(job, nodes, options.faults, options.seed, folder)
            else:
                recovery(job, nodes, options.repeats)
            Pace(folder / "pace").set(0)
            if job.process.wait():
                raise SystemExit("The job failed.")
        finally:
            job.process.kill()
        taken = read_metrics(folder / "runs/benchmark")
    if [(one["step"], one["batch_hash"]) for one in taken] != [
        (one["step"], one["batch_hash"]) for one in calm
    ]:
        raise SystemExit("The steps differ from an undisturbed run's.")
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(taken, calm, strict=True))
    print(f"{steps} steps, each once, with an undisturbed worker's batches; largest gap in loss {gap:.1e}")
    if gap > 1e-4:
        raise SystemExit("That is over 1e-4.")


if __name__ == "__main__":
    main()

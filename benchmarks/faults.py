"""Real Ray nodes that fail: how soon training goes on after a node's death or a hang, and a soak of random faults.

Each node is a network namespace, which needs root.
"""

import argparse
import io
import json
import os
import random
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import rayapp
from benchmarks.job import Job
from benchmarks.measure import llama, report, write_recipe
from benchmarks.network import NetworkedNodes, StoreLink, enter_own_network
from benchmarks.paced import Pace
from benchmarks.soak import MOST_NODES, Faults
from rayapp import storage
from rayapp.runs.folder import RunFolder
from tests.processes import fork_server
from tests.seaweed import Seaweed

STEPS_FOR_EACH_FAULT, PACE_SECONDS = 14, 0.7
SOAK_HANG_SECONDS = 10


def recovery(job: Job, nodes: NetworkedNodes, repeats: int) -> None:
    seconds = []
    for repeat in range(repeats):
        time.sleep(3)
        seconds.append(job.seconds_to_train_after(lambda: nodes.kill(nodes.workers[0])))
        if repeat < repeats - 1:
            job.seconds_to_train_after(nodes.add)
    report("seconds from a node's death to the next step", seconds, 1)


def hangs(faults: Faults) -> None:
    for kind, fault in faults.hangs().items():
        faults.settle()
        time.sleep(
            10 * PACE_SECONDS
        )  # A second hang within a few steps is given longer, as it may be a slow step.
        print(f"{kind}: {fault():.0f} s to the next step", flush=True)


def soak(faults: Faults, count: int) -> None:
    for number in range(1, count + 1):
        kind, fault = faults.draw()
        print(f"{number}. {kind}", flush=True)
        print(f"   went on after {fault():.0f} s", flush=True)


def start_store(folder: Path, stack: ExitStack) -> tuple[StoreLink, str]:
    folder.mkdir()
    server = stack.enter_context(Seaweed(folder))
    server.start()
    link = stack.enter_context(StoreLink(server.ports["s3.port"]))
    os.environ.update(server.variables, AWS_ENDPOINT_URL=link.url)
    return link, server.new_bucket()


def compare(run: RunFolder, undisturbed: RunFolder) -> None:
    taken, calm = (
        list(map(json.loads, storage.read_bytes(one.path("metrics.jsonl")).splitlines()))
        for one in (run, undisturbed)
    )
    if [(one["step"], one["batch_hash"]) for one in taken] != [
        (one["step"], one["batch_hash"]) for one in calm
    ]:
        raise SystemExit("The steps differ from an undisturbed run's.")
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(taken, calm, strict=True))
    print(
        f"{len(taken)} steps, each once, with an undisturbed worker's batches; largest gap in loss {gap:.1e}"
    )
    if gap > 1e-4:
        raise SystemExit("That is over 1e-4.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recovery", "hangs", "soak"])
    parser.add_argument("--nodes", type=int, default=MOST_NODES, help="at the start")
    parser.add_argument("--repeats", type=int, default=3, help="of the recovery")
    parser.add_argument("--faults", type=int, default=20, help="in the soak")
    parser.add_argument(
        "--s3", action="store_true", help="keep the run in SeaweedFS, which has outages in a soak"
    )
    parser.add_argument("--parallelism", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--folder", type=Path, help="a new one, which is kept")
    options = parser.parse_args()
    enter_own_network("benchmarks.faults")
    print(f"seed {options.seed}", flush=True)
    soaking = options.what == "soak"
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        store, root = start_store(folder / "store", stack) if options.s3 else (None, str(folder / "runs"))
        recipe = write_recipe(
            folder,
            storage=root,
            seed=options.seed,
            tokenizer={"train": {"vocab_size": 300}},
            model={"architecture": llama(32) | {"num_hidden_layers": 2}},
            data={"sequence_length": 32, "sources": {"docs": "demo:docs"}},
            train={
                "steps": STEPS_FOR_EACH_FAULT * (options.faults if soaking else 2 * options.repeats + 4),
                "batch_size": 8,
                "learning_rate": 5e-4,
                "precision": "float32",
                "checkpoint_every": 4,
                "keep_checkpoints": 4,
            },
            cluster={"workers": [1, MOST_NODES], "parallelism": options.parallelism}
            | ({"hang_seconds": SOAK_HANG_SECONDS} if soaking else {}),
        )
        with redirect_stdout(io.StringIO()):
            calm = RunFolder(
                rayapp.train(recipe, ["name=calm", "cluster.parallelism=ddp"], local=True).folder
            )
        # A soak times nothing, so its workers are forked with their imports done.
        nodes = stack.enter_context(
            NetworkedNodes(folder, **stack.enter_context(fork_server()) if soaking else {})
        )
        for _ in range(options.nodes):
            nodes.add()
        pace, run = Pace(folder / "pace"), RunFolder(storage.join(root, "benchmark"))
        pace.set(PACE_SECONDS)
        job = Job(recipe, nodes, pace)
        stack.callback(lambda: job.process.kill())
        job.seconds_to_train_after(lambda: None)
        faults = Faults(job, nodes, run, store, options.seed)
        if soaking:
            soak(faults, options.faults)
        elif options.what == "hangs":
            hangs(faults)
        else:
            recovery(job, nodes, options.repeats)
        pace.set(0)
        if job.process.wait():
            raise SystemExit("The job failed.")
        compare(run, calm)


if __name__ == "__main__":
    main()

"""What ASHA saves against a full grid, and what a trial's start costs beside plain Tune-drives-Train."""

import argparse
import csv
import os
import tempfile
from pathlib import Path

from benchmarks.measure import llama, report, run, write_recipe

RATE = "train.learning_rate"


def sweep(recipe: Path, name: str, *overrides: str) -> tuple[list[dict[str, str]], float]:
    seconds = run("rayapp", "sweep", recipe, f"name={name}", *overrides).seconds
    with (recipe.parent / "runs" / name / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file)), seconds


def asha(options: argparse.Namespace, folder: Path) -> None:
    sources = {file.stem: str(file) for file in sorted(options.folder.resolve().iterdir())}
    recipe = write_recipe(
        folder,
        tokenizer={"train": {"vocab_size": 2048}},
        model={"architecture": llama(64) | {"num_hidden_layers": 2}},
        data={"sequence_length": 128, "split": "98,2", "sources": sources},
        train={
            "steps": options.steps,
            "batch_size": 8,
            "precision": "float32",
            "eval_rows": 32,
            "eval_every": None,
        },
        sweep={"search": "grid", "trials": 12, "parameters": {RATE: {"loguniform": [1e-4, 1e-1]}}},
    )
    run("rayapp", "prepare", recipe, "--local")
    for optimizer in options.optimizers:
        for seed in options.seeds:
            sides = []
            for scheduler in ("none", "asha"):
                settings = f"seed={seed}", f"train.optimizer={optimizer}", f"sweep.scheduler={scheduler}"
                trials, seconds = sweep(recipe, f"{optimizer}-{seed}-{scheduler}", *settings)
                completed = (trial for trial in trials if trial["status"] == "completed")
                best = min(completed, key=lambda trial: float(trial["score"]))
                sides.append((float(best["score"]), sum(int(trial["steps"]) for trial in trials), seconds))
                print(
                    f"  {scheduler}: {sides[-1][0]:.4f} at {best[RATE]}, {sides[-1][1]:,} steps, {seconds:.0f} s"
                )
            loss, steps, time = (ours / full for full, ours in zip(*sides, strict=True))
            print(
                f"{optimizer}, seed {seed}: loss {loss - 1:+.2%}, steps {steps:.0%}, time {time:.0%}",
                flush=True,
            )


def start(options: argparse.Namespace, folder: Path) -> None:
    recipe = write_recipe(
        folder,
        model={"architecture": llama(128)},
        data={"sequence_length": 128, "sources": {"docs": "demo:docs", "code": "demo:code"}},
        train={"steps": 2, "batch_size": 2, "eval_rows": 2},
        sweep={"trials": options.trials, "scheduler": "none"},
        cluster={"workers": options.workers},
    )
    run("rayapp", "prepare", recipe, "--local")
    at_once = max(1, min(options.trials, (os.cpu_count() or 1) // options.workers))
    ours, peers = [], []
    for repeat in range(options.repeats):
        peer = run("benchmarks.peers.tune_drives_train", folder, options.trials, options.workers, at_once)
        peers.append(peer.seconds / options.trials)
        trials, seconds = sweep(recipe, f"sweep{repeat}", f"sweep.concurrency={at_once}")
        if [trial["status"] for trial in trials] != ["completed"] * options.trials:
            raise SystemExit(f"Not every trial completed: {trials}")
        ours.append(seconds / options.trials)
    print(
        f"time {report('rayapp, s a trial', ours, 1) / report('Tune drives Train, s a trial', peers, 1):.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    saving = commands.add_parser("asha")
    saving.add_argument("folder", type=Path, help="each file in it becomes a source")
    saving.add_argument("--steps", type=int, default=300)
    saving.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    saving.add_argument("--optimizers", nargs="+", default=["muon", "adamw"])
    saving.set_defaults(measure=asha)
    starting = commands.add_parser("start")
    starting.add_argument("--trials", type=int, default=4)
    starting.add_argument("--workers", type=int, default=1)
    starting.add_argument("--repeats", type=int, default=3)
    starting.set_defaults(measure=start)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.measure(options, Path(folder))


if __name__ == "__main__":
    main()

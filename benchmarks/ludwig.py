"""Compares `rayapp ludwig experiment` with Ludwig's, or one combiner with another, on the same splits."""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import report

CONFIGS = Path(__file__).parent.parent / "configs" / "ludwig"
RAYAPP = [sys.executable, "-m", "rayapp", "ludwig"]
TASKS = {
    "titanic": ("titanic.csv", ("roc_auc", "accuracy")),
    "adult": ("adult.csv", ("roc_auc", "accuracy")),
    "wine": ("winequality-red.csv", ("root_mean_squared_error",)),
    "banking77": ("banking77_train.csv", ("accuracy",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="The folder of the four data sets.")
    against = parser.add_mutually_exclusive_group(required=True)
    against.add_argument("--peer", help="The `ludwig` program, in an environment of its own.")
    against.add_argument("--combiners", nargs="+", help="`combiner` sections as YAML, each run by rayapp.")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--no-combiner", action="store_true", help="Each uses its own default.")
    options = parser.parse_args()
    for task in options.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(task, Path(folder), options)


def compare(task: str, folder: Path, options: argparse.Namespace) -> None:
    config = yaml.safe_load((CONFIGS / f"{task}.yaml").read_text())
    if options.no_combiner:
        del config["combiner"]
    if options.peer:
        contenders = {"rayapp": (RAYAPP, config), "Ludwig": ([options.peer], config)}
    else:
        contenders = {one: (RAYAPP, config | {"combiner": yaml.safe_load(one)}) for one in options.combiners}
    output, runs = config["output_features"][0]["name"], {name: [] for name in contenders}
    for seed in options.seeds:
        write_splits(task, options.tables, config, seed, folder)
        for number, (name, (program, content)) in enumerate(contenders.items()):
            (folder / "config.yaml").write_text(yaml.safe_dump(content))
            runs[name].append(experiment(program, folder, f"{number}_{seed}", seed))

    print(f"\n{task}")
    for metric in TASKS[task][1]:
        for name, done in runs.items():
            values = [round(run["test"][output][metric], 4) for run in done]
            print(f"{name}, {metric}: mean {statistics.fmean(values):.4f}  {values}")
    for name, done in runs.items():
        report(f"{name}, epochs", [len(run["training"]["training"]["combined"]["loss"]) for run in done], 0)
        report(f"{name}, s", [run["seconds"] for run in done], 1)
    if options.peer:
        pairs = zip(*runs.values(), strict=True)
        report("times as fast", [peer["seconds"] / own["seconds"] for own, peer in pairs])
        own, peer = (done[0]["contents"] for done in runs.values())
        print(f"{len(own & peer)} files and keys in common.")
        print(f"Only ours: {sorted(own - peer)}\nOnly Ludwig's: {sorted(peer - own)}")


def write_splits(task: str, tables: Path, config: dict[str, Any], seed: int, folder: Path) -> None:
    """Split the table 70/10/20. Banking77 keeps its own test file."""
    rows = read(tables / TASKS[task][0])
    if task == "adult":
        rows.insert(0, [feature["name"] for feature in config["input_features"] + config["output_features"]])
    header = rows.pop(0)
    random.Random(seed).shuffle(rows)
    tenth = len(rows) // 10
    splits = {"training": rows[3 * tenth :], "validation": rows[:tenth], "test": rows[tenth : 3 * tenth]}
    if task == "banking77":
        splits |= {"training": rows[tenth:], "test": read(tables / "banking77_test.csv")[1:]}
    for name, some in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *some])


def read(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=";" if "wine" in path.name else ",", skipinitialspace=True))


def experiment(program: list[str], folder: Path, name: str, seed: int) -> dict[str, Any]:
    """Run one experiment, without a cache of the encoded data."""
    data = [f"--{split}_set={split}.csv" for split in ("training", "validation", "test")]
    flags = ["-c", "config.yaml", "-b", "local", "-rs", str(seed), "-sspi", "--experiment_name", name]
    began = time.monotonic()
    done = subprocess.run([*program, "experiment", *data, *flags], cwd=folder, capture_output=True, text=True)
    seconds = time.monotonic() - began
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-4000:]}")
    run = folder / "results" / f"{name}_run"
    stored = {
        kind: json.loads((run / f"{kind}_statistics.json").read_text()) for kind in ("training", "test")
    }
    files = {str(path.relative_to(run)) for pattern in ("*", "model/*") for path in run.glob(pattern)}
    return stored | {"seconds": seconds, "contents": files | set(key_paths(stored))}


def key_paths(content: Any, path: str = "") -> Iterator[str]:
    for key, value in content.items() if isinstance(content, dict) else ():
        yield f"{path}{key}"
        yield from key_paths(value, f"{path}{key}.")


if __name__ == "__main__":
    main()

"""The command line, and the loop over the checks."""

import argparse
import functools
import json
import os
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu import budgets, experts, inference, memory, node, pretraining, profiling, racing, tuning
from benchmarks.gpu.bench import Bench, Check, Result
from benchmarks.gpu.worker import Worker, WorkerFailed
from rayapp.cluster import devices
from rayapp.diagnostics.reports import package_versions
from rayapp.recipe.cluster import Cluster

# In the order in which they run. The profiler may slow what follows it in the process, so races come first.
PARTS: dict[str, dict[str, Check]] = {
    "node": node.CHECKS,
    "pretraining": pretraining.CHECKS,
    "tuning": tuning.CHECKS,
    "experts": experts.CHECKS,
    "budgets": budgets.CHECKS,
    "inference": inference.CHECKS,
    "gpt2": {"race": functools.partial(racing.race, name="gpt2")},
    "llama": {"race": functools.partial(racing.race, name="llama")},
    "profile": profiling.CHECKS,
    "memory": memory.CHECKS,
}
CHECKS = {f"{part}.{name}": check for part, checks in PARTS.items() for name, check in checks.items()}


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.eager:  # `rayapp.check` has no setting for it.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    card = _take_one_card(options.toy)
    out = options.out or Path(tempfile.mkdtemp(prefix="rayapp-gpu-"))
    out.mkdir(parents=True, exist_ok=True)
    log, results = out / "log.txt", dict[str, Result]()
    log.write_text("")
    setting = {
        "card": card,
        "versions": package_versions(),
        "text": options.text,
        "compiled": not options.eager,
    }
    print(f"On {card or 'the CPU, at toy size'}. Results and log: {out}", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Worker(log, options.limit)) as worker,
        closing(Worker(log, options.limit)) as peer,
    ):
        bench = Bench(
            Path(folder), options.text, card, not options.eager, options.steps, options.repeats, worker, peer
        )
        for name in options.checks:
            results[name] = _run(name, bench, log)
            # After each, since the machine may be taken away.
            checks = {key: {"status": one.status} | asdict(one) for key, one in results.items()}
            (out / "results.json").write_text(json.dumps(setting | {"checks": checks}, indent=1))
    counts = Counter(result.status for result in results.values())
    failed = [name for name, result in results.items() if result.problems]
    print(", ".join(f"{counts[status]} {status}" for status in ("passed", "skipped", "failed")), end="")
    print(f". To repeat those: --only {' '.join(failed)}" if failed else ".")
    return int(bool(failed))


def _run(name: str, bench: Bench, log: Path) -> Result:
    result, began = Result(), time.monotonic()
    with log.open("a") as file:
        print(f"\n== {name}", file=file, flush=True)
        print(f"{name}: ", end="", flush=True)
        try:
            CHECKS[name](bench, result)
        except WorkerFailed as error:
            result.problems.append(str(error))
        except Exception as error:
            traceback.print_exc(file=file)
            result.problems.append(f"{type(error).__name__}: {error}")
    result.seconds = time.monotonic() - began
    lines = [*result.lines, *(f"FAILED: {problem}" for problem in result.problems)]
    print(f"{result.status} in {result.seconds:.0f} s", *lines, sep="\n    ", flush=True)
    return result


def _take_one_card(toy: bool) -> str | None:
    """Hides the others, over which Trainer would spread."""
    if toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return None
    if not (gpus := devices.least_used_first(Cluster(), devices.visible_gpus())):
        raise SystemExit("There is no NVIDIA GPU here. --toy runs everything on the CPU, at toy size.")
    devices.number_as_nvml_does()
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[0].name
    card = devices.card_of(gpus[0])
    return card.name if card else f"GPU {gpus[0].name}"


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    listing = "\n".join(f"  {part}: {', '.join(checks)}" for part, checks in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=gpu.__doc__,
        epilog=f"parts and their checks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", default=list(PARTS), metavar="PART", help="parts, or checks such as tuning.dpo")
    add("--text", nargs="+", metavar="PATH", help="as in a recipe; default: Python's manual and library")
    add("--out", type=Path, metavar="DIR", help="for results.json and log.txt; default: a temporary folder")
    add("--toy", action="store_true", help="tiny models on the CPU, to rehearse")
    add("--eager", action="store_true", help="with --toy: compile nothing, which is much quicker")
    add("--steps", type=int, default=4, help="timed steps in each round of a race (default: 4)")
    add("--repeats", type=int, default=3, help="rounds of a race (default: 3)")
    add(
        "--limit",
        type=int,
        default=300,
        metavar="SECONDS",
        help="for one run, which then fails (default: 300)",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.only if name not in PARTS and name not in CHECKS]:
        parser.error(f"there is no {unknown[0]}. The parts and their checks are:\n{listing}")
    if min(options.steps, options.repeats, options.limit) < 1:
        parser.error("--steps, --repeats and --limit are 1 or more")
    if options.eager and not options.toy:
        parser.error("--eager is only for --toy")
    options.text = options.text or ["demo:docs", "demo:code"]
    options.checks = [name for name in CHECKS if {name, name.partition(".")[0]} & set(options.only)]
    return options

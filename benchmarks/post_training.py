"""One epoch of SFT, DPO or GRPO on the first records of a file, through Ray, beside TRL."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import WorkerPeak, read_metrics, report, run, write_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Record = dict[str, Any]


class Match(NamedTuple):
    ours: list[str]
    peers: dict[str, Record]
    """Settings of TRL that take as many steps."""


class Task(NamedTuple):
    records: int
    shaped: Callable[[Record], Record]
    matches: dict[str, Match]


def said(role: str, *texts: str) -> list[Record]:
    return [{"role": role, "content": "\n".join(filter(None, texts))}]


def dolly(record: Record) -> Record:
    question = said("user", record["instruction"], record["context"])
    return {"prompt": question, "completion": said("assistant", record["response"])}


def politeness(record: Record) -> Record:
    sides = {side: said("assistant", record[side]) for side in ("chosen", "rejected")}
    return {"prompt": said("user", record["instruction"], record["input"]), **sides}


def gsm8k(record: Record) -> Record:
    return {"prompt": said("user", record["question"])}


def instruction(record: Record) -> Record:
    return {"prompt": politeness(record)["prompt"]}


STORED = {"activation_checkpointing": False}
PACKED = {"packing": True, "per_device_train_batch_size": 2}
ROW_BY_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}


def groups(max_new_tokens: int) -> dict[str, Match]:
    rewards = {"variety": {"function": "benchmarks.rewards:variety"}}
    ours = [
        "train.batch_size=2",
        f"train.grpo={json.dumps({'max_new_tokens': max_new_tokens, 'rewards': rewards})}",
    ]
    peer = {"gradient_accumulation_steps": 2, "max_completion_length": max_new_tokens, "logging_steps": 1}
    return {"2 groups a step": Match(ours, {"defaults": peer, "no checkpointing": peer | STORED})}


TASKS = {
    "sft": Task(
        64,
        dolly,
        {
            "8 examples a step": Match(["data.packing=false"], {"defaults": {}}),
            "2 packed rows a step": Match(
                ["train.batch_size=2"],
                {
                    "packed": PACKED,
                    "packed, no checkpointing": PACKED | STORED,
                    "packed, no checkpointing, micro-batches of one row": PACKED | STORED | ROW_BY_ROW,
                },
            ),
        },
    ),
    "dpo": Task(64, politeness, {"8 pairs a step": Match([], {"defaults": {}, "no checkpointing": STORED})}),
    "grpo": Task(8, gsm8k, groups(64)),
    # Most replies to these short instructions end by themselves.
    "grpo-mixed": Task(8, instruction, groups(96)),
}


def first_records(path: Path, count: int) -> list[Record]:
    content = path.read_bytes()
    records = json.loads(content) if path.suffix == ".json" else list(map(json.loads, content.splitlines()))
    # rayapp would drop a pair with equal sides, and TRL would not.
    return [one for one in records if one.get("chosen", 0) != one.get("rejected")][:count]


def run_ours(recipe: Path, overrides: list[str], worker: WorkerPeak) -> Record:
    worker.bytes, folder = 0, recipe.parent / "runs/benchmark"
    run("rayapp", "train", recipe, *overrides)
    steps, began = read_metrics(folder), json.loads((folder / "starts.jsonl").read_bytes())["time"]
    shutil.rmtree(folder)
    return {
        "seconds": steps[-1]["time"] - began,
        "steps": len(steps),
        "peak_bytes": worker.bytes,
        "completion_tokens": statistics.fmean(step.get("completion_tokens", 0) for step in steps),
        "finished": statistics.fmean(step.get("finished", 0) for step in steps),
    }


def summarize(name: str, results: list[Record]) -> tuple[float, float]:
    print(f"{name}, {results[0]['steps']} steps")
    if results[0]["completion_tokens"]:
        report("  tokens in a completion", [one["completion_tokens"] for one in results], 1)
        report("  share that ended by themselves", [one["finished"] for one in results], 2)
    seconds = report("  seconds", [one["seconds"] for one in results], 1)
    return seconds, report("  peak MB", [one["peak_bytes"] / 1e6 for one in results], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "file", type=Path, help="Dolly for sft, the politeness pairs for dpo and grpo-mixed, GSM8K for grpo"
    )
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--records", type=int, help="instead of the task's own number")
    parser.add_argument("--peer", help="only this setting of TRL, such as 'no checkpointing'")
    parser.add_argument("overrides", nargs="*", help="for rayapp")
    options = parser.parse_intermixed_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    task, objective, worker = TASKS[options.task], options.task.partition("-")[0], WorkerPeak(daemon=True)
    worker.start()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "records.jsonl")
        records = map(task.shaped, first_records(options.file, options.records or task.records))
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        recipe = write_recipe(
            Path(folder),
            model={"pretrained": MODEL},
            data={"split": "1", "sources": {"records": str(file)}},
            train={"objective": objective, "precision": options.precision},
        )
        for title, match in task.matches.items():
            ours, peers = [], defaultdict(list)
            for _ in range(options.repeats):
                ours.append(run_ours(recipe, [*match.ours, *options.overrides], worker))
                for name, settings in match.peers.items():
                    if options.peer not in (None, name):
                        continue
                    given = json.dumps(settings | {"bf16": options.precision == "bfloat16"})
                    peer = run("benchmarks.peers.trl_trainer", objective.upper(), MODEL, file, given)
                    peers[name].append(peer.answer)
            seconds, memory = summarize(f"rayapp, {title}", ours)
            for name, results in peers.items():
                peer_seconds, peer_memory = summarize(f"TRL, {name}", results)
                print(f"  rayapp: speed {peer_seconds / seconds:.2f}x, memory {memory / peer_memory:.2f}x")


if __name__ == "__main__":
    main()

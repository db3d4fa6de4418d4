"""On real process groups without Ray: what FSDP saves each worker, and how long a checkpoint holds training up."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.measure import llama, report, run
from rayapp.data.order.batches import Batch
from rayapp.models.config import load_config
from rayapp.models.state_dict import local
from rayapp.recipe import load_recipe
from rayapp.runs.checkpoints import Checkpoints
from rayapp.training import hardware
from rayapp.training.checkpoints import Position
from rayapp.training.group import join
from rayapp.training.layout import ParallelLayout
from rayapp.training.saver import Saver
from rayapp.training.setup import set_up

VOCAB_SIZE = 4096


class Done:
    step = 0

    def saving(self, step: int) -> None: ...

    def saved(self, step: int) -> None:
        self.step = step


def worker(folder: str, rank: int, size: int, settings: dict[str, Any]) -> dict[str, Any]:
    def broadcast(value: Any) -> Any:
        path = Path(folder, "address")
        if rank == 0:
            path.with_name("new").write_text(json.dumps(value))
            path.with_name("new").rename(path)
        while not path.exists():
            time.sleep(0.05)
        return json.loads(path.read_text())

    rows, length = settings["rows"], settings["length"]
    recipe = load_recipe(
        {
            "model": {
                "architecture": llama(settings["width"]) | {"num_hidden_layers": 16, "vocab_size": VOCAB_SIZE}
            },
            "data": {"sequence_length": length, "sources": {"unread": "unread"}},
            "train": {"batch_size": rows * size, "optimizer": settings["optimizer"], "compile": False},
        }
    )
    device = hardware.claim(settings["device"], 1, None, settings["fsdp"])
    ids = np.random.default_rng(rank).integers(VOCAB_SIZE, size=(rows, length))
    batch = Batch(rank * rows, ids, np.broadcast_to(np.arange(length) > 0, ids.shape), np.full(rows, length))
    idle = psutil.Process().memory_info().rss
    with join(rank, size, device, "127.0.0.1", broadcast, settings["fsdp"]) as group:
        group = group.laid_out(ParallelLayout(size, size if settings["fsdp"] else None))
        trainer = set_up(recipe, load_config(recipe), None, group, rows, None, print).trainer

        def step() -> float:
            began = time.monotonic()
            trainer.step(1, batch, 1e-4, list)
            return time.monotonic() - began

        step(), step()
        storages = [local(tensor).untyped_storage() for tensor in trainer.state().values()]
        answer: dict[str, Any] = {
            "state": sum({one.data_ptr(): one.nbytes() for one in storages}.values()),
            "peak": hardware.peak_memory_bytes(torch.device("cpu")) - idle,
        }
        if settings["saves"]:
            done = Done()
            saver = Saver(trainer.state, group, Checkpoints(folder, keep=1), done)
            answer |= {"blocking": [], "stall": [], "lost": []}
            for number in range(settings["saves"] + 1):
                usual = statistics.median(step() for _ in range(3))
                began = time.monotonic()
                saver.save(Position(2 * number + 1), wait=True)
                blocked = time.monotonic()
                saver.save(Position(2 * number + 2), wait=False)
                lost = stall = time.monotonic() - blocked
                while done.step != 2 * number + 2:
                    lost += step() - usual
                for key, seconds in {"blocking": blocked - began, "stall": stall, "lost": lost}.items():
                    answer[key].append(seconds)
    return answer


def on_workers(size: int, **settings: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(size) as pool:
        arguments = [json.dumps([folder, rank, size, settings]) for rank in range(size)]
        return list(pool.map(lambda one: run("benchmarks.sharding", "worker", one).answer, arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "checkpoint"])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--device", default="cpu", help="cuda:0, for the checkpoint")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rows, length = (1, 64) if options.device == "cpu" else (16, 1024)
    common = {"width": options.width, "device": options.device, "rows": rows, "length": length}
    if options.what == "checkpoint":
        (answer,) = on_workers(1, optimizer="adamw", fsdp=False, saves=options.repeats, **common)
        print(
            f"{answer['state'] / 1e9:.2f} GB; the first save makes its buffers, and stalls for {answer['stall'][0]:.2f} s"
        )
        blocking = report("a blocking save, s", answer["blocking"][1:], 3)
        stall = report("the stall of a background save, s", answer["stall"][1:], 3)
        lost = report("with the slowing of the steps beside it, s", answer["lost"][1:], 3)
        print(f"stall {stall / blocking:.2f}, all told {lost / blocking:.2f}")
        return
    for optimizer in ("adamw", "muon"):
        ddp, fsdp = (
            on_workers(2, optimizer=optimizer, fsdp=fsdp, saves=0, **common) for fsdp in (False, True)
        )
        for key, what in {
            "state": "weights and optimizer state",
            "peak": "peak growth of the process",
        }.items():
            sharded, whole = (max(one[key] for one in answers) / 1e6 for answers in (fsdp, ddp))
            print(
                f"{optimizer}, {what}: {sharded:,.0f} against {whole:,.0f} MB, {sharded / whole:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        print(json.dumps(worker(*json.loads(sys.argv[2]))))
    else:
        main()

"""Tokens a second and the worker's peak memory, through Ray, beside transformers.Trainer."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import WorkerPeak, llama, read_metrics, report, run, write_recipe
from benchmarks.peer_training import run_trainer

ROWS, LENGTH, WARM_UP_STEPS = 8, 256, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="for both sides: train.activation_checkpointing=true")
    options = parser.parse_args()
    speeds, peer_speeds, peaks, peer_peaks, waits = [], [], [], [], []
    worker = WorkerPeak(daemon=True)
    worker.start()
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_recipe(
            Path(folder),
            tokenizer="HuggingFaceTB/SmolLM2-135M",
            model={"architecture": llama(256)},
            data={"sequence_length": LENGTH, "split": "1", "sources": {"docs": "demo:docs"}},
            train={"steps": options.steps, "batch_size": ROWS, "optimizer": "adamw", "precision": "float32"},
        )
        for repeat in range(options.repeats):
            peer = run_trainer(recipe, *options.overrides).answer
            peer_speeds.append(ROWS * LENGTH / statistics.fmean(peer["step_seconds"][WARM_UP_STEPS:]))
            peer_peaks.append(peer["peak_bytes"] / 1e6)
            worker.bytes = 0
            run("rayapp", "train", recipe, f"name=run{repeat}", *options.overrides)
            steps = read_metrics(Path(folder, "runs", f"run{repeat}"))
            seconds = [ROWS * LENGTH / step["tokens_per_second"] for step in steps]
            speeds.append(ROWS * LENGTH / statistics.fmean(seconds[WARM_UP_STEPS:]))
            peaks.append(worker.bytes / 1e6)
            waits.append(100 * sum(step["data_wait_seconds"] for step in steps) / sum(seconds))
    speed = report("rayapp, tokens/s", speeds, 0) / report("Trainer, tokens/s", peer_speeds, 0)
    memory = report("rayapp worker, peak MB", peaks, 0) / report("Trainer, peak MB", peer_peaks, 0)
    report("waiting for data, %", waits, 3)
    print(f"speed {speed:.2f}x, memory {memory:.2f}x")


if __name__ == "__main__":
    main()

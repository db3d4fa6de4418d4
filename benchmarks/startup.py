"""Seconds from the command to the end of step 1, beside an idle TorchTrainer's to its first batch."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.measure import llama, report, run, write_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    ours, peers = [], []
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_recipe(
            Path(folder),
            model={"architecture": llama(128)},
            data={"sequence_length": 128, "sources": {"docs": "demo:docs", "code": "demo:code"}},
            train={"steps": 2, "batch_size": 8},
        )
        run("rayapp", "prepare", recipe, "--local")
        for repeat in range(options.repeats):
            began = time.time()
            peers.append(run("benchmarks.peers.idle_torch_trainer", folder).answer["first_batch_at"] - began)
            ours.append(run("rayapp", "train", recipe, f"name=run{repeat}").seconds_until("step 1/"))
    print(f"time {report('rayapp, s', ours, 1) / report('idle TorchTrainer, s', peers, 1):.2f}x")


if __name__ == "__main__":
    main()

"""Time to the validation loss that transformers.Trainer reaches with AdamW, both learning rates tuned."""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import llama, read_metrics, report, run, write_recipe
from benchmarks.peer_training import run_trainer

ROWS, LENGTH = 32, 128


def tune(loss_at: Callable[[float], float], rate: float) -> float:
    """Walks by factors of two to a learning rate that beats both its neighbours."""
    while (best := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = best
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each file in it becomes a source")
    parser.add_argument("--steps", type=int, default=200, help="of the Trainer")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = {file.stem: str(file) for file in sorted(options.folder.resolve().iterdir())}
        recipe = write_recipe(
            folder,
            tokenizer={"train": {"vocab_size": 4096}},
            model={"architecture": llama(128)},
            data={"sequence_length": LENGTH, "split": "98,2", "sources": sources},
            train={"steps": options.steps, "batch_size": ROWS, "precision": "float32", "eval_every": None},
        )

        @functools.cache
        def peer_loss(rate: float) -> float:
            loss = run_trainer(recipe, f"train.learning_rate={rate}").answer["validation_loss"]
            print(f"Trainer, {options.steps} steps at {rate}: {loss:.4f}", flush=True)
            return loss

        def train(run_name: str, steps: int, rate: float, *flags: str) -> float:
            overrides = f"name={run_name}", f"train.steps={steps}", f"train.learning_rate={rate}"
            return run("rayapp", "train", recipe, *overrides, *flags).seconds

        @functools.cache
        def our_loss(steps: int, rate: float) -> float:
            train(f"tune-{steps}-{rate}", steps, rate, "--local")
            loss = json.loads((folder / f"runs/tune-{steps}-{rate}/summary.json").read_text())[
                "validation_loss"
            ]
            print(f"rayapp, {steps} steps at {rate}: {loss:.4f}", flush=True)
            return loss

        peer_rate = tune(peer_loss, 8e-3)
        # Each length is a whole run, with its own decay.
        steps = options.steps * 2 // 5
        rate = tune(functools.partial(our_loss, steps), 8e-3)
        while our_loss(steps, rate) > peer_loss(peer_rate):
            steps += options.steps // 20

        training, peer_training, whole, peer_whole = [], [], [], []
        for repeat in range(options.repeats):
            peer = run_trainer(recipe, f"train.learning_rate={peer_rate}")
            peer_training.append(sum(peer.answer["step_seconds"]))
            peer_whole.append(peer.seconds)
            whole.append(train(f"timed{repeat}", steps, rate))
            metrics = read_metrics(folder / f"runs/timed{repeat}")
            assert metrics[-1]["validation_loss"] <= peer.answer["validation_loss"]
            training.append(sum(ROWS * LENGTH / step["tokens_per_second"] for step in metrics))
    print(
        f"to {peer_loss(peer_rate):.3f}: Trainer {options.steps} steps at {peer_rate}, rayapp {steps} at {rate}"
    )
    in_steps = report("Trainer, s in steps", peer_training, 1) / report(
        "rayapp on Ray, s in steps", training, 1
    )
    in_all = report("Trainer, s to exit", peer_whole, 1) / report("rayapp on Ray, s to exit", whole, 1)
    print(f"speed {in_steps:.2f}x in training, {in_all:.2f}x from command to exit")


if __name__ == "__main__":
    main()

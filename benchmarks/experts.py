"""`expert_imbalance` and the held-out loss of small mixtures of experts on real text, balanced and not."""

import argparse
import io
import itertools
import statistics
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import rayapp
from benchmarks.measure import llama, read_metrics, report

SHAPE = llama(64) | {"num_hidden_layers": 2, "num_key_value_heads": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "olmoe": {"num_experts": 16, "intermediate_size": 64},
    "glm4_moe": {
        "n_routed_experts": 16,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 0,
        "head_dim": 16,
    },
}
LAST_STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of text")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for family, balancing in itertools.product(FAMILIES, ("none", "auto")):
            recipe = {
                "storage": folder,
                "tokenizer": {"train": {"vocab_size": 2048}},
                "model": {"architecture": SHAPE | FAMILIES[family] | {"model_type": family}},
                "data": {"sequence_length": 128, "split": "98,2", "sources": {"text": str(options.folder)}},
                "train": {"steps": options.steps, "batch_size": 16, "expert_balancing": balancing},
            }
            with redirect_stdout(io.StringIO()):
                runs = [
                    rayapp.train(recipe, {"name": f"{family}-{balancing}-{seed}", "seed": seed}, local=True)
                    for seed in range(options.seeds)
                ]
            ends = (read_metrics(Path(run.folder))[-LAST_STEPS:] for run in runs)
            imbalances = [statistics.fmean(step["expert_imbalance"] for step in end) for end in ends]
            report(f"{family}, balancing {balancing}: imbalance", imbalances)
            report(
                f"{family}, balancing {balancing}: held-out loss", [run.validation_loss for run in runs], 3
            )


if __name__ == "__main__":
    main()

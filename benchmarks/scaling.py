"""How well the scaling laws predict.

python -m benchmarks.scaling law                  # on points drawn from a published law
python -m benchmarks.scaling text FOLDER FILE...  # a small ladder, and a run with four times its largest rung's FLOPs
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import rayapp
from rayapp.ladders.laws import LossLaw

# Besiroglu et al. (2024), "Chinchilla Scaling: A replication attempt": their refit of Hoffmann et al. (2022).
PUBLISHED = {"E": 1.8172, "A": 482.01, "B": 2085.43, "alpha": 0.3478, "beta": 0.3658}
NOISE = 0.005
_STEP = 8 * 64
LADDERS = {
    # Its shorter rungs end on the plateau that comes before attention is learnt.
    "short": {
        "widths": [16, 24, 32, 48],
        "tokens": [steps * _STEP for steps in (80, 160, 320, 640)],
        "learning_rates": [0.005, 0.01, 0.02],
        "extra_rates": 1,
    },
    "long": {
        "widths": [32, 48, 64, 80],
        "tokens": [steps * _STEP for steps in (400, 600, 900, 1350)],
        "learning_rates": [0.003, 0.006, 0.012],
        "extra_rates": 0,
    },
}


def published_loss(parameters, tokens):
    e, a, b, alpha, beta = PUBLISHED.values()
    return e + a / parameters**alpha + b / tokens**beta


def on_the_law(repeats):
    """A ladder of the default shape, with noise on each loss, and a run with twice its size and length."""
    sizes, lengths = np.geomspace(7e7, 2e9, 5), np.geomspace(5e9, 4e10, 4)
    parameters, tokens = np.array(list(itertools.product(sizes, lengths))).T
    rng, target = np.random.default_rng(0), (2 * sizes[-1], 2 * lengths[-1])
    errors, covered, laws = [], [], []
    for _ in range(repeats):
        losses = published_loss(parameters, tokens) * rng.lognormal(0, NOISE, len(tokens))
        laws.append(law := LossLaw.fit(parameters, tokens, losses))
        predicted, true = law.predict(*target), published_loss(*target)
        errors.append(abs(predicted.value / true - 1))
        covered.append(predicted.low <= true * rng.lognormal(0, NOISE) <= predicted.high)
    print(f"Error at 4x the FLOPs: median {np.median(errors):.2%}, worst {max(errors):.2%}")
    print(f"The interval holds a new run in {sum(covered)} of {repeats}")
    for name, true in PUBLISHED.items():
        found = [law.coefficients[name] for law in laws]
        held = sum(one.low <= true <= one.high for one in found)
        median = np.median([one.value for one in found])
        print(f"{name}: published {true}, median {median:.4g}, in the interval in {held} of {repeats}")


def on_text(folder, files, ladder_name):
    architecture = {"hidden_size": 48, "intermediate_size": 144, "num_hidden_layers": 2}
    recipe = {
        "name": ladder_name,
        "storage": str(folder),
        "tokenizer": {"train": {"vocab_size": 512}},
        "model": {"architecture": {"model_type": "llama", "num_attention_heads": 3, **architecture}},
        "data": {"sequence_length": 64, "split": "97,3,0", "sources": {"text": list(map(str, files))}},
        "train": {"batch_size": 8, "eval_every": None, "eval_rows": 256},
        "scaling": LADDERS[ladder_name] | {"scale_depth": False},
    }
    began = time.process_time()
    ladder = rayapp.scaling(recipe, local=True)
    measured, predicted = rayapp.train(ladder.best_recipe, local=True).validation_loss, ladder.best.loss
    factor = ladder.best.flops / max(rung.flops for rung in ladder.rungs)
    print(f"At {factor:.2f}x the largest rung's FLOPs, after {time.process_time() - began:.0f} s of CPU:")
    print(f"predicted {predicted.value:.4f} ({predicted.low:.4f} to {predicted.high:.4f})")
    print(f"measured {measured:.4f}, error {predicted.value / measured - 1:+.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("law").add_argument("--repeats", type=int, default=10)
    text = checks.add_parser("text")
    text.add_argument("folder", type=Path)
    text.add_argument("files", type=Path, nargs="+")
    text.add_argument("--ladder", choices=LADDERS, default="short")
    arguments = parser.parse_args()
    if arguments.check == "law":
        on_the_law(arguments.repeats)
    else:
        on_text(arguments.folder, arguments.files, arguments.ladder)

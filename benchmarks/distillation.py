"""A student beside its twin, which has the same initial weights and rows and no teacher. It resumes if stopped."""

import argparse
import functools
from pathlib import Path

import rayapp
from benchmarks.measure import report
from benchmarks.time_to_loss import tune

CONFIGS = Path(__file__).parent.parent / "configs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of text, such as a sample of TinyStories")
    parser.add_argument("storage", type=Path, help="a folder for the runs")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    common = {
        "storage": str(options.storage.resolve()),
        "data.sources.stories": str(options.text.resolve()),
        "train.precision": "float32",
    }
    teacher = rayapp.train(CONFIGS / "distill-teacher.yaml", common, local=True)
    kinds = {
        "twin": {"train.objective": "pretrain", "train.distill": None, "tokenizer": teacher.folder},
        "student": {"train.distill.teacher": teacher.folder},
    }

    @functools.cache
    def loss(kind: str, seed: int, rate: float) -> float:
        """The cross-entropy of held-out text, which the teacher has not trained on either."""
        own = {"name": f"{kind}-{seed}-{rate}", "seed": seed, "train.learning_rate": rate}
        found = rayapp.train(CONFIGS / "distill.yaml", common | kinds[kind] | own, local=True).validation_loss
        assert found
        return found

    rates = {kind: tune(functools.partial(loss, kind, 0), 1e-2) for kind in kinds}
    losses = {kind: [loss(kind, seed, rates[kind]) for seed in range(options.seeds)] for kind in kinds}
    print(f"teacher: {teacher.validation_loss:.3f}")
    for kind in kinds:
        report(f"{kind}, at a rate of {rates[kind]}", losses[kind], 3)
    report("the student's lead", [twin - student for twin, student in zip(*losses.values(), strict=True)], 3)


if __name__ == "__main__":
    main()

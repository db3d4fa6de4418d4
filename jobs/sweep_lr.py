"""Sweep a recipe (its learning rate, unless it has a `sweep` section), then train the winner at full length.

ray job submit --working-dir . -- python jobs/sweep_lr.py RECIPE [key.path=value ...]
"""

import argparse
import sys

import rayapp


def main() -> None:
    parser = argparse.ArgumentParser(description="Sweep a recipe, then train the winner at full length.")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    options = parser.parse_args()

    sweep = rayapp.sweep(options.recipe, options.overrides)
    run = rayapp.train(sweep.best_recipe)
    for name, loss in run.validation_loss_by_source.items():
        print(f"{name}: held-out loss {loss:.3f}")
    print(f"The model is in {run.folder}/model")
    print(f"The report is in {rayapp.report(sweep.folder, run.folder, output=f'{run.folder}/report.html')}")


if __name__ == "__main__":
    try:
        main()
    except (rayapp.UserError, rayapp.Stopped) as reason:
        print(reason, file=sys.stderr)
        sys.exit(2 if isinstance(reason, rayapp.UserError) else 130)

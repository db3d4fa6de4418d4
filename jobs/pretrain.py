"""Plan a recipe, train it, and show a sample.

ray job submit --working-dir . -- python jobs/pretrain.py RECIPE [key.path=value ...]
"""

import argparse
import sys

import rayapp


def main() -> None:
    parser = argparse.ArgumentParser(description="Plan a recipe, train it, and show a sample.")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    options = parser.parse_args()

    for name, source in rayapp.plan(options.recipe, options.overrides).sources.items():
        print(
            f"{name}: {source.tokens:,} tokens, {source.share:.1%} of the run, seen {source.repeats:.2f} times"
        )
    run = rayapp.train(options.recipe, options.overrides)
    for name, loss in run.validation_loss_by_source.items():
        print(f"{name}: held-out loss {loss:.3f}")
    print(f"A sample from {run.folder}/model: {rayapp.generate(run.folder)!r}")


if __name__ == "__main__":
    try:
        main()
    except (rayapp.UserError, rayapp.Stopped) as reason:
        print(reason, file=sys.stderr)
        sys.exit(2 if isinstance(reason, rayapp.UserError) else 130)

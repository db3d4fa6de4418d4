"""The impossible-languages study, from a corpus to its curves.

ray job submit --working-dir . -- python jobs/impossible_languages.py configs/languages-paper.yaml storage=s3://BUCKET/runs
"""

import argparse
import sys

import rayapp
from rayapp import languages


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and score a model for each language and seed.")
    parser.add_argument("recipe", help="with a `study` section")
    parser.add_argument("overrides", nargs="*", metavar="KEY.PATH=VALUE")
    options = parser.parse_args()

    result = languages.study(options.recipe, options.overrides)
    print(f"The curves are in {result.folder}/curves.svg. Perplexity at the end, best first:")
    own = [one for one in result.curves if one.measure == "perplexity" and one.language == one.test_language]
    for curve in sorted(own, key=lambda one: one.mean[-1]):
        variant = "" if curve.position_embeddings else " without position embeddings"
        print(f"  {curve.mean[-1]:10,.2f}  {curve.language}{variant}")


if __name__ == "__main__":
    try:
        main()
    except (rayapp.UserError, rayapp.Stopped) as reason:
        print(reason, file=sys.stderr)
        sys.exit(2 if isinstance(reason, rayapp.UserError) else 130)

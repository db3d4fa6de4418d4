"""Quantize a model, and compare it with the original on SQuAD and on text.

ray job submit --working-dir . -- python jobs/quantize_and_score.py MODEL --output DIR --squad FILE --text FILE
"""

import argparse
import sys

import fsspec

import rayapp


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantize a model, and compare it with the original.")
    parser.add_argument("model", help="a run's folder, a model's folder or a hub name")
    parser.add_argument(
        "--output", required=True, help="gets model/, and squad/ and perplexity/ with the scores"
    )
    parser.add_argument("--squad", help="a SQuAD file")
    parser.add_argument("--text", nargs="+", help="files for the perplexity")
    parser.add_argument("-n", "--questions", type=int, help="only the first")
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    options = parser.parse_args()
    if not (options.squad or options.text):
        parser.error("give --squad, --text or both")
    for path in filter(None, [options.squad, *(options.text or ())]):
        files, pattern = fsspec.url_to_fs(path)
        if not (files.exists(pattern) or files.glob(pattern)):
            parser.error(f"{path} matches no file")

    trust = {"trust_remote_code": options.trust_remote_code}
    made = rayapp.quantize(options.model, f"{options.output}/model", overwrite=options.overwrite, **trust)
    print(f"{made.size_before / 1e6:,.1f} MB became {made.size_after / 1e6:,.1f} MB, in {made.folder}")
    models, comparisons = [options.model, made.folder], []
    if options.squad:
        folder = f"{options.output}/squad"
        comparisons.append(
            rayapp.eval_squad(models, options.squad, questions=options.questions, output=folder, **trust)
        )
    if options.text:
        comparisons.append(
            rayapp.eval_perplexity(models, options.text, output=f"{options.output}/perplexity", **trust)
        )
    for original, int8 in comparisons:
        for name, change in int8.differences.items():
            low, high = change["low"], change["high"]
            interval = "" if low is None or high is None else f" (95%: {low:+.3f} to {high:+.3f})"
            print(
                f"{name}: float {original.scores[name]:.3f}, int8 {int8.scores[name]:.3f}, "
                f"difference {change['difference']:+.3f}{interval}"
            )


if __name__ == "__main__":
    try:
        main()
    except rayapp.UserError as reason:
        print(reason, file=sys.stderr)
        sys.exit(2)

"""Curate raw files, pretrain on them, tune on conversations, score the result and write it as GGUF.

ray job submit --working-dir . -- python jobs/raw_to_gguf.py PRETRAIN_RECIPE SFT_RECIPE --output DIR --tasks NAMES

After a kill, the same command goes on where it was.
"""

import argparse
import sys

import rayapp


def main() -> None:
    parser = argparse.ArgumentParser(description="From raw files to a tuned and scored GGUF file.")
    parser.add_argument("pretrain_recipe", help="with the rules of curation, such as configs/curate.yaml")
    parser.add_argument("sft_recipe", help="its model.pretrained is replaced, as in configs/sft.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="for both recipes")
    parser.add_argument("--output", required=True, help="gets model.gguf and scores/")
    parser.add_argument("--tasks", required=True, help="lm-eval's, such as hellaswag,arc_easy")
    parser.add_argument("--data", help="a folder with the tasks' items, in place of the hub")
    parser.add_argument("-n", "--items", type=int, help="only the first of each task")
    parser.add_argument("--dtype", default="q8_0")
    options = parser.parse_intermixed_args()

    base = rayapp.train(options.pretrain_recipe, options.overrides)
    tuned = rayapp.train(options.sft_recipe, [*options.overrides, f"model.pretrained={base.folder!r}"])
    results = rayapp.eval_tasks(
        [base.folder, tuned.folder],
        options.tasks,
        data=options.data,
        items=options.items,
        output=f"{options.output}/scores",
    )
    for result in results:
        for task, scores in result.scores.items():
            print(f"{result.model} on {task}: {scores}")
    file = rayapp.export(
        tuned.folder, f"{options.output}/model.gguf", format="gguf", dtype=options.dtype, overwrite=True
    )
    print(f"The model is {file}. The scores in {options.output}/scores are of its weights before rounding.")


if __name__ == "__main__":
    try:
        main()
    except (rayapp.UserError, rayapp.Stopped) as reason:
        print(reason, file=sys.stderr)
        sys.exit(2 if isinstance(reason, rayapp.UserError) else 130)

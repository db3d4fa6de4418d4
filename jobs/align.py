"""Run SFT, then DPO from its model, and compare the two.

ray job submit --working-dir . -- python jobs/align.py SFT_RECIPE DPO_RECIPE [key.path=value ...]
"""

import argparse
import sys

import rayapp

PROMPTS = ["Name three colours.", "Correct this sentence: He go to the park every day."]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run SFT, then DPO from its model, and compare the two.")
    parser.add_argument("sft_recipe")
    parser.add_argument("dpo_recipe")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="for both recipes")
    parser.add_argument("--prompt", action="append", help="to compare the replies to; may be repeated")
    options = parser.parse_intermixed_args()

    before = rayapp.train(options.sft_recipe, options.overrides)
    after = rayapp.train(options.dpo_recipe, [*options.overrides, f"model.pretrained={before.folder!r}"])
    if metrics := after.validation_metrics:
        # DPO's margins are measured from the SFT model, for which they are 0 by definition.
        print(
            f"Against the SFT model, {metrics['accuracy']:.1%} of held-out pairs have moved towards the chosen "
            f"reply, by a margin of {metrics['margin']:.3f} on average."
        )
    for prompt in options.prompt or PROMPTS:
        print(f"\n{prompt}")
        for name, run in (("before DPO", before), ("after DPO", after)):
            print(f"  {name}: {rayapp.generate(run.folder, prompt, max_new_tokens=40, temperature=0)!r}")


if __name__ == "__main__":
    try:
        main()
    except (rayapp.UserError, rayapp.Stopped) as reason:
        print(reason, file=sys.stderr)
        sys.exit(2 if isinstance(reason, rayapp.UserError) else 130)

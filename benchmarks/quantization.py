"""The size and perplexity of a model in each way of quantizing it. Each is compared with the first."""

import argparse
import tempfile
from pathlib import Path

import rayapp
from rayapp.reporting.scores import score_rows
from rayapp.reporting.text import table

WAYS = {
    "int8": {},
    "int8-channel": {"group_size": 0},
    "int8-gptq": {},
    "int4": {"bits": 4},
    "int4-gptq": {"bits": 4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run, a folder or a hub name")
    parser.add_argument("text", help="the text to score")
    parser.add_argument("calibration", help="another text, for GPTQ")
    parser.add_argument("--ways", nargs="+", choices=["float32", *WAYS], default=["float32", *WAYS])
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    options = parser.parse_args()
    calibration = {"calibration": options.calibration, "calibration_tokens": options.calibration_tokens}
    with tempfile.TemporaryDirectory() as folder:
        text, models = Path(folder, "text.txt"), []
        text.write_text("".join(Path(options.text).read_text("utf-8").splitlines(True)[: options.lines]))
        for way in options.ways:
            if way == "float32":
                models.append(options.model)
                continue
            settings = WAYS[way] | (calibration if way.endswith("gptq") else {})
            made = rayapp.quantize(options.model, f"{folder}/{way}", **settings)
            share = made.layers_size / made.layers_size_16_bit
            print(f"{way}: {made.size_after / 1e6:.1f} MB, its layers at {share:.1%} of 16 bits")
            models.append(made.folder)
        print(table(*score_rows(rayapp.eval_perplexity(models, text, local=True))))


if __name__ == "__main__":
    main()

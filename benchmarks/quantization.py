"""The size and perplexity of a model in each way of quantizing it. Run again, it goes on where it stopped."""

import argparse
import math
from pathlib import Path

import rayapp
from rayapp.pipeline.evaluating import read_scores

_LINES_PER_PART = 50
WAYS = {
    "int8": {},
    "int8-channel": {"group_size": 0},
    "int8-gptq": {},
    "int4": {"bits": 4},
    "int4-gptq": {"bits": 4},
}


def perplexity(model: str, lines: list[str], folder: Path) -> tuple[float, int]:
    """Also returns the number of tokens."""
    parts = []
    for start in range(0, len(lines), _LINES_PER_PART):
        text, output = folder / f"lines-{start}.txt", folder / f"scores-{start}"
        if not (output / "scores.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            text.write_text("".join(lines[start : start + _LINES_PER_PART]), "utf-8")
            rayapp.eval_perplexity(model, text, output=output, local=True)
        parts.append(read_scores(str(output))[0].scores)
    tokens = sum(one["tokens"] for one in parts)
    return math.exp(sum(one["loss"] * one["tokens"] for one in parts) / tokens), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run, a folder or a hub name")
    parser.add_argument("text", type=Path, help="the text to score")
    parser.add_argument("calibration", help="another text, for GPTQ")
    parser.add_argument("output", type=Path, help="a folder for the copies and their scores")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--parts", type=int, default=4, help=f"of {_LINES_PER_PART} lines each")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    options = parser.parse_args()
    calibration = {"calibration": options.calibration, "calibration_tokens": options.calibration_tokens}
    lines = options.text.read_text("utf-8").splitlines(keepends=True)[: options.parts * _LINES_PER_PART]
    original, tokens = perplexity(options.model, lines, options.output / "float32")
    print(f"float32: perplexity {original:.3f} on {tokens:,} tokens")
    for way in options.ways:
        if not (copy := options.output / way / "model").exists():
            rayapp.quantize(options.model, copy, **WAYS[way] | (calibration if way.endswith("gptq") else {}))
        found, size = (
            perplexity(str(copy), lines, copy.parent)[0],
            sum(one.stat().st_size for one in copy.glob("*.safetensors")),
        )
        print(f"{way}: perplexity {found:.3f} ({found / original - 1:+.2%}), {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

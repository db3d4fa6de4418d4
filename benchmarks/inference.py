"""SQuAD's questions a second beside batched `model.generate`, and decoding in int8 beside float32."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from benchmarks.measure import report
from rayapp.evaluation.squad import SquadTask
from rayapp.models.inference import load_on_cpu, to_devices
from rayapp.pipeline.evaluating import examine
from rayapp.recipe.evaluation import Squad
from rayapp.training.hardware import claim


def time_alternately(
    sides: dict[str, Callable[[], Any]], repeats: int
) -> tuple[dict[str, float], dict[str, Any]]:
    seconds, results = defaultdict(list), {}
    for _ in range(repeats):
        for name, work in sides.items():
            began = time.monotonic()
            results[name] = work()
            seconds[name].append(time.monotonic() - began)
    return {name: report(f"{name}, seconds", times) for name, times in seconds.items()}, results


def squad(options: argparse.Namespace) -> None:
    """From text to predictions, with the model loaded. The peer sorts by length and stops at a newline too."""
    info = examine(options.model, False)
    settings = Squad(path=options.file, questions=options.questions, batch_size=options.batch_size)
    task = SquadTask(settings)
    tokenizer = AutoTokenizer.from_pretrained(info.location, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(info.location, dtype=torch.float32)
    predict = task.predictor(settings, info, model, tokenizer)

    @torch.inference_mode()
    def ours() -> dict[str, str]:
        return dict(pair for batch in task.batches(info, tokenizer, print) for pair in predict(batch))

    def peer() -> dict[str, str]:
        questions = sorted(task.questions, key=lambda one: len(tokenizer.encode(one.prompt())))
        predictions = {}
        for start in range(0, len(questions), options.batch_size):
            some = questions[start : start + options.batch_size]
            inputs = tokenizer([one.prompt() for one in some], padding=True, return_tensors="pt")
            width = inputs.input_ids.shape[1]

            def has_a_line(ids: torch.Tensor, scores: Any, width: int = width) -> torch.Tensor:
                texts = tokenizer.batch_decode(ids[:, width:], skip_special_tokens=True)
                return torch.tensor(["\n" in text.lstrip() for text in texts])

            written = model.generate(
                **inputs,
                max_new_tokens=settings.max_new_tokens,
                do_sample=False,
                stopping_criteria=[has_a_line],
            )
            replies = tokenizer.batch_decode(written[:, width:], skip_special_tokens=True)
            predictions |= {
                one.id: text.strip().partition("\n")[0].strip()
                for one, text in zip(some, replies, strict=True)
            }
        return predictions

    seconds, said = time_alternately({"rayapp": ours, "generate": peer}, options.repeats)
    same = sum(text == said["generate"][name] for name, text in said["rayapp"].items())
    print(
        f"speed {seconds['generate'] / seconds['rayapp']:.2f}x, {same} of {len(task.questions)} predictions the same"
    )


def int8(options: argparse.Namespace) -> None:
    """Time 32 new tokens in each row, after a one-token prompt."""
    with tempfile.TemporaryDirectory() as folder:
        locations = {"float32": examine(options.model, False).location}
        locations["int8"] = rayapp.quantize(
            options.model, f"{folder}/int8", group_size=options.group_size
        ).folder
        models = {
            name: to_devices(load_on_cpu(location, False), ["cpu"], None)
            for name, location in locations.items()
        }
        for rows in (1, 8, 32):
            ids = torch.arange(100, 100 + rows)[:, None]

            def decode(model: Any, ids: torch.Tensor = ids, tokens: int = 32) -> None:
                model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

            for model in models.values():
                decode(model, tokens=2)
            sides = {name: lambda model=model: decode(model) for name, model in models.items()}
            seconds, _ = time_alternately(sides, options.repeats)
            print(f"{rows} rows: int8's speed {seconds['float32'] / seconds['int8']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["squad", "int8"])
    parser.add_argument("model", help="a run, a folder or a hub name")
    parser.add_argument("file", nargs="?", help="a SQuAD file")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--group-size", type=int, help="of the int8 copy")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    claim("cpu", None, None, sharded=False)  # Both sides get the allocator of rayapp's workers.
    {"squad": squad, "int8": int8}[options.benchmark](options)


if __name__ == "__main__":
    main()

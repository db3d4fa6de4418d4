"""What checking the stored tokens adds to a training step. In CPU time, so that a busy machine matters little."""

import argparse
import contextlib
import functools
import io
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rayapp
from benchmarks.measure import llama, report
from rayapp.data.order.example_batches import reader_of
from rayapp.data.shards import blocks
from rayapp.runs.folder import RunFolder
from rayapp.training.trainer import Trainer

ROWS, LENGTH, STEPS_PER_READ, TRAINED_STEPS = 8, 256, 128, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--width", type=int, default=256, help="of the model, which has four layers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_input(folder)
        cases: dict[str, dict[str, Any]] = {
            "rows of text": {"data.sources.text": folder / "text.jsonl"},
            "shuffled sentences": {"data.sources.text": folder / "text.jsonl", "data.order": "megatron"},
            "packed conversations": {
                "data.sources.chats": folder / "chats.jsonl",
                "model": {"pretrained": folder / "runs/0/model"},
                "tokenizer": None,
                "data.chat_template": "chatml",
                "train.objective": "sft",
            },
        }
        recipe = {
            "storage": folder / "runs",
            "tokenizer": {"train": {"vocab_size": 4096}},
            "model": {"architecture": llama(options.width)},
            "data": {"sequence_length": LENGTH, "split": "1"},
            "train": {
                "steps": TRAINED_STEPS,
                "batch_size": ROWS,
                "optimizer": "adamw",
                "precision": "float32",
            },
        }
        for number, (case, overrides) in enumerate(cases.items()):
            run, step = _trained(recipe, overrides | {"name": str(number)})
            _compare(case, run, step, options.repeats)


def _write_input(folder: Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=rng.randint(2, 6))) for _ in range(2000)]

    def sentence() -> str:
        return " ".join(rng.choices(words, k=rng.randint(5, 20)))

    (folder / "text.jsonl").write_text(
        "".join(json.dumps({"text": sentence()}) + "\n" for _ in range(400_000))
    )
    chats = (
        {"messages": [{"role": role, "content": sentence()} for role in ("user", "assistant")]}
        for _ in range(30_000)
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def _trained(recipe: dict[str, Any], overrides: dict[str, Any]) -> tuple[RunFolder, float]:
    """The run, and the seconds of its usual step."""
    seconds, step = [], Trainer.step

    def timed(*arguments: Any) -> Any:
        began = time.process_time()
        done = step(*arguments)
        seconds.append(time.process_time() - began)
        return done

    with patch.object(Trainer, "step", timed), contextlib.redirect_stdout(io.StringIO()):
        result = rayapp.train(recipe, overrides, local=True)
    return RunFolder(result.folder), statistics.median(seconds[1:])


def _compare(case: str, run: RunFolder, step: float, repeats: int) -> None:
    """The same reader, on the stored files and on copies without checksums, as the earlier formats are."""
    recipe, corpus = run.frozen()
    longer = recipe.model_copy(update={"train": recipe.train.model_copy(update={"steps": STEPS_PER_READ})})
    reader, plain = reader_of(longer, corpus, run.tokens_folder), Path(run.path("plain"))
    plain.mkdir()
    for file in filter(Path.is_file, Path(run.tokens_folder).iterdir()):
        stored = file.read_bytes()
        starts = range(0, len(stored), blocks.BLOCK_BYTES)
        (plain / file.name).write_bytes(
            b"".join(stored[start : start + blocks.CONTENT_BYTES] for start in starts)
        )
    read = functools.partial(reader.read_steps, range(1, STEPS_PER_READ + 1))

    def read_plain() -> list[Any]:
        with patch.object(
            blocks, "read_checked", lambda _, ranges: blocks.read_unchecked(str(plain), ranges)
        ):
            return read()

    assert [batch.row_hash_sum() for batch in read()] == [batch.row_hash_sum() for batch in read_plain()]
    pairs = [(_seconds_a_step(read), _seconds_a_step(read_plain)) for _ in range(repeats)]
    print(f"{case}: a step of {ROWS * LENGTH:,} tokens takes {1e3 * step:.0f} ms")
    report("  reading it checked, ms", [1e3 * checked for checked, _ in pairs], 3)
    report("  reading it unchecked, ms", [1e3 * unchecked for _, unchecked in pairs], 3)
    report(
        "  the difference, % of the step",
        [100 * (checked - unchecked) / step for checked, unchecked in pairs],
        3,
    )


def _seconds_a_step(read: Callable[[], object]) -> float:
    began = time.process_time()
    read()
    return (time.process_time() - began) / STEPS_PER_READ


if __name__ == "__main__":
    main()

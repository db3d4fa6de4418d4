"""The peak that `plan` traces, beside the peak of the same step on real CPU workers.

The real one is what glibc has handed out, read after every operation, less what it had before the model was made.
"""

import argparse
import ctypes
import gc
import io
import itertools
import json
import multiprocessing
import random
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import rayapp
from rayapp.data.order.example_batches import reader_of
from rayapp.models.build import silence_transformers
from rayapp.models.config import config_for_tokenizer
from rayapp.pipeline.inputs import preview_corpus
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start
from rayapp.training.group import join
from rayapp.training.layout import ParallelLayout
from rayapp.training.setup import set_up

LENGTH, VOCABULARY, ALLOWED = 512, 8192, 0.1
SHAPE = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 10,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
}
LLAMA = SHAPE | {"model_type": "llama"}
WINDOWED = SHAPE | {"head_dim": 64, "sliding_window": 128}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model": {"architecture": LLAMA}},
    "experts": {"model": {"architecture": SHAPE | EXPERTS | {"model_type": "qwen3_moe"}}},
    "lora": {"train.objective": "sft", "model.lora": True},
    "dpo": {"train.objective": "dpo", "train.batch_size": 4, "train.micro_batch_size": 1},
    "gemma2": {"model": {"architecture": WINDOWED | {"model_type": "gemma2"}}},
    "gpt-oss": {
        "model": {
            "architecture": WINDOWED
            | {"model_type": "gpt_oss", "intermediate_size": 256, "num_local_experts": 8}
        }
    },
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one": {"cluster.workers": 1},
    **{kind: {"cluster.workers": 2, "cluster.parallelism": kind} for kind in ("ddp", "fsdp")},
    **{
        kind: {"cluster.workers": 2, f"cluster.{kind}_parallel": 2}
        for kind in ("tensor", "context", "expert")
    },
}


class _Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


class HeapPeak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = _Mallinfo
        self._before, self.bytes = self._in_use(), 0

    def _in_use(self) -> int:
        info = self._mallinfo()
        return info.field4 + info.field7  # hblkhd and uordblks.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        self.bytes = max(self.bytes, self._in_use() - self._before)
        return output


def write_project(folder: Path) -> dict[str, Any]:
    """Every example fills its row, as the trace assumes."""
    rng = random.Random(0)

    def words(count: int) -> str:
        return " ".join(str(rng.randrange(VOCABULARY - 1)) for _ in range(count))

    files = {
        "pretrain": {"text": lambda: words(4 * LENGTH)},
        "sft": {"prompt": lambda: words(1), "completion": lambda: " " + words(2 * LENGTH)},
        "dpo": {
            "prompt": lambda: words(1),
            **dict.fromkeys(["chosen", "rejected"], lambda: " " + words(LENGTH - 2)),
        },
    }
    for objective, fields in files.items():
        records = (json.dumps({key: make() for key, make in fields.items()}) + "\n" for _ in range(32))
        (folder / f"{objective}.jsonl").write_text("".join(records))
    # In the type that is trained, its weights would be mapped from their file and not be on the heap.
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA)).half().save_pretrained(folder / "base")
    return {
        "storage": str(folder / "runs"),
        "tokenizer": f"null:{VOCABULARY - 1}",
        "model": {"pretrained": str(folder / "base")},
        "data": {"sequence_length": LENGTH, "split": "1"},
        "train": {"steps": 2, "batch_size": 8, "micro_batch_size": 2, "precision": "float32"},
    }


def train_two_steps(
    content: dict[str, Any], overrides: dict[str, Any], rank: int, port: Any, peaks: Any
) -> None:
    silence_transformers()
    recipe = load_recipe(content, overrides)
    workers, sharded, start = (
        recipe.cluster.fewest_workers,
        recipe.cluster.parallelism != "ddp",
        Start.of(recipe),
    )
    torch.set_num_threads(1 if workers > 1 else 2)
    corpus = preview_corpus(recipe, start, Progress(io.StringIO()), local=True)
    reader, config = (
        reader_of(recipe, corpus, start.run.tokens_folder),
        config_for_tokenizer(recipe, corpus.tokenizer),
    )
    layout = ParallelLayout.of(recipe.cluster, workers, workers)
    batches = reader.read_steps(range(1, 3), rank // layout.row_workers, layout.data)

    def broadcast(value: Any) -> Any:
        return port.get() if rank else port.put(value) or value

    with join(rank, workers, torch.device("cpu"), "127.0.0.1", broadcast, always=sharded) as group:
        group = group.laid_out(layout)
        # The first time imports code and fills the libraries' caches, which are no tensors.
        for steps in (1, 2):
            gc.collect()
            peak = HeapPeak()
            trainer = set_up(
                recipe, config, reader, group, int(recipe.train.micro_batch_size), None, print
            ).trainer
            with peak:
                for step in range(steps):
                    trainer.step(step + 1, batches[step], 1e-4, list)
            del trainer
    peaks.put(peak.bytes)


def measure(content: dict[str, Any], overrides: dict[str, Any]) -> int:
    spawn = multiprocessing.get_context("spawn")
    port, peaks = spawn.SimpleQueue(), spawn.SimpleQueue()
    processes = [
        spawn.Process(target=train_two_steps, args=(content, overrides, rank, port, peaks))
        for rank in range(overrides["cluster.workers"])
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise SystemExit("A worker failed.")
    return max(peaks.get() for _ in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["one", "fsdp"])
    parser.add_argument(
        "--activation-checkpointing",
        nargs="+",
        choices=["false", "selective", "true"],
        default=["false", "true"],
    )
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options, worst = parser.parse_args(), 0.0
    silence_transformers()
    with tempfile.TemporaryDirectory() as folder:
        content = write_project(Path(folder))
        for model, layout, checkpointing in itertools.product(
            options.models, options.layouts, options.activation_checkpointing
        ):
            overrides = MODELS[model] | LAYOUTS[layout]
            overrides |= {
                "data.sources": {"text": f"{folder}/{overrides.get('train.objective', 'pretrain')}.jsonl"},
                "train.activation_checkpointing": checkpointing,
                "train.precision": options.precision,
            }
            with redirect_stdout(io.StringIO()):
                traced = rayapp.plan(content, overrides, local=True).memory_per_worker
            real = measure(content, overrides)
            worst = max(worst, abs(traced / real - 1))
            print(
                f"{model:<8}{layout:<8}checkpointing {checkpointing:<10}traced {traced / 1e6:6,.0f} MB, "
                f"real {real / 1e6:6,.0f} MB, {traced / real - 1:+.1%}",
                flush=True,
            )
    print(f"The largest gap is {worst:.1%}, and the target {ALLOWED:.0%}.")


if __name__ == "__main__":
    main()

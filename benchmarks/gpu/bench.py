"""What the checks share: the device, the text, the models and the form of a result."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import rayapp
from benchmarks.gpu import observing
from benchmarks.gpu.observing import Run
from benchmarks.gpu.worker import Worker
from rayapp.recipe.loading import Draft

Settings = dict[str, Any]
"""A recipe's keys by their paths, as in train.steps."""

EXACT: Settings = {"train.precision": "float32", "train.compile": False}
LAYERS = 2
_PASSAGES, _PASSAGE_TOKENS = 1024, 64


class Workload(NamedTuple):
    architecture: dict[str, Any]
    length: int
    rows: int
    peer_micro_batch_size: int


def small_llama(width: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }


_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 50304,
    "activation_function": "gelu_pytorch_tanh",
    **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
}
_LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_WORKLOADS = {"gpt2": Workload(_GPT2, 1024, 512, 64), "llama": Workload(_LLAMA_1B, 2048, 64, 8)}
_TOY_WORKLOADS = {
    "gpt2": Workload(_GPT2 | {"vocab_size": 512, "n_embd": 64, "n_layer": LAYERS, "n_head": 2}, 64, 8, 4),
    "llama": Workload(small_llama(64), 64, 8, 4),
}


@dataclass
class Result:
    """Of one check, which fills it in as it goes. So an error leaves what was found before it."""

    lines: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    skipped: bool = False
    seconds: float = 0.0

    def report(self, line: str, **figures: Any) -> None:
        self.lines.append(line)
        self.figures |= figures

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            self.problems.append(problem)

    @property
    def status(self) -> str:
        return "failed" if self.problems else "skipped" if self.skipped else "passed"


@dataclass
class Bench:
    folder: Path
    text: list[str]
    card: str | None
    """As the driver names it. None for toy sizes on the CPU."""
    compiles: bool
    timed_steps: int
    repeats: int
    worker: Worker
    peer: Worker
    _runs: int = 0
    _references: dict[str, Run] = field(default_factory=dict)

    @property
    def toy(self) -> bool:
        return self.card is None

    @property
    def fast(self) -> Settings:
        return {"train.precision": "bfloat16", "train.compile": self.compiles}

    @property
    def small_model(self) -> dict[str, Any]:
        return small_llama(64 if self.toy else 256)

    def recipe(self, settings: Settings) -> dict[str, Any]:
        """A small Llama on the text, but for `settings`. Unless they name a run, it is a new one."""
        self._runs += 1
        content = {
            "name": f"run-{self._runs}",
            "storage": str(self.folder / "runs"),
            "tokenizer": {"train": {"vocab_size": 512 if self.toy else 4096}},
            "model": {"architecture": self.small_model},
            "data": {
                "sequence_length": 64 if self.toy else 256,
                "split": "1",
                "sources": {"text": {"path": self.text}},
            },
            "train": {"steps": 20, "batch_size": 4 if self.toy else 16, "learning_rate": 1e-3},
            "cluster": {"accelerator": "cpu" if self.toy else "gpu"},
        }
        return Draft.read(content).overridden(settings).check().model_dump(mode="json", exclude_unset=True)

    def train(self, settings: Settings, **options: Any) -> Run:
        return self.worker.call(observing.train, self.recipe(settings), **options)

    def reference(self, settings: Settings) -> Run:
        """In float32 and eager. Several checks share one."""
        if (key := json.dumps(settings, sort_keys=True)) not in self._references:
            self._references[key] = self.train(settings | EXACT)
        return self._references[key]

    def workload(self, name: str) -> Workload:
        return (_TOY_WORKLOADS if self.toy else _WORKLOADS)[name]

    def large(self, name: str, steps: int) -> Settings:
        """A model of the races. The micro-batch, and on a GPU the precision and compiling, are rayapp's choice."""
        workload = self.workload(name)
        return {
            "model.architecture": workload.architecture,
            "data.sequence_length": workload.length,
            "train.steps": steps,
            "train.batch_size": workload.rows,
            "train.optimizer": "adamw",
            "train.learning_rate": 3e-4,
        } | (EXACT if self.toy else {})  # As the peer runs on a CPU.

    @functools.cached_property
    def base_model(self) -> str:
        """The folder of a run that has learnt a little of the text."""
        return self.train(EXACT | {"train.steps": 60, "train.learning_rate": 3e-3}, save=True).folder

    @property
    def from_base_model(self) -> Settings:
        return {"model.architecture": None, "model.pretrained": self.base_model, "tokenizer": None}

    @functools.cached_property
    def passages(self) -> list[str]:
        """Short pieces of the text, of many lengths."""
        length = _PASSAGE_TOKENS // (2 if self.toy else 1)
        recipe = self.recipe({"data.sequence_length": length, "train.batch_size": _PASSAGES})
        rows = self.worker.call(_rows_of, recipe)
        return [row[: len(row) * (3 + number % 8) // 10] for number, row in enumerate(rows)]

    def write_records(self, name: str, records: list[dict[str, str]]) -> str:
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)


Check = Callable[[Bench, Result], None]


def _rows_of(recipe: dict[str, Any]) -> list[str]:
    return [row.text for row in rayapp.peek(recipe, local=True).rows]

"""`eval squad -c CONFIG`: the YAML and the printed lines of MindSpore Golden Stick's Llama 2 example."""

import os
import re
import sys
from typing import Any

from rayapp import storage
from rayapp.data.read.field_paths import value_at
from rayapp.errors import UserError
from rayapp.evaluation.squad import SquadTask
from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.evaluating import evaluate, examine
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.evaluation import Squad
from rayapp.recipe.loading import load_section, read_yaml
from rayapp.reporting.progress import Progress
from rayapp.runs.results import Scores

_LLAMAS = ("LlamaForCausalLM", "ParallelLlamaForCausalLM")
_RENAMED_KEYS = {"batch_size": "batch_size", "seq_length": "sequence_length", "do_sample": "do_sample"}
_STANDARD_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TOKENIZER_KEYS = "tokenizer", "processor.tokenizer", "processor.tokenizer.vocab_file", "tokenizer.vocab_file"
_SAMPLING = ("top_k", "top_p", "temperature")


def evaluate_config(
    config: str,
    options: dict[str, Any],
    where: dict[str, Any],
    local: bool,
    trust_remote_code: bool,
    output: str | None,
) -> list[Scores]:
    """Evaluates the model that the YAML names. `options`, from the command line, override the file."""
    content = read_yaml(config, "config", "'load_checkpoint' and 'model'")
    _require_causal(config, value_at(content, "model.arch.type"))
    sampling = _SAMPLING if options.get("do_sample", _setting(content, "do_sample")) else ()
    keys = _RENAMED_KEYS | {key: key for key in sampling}
    given = {ours: value for theirs, ours in keys.items() if (value := _setting(content, theirs)) is not None}
    settings = load_section(Squad, {"max_new_tokens": None} | given | options, config)
    with storage_errors_explained():
        task = SquadTask(settings)
        subject = examine(_checkpoint(config, content), trust_remote_code, _tokenizer(content))
        with _BatchCounter(settings.batch_size, len(task.questions)) as progress:
            return evaluate([subject], task, load_section(Cluster, where), local, progress, output)


def closing_lines(scores: dict[str, Any]) -> str:
    metrics = {"F1": scores["f1"], "Em": scores.get("exact_match", scores.get("exact"))}
    return f"EMF1: {metrics}\nEvaluate Over!"


class _BatchCounter(Progress):
    """Prints a line for each batch, as Golden Stick does."""

    def __init__(self, batch_size: int, questions: int) -> None:
        super().__init__(sys.stdout)
        self._batch_size, self._questions, self._printed_batches = batch_size, questions, 0

    def advance(self, done: int, detail: str = "", always_print: bool = False) -> None:
        batches = -(-self._questions // self._batch_size)
        while self._printed_batches < (batches if done == self._questions else done // self._batch_size):
            self._printed_batches += 1
            self.note(f"Dataset count: {self._printed_batches}/{batches}")

    def begin(self, title: str, total: int, done: int = 0) -> None:
        """Shows no bar."""


def _setting(content: Any, key: str) -> Any:
    return value_at(content, f"model.model_config.{key}")


def _require_causal(config: str, architecture: Any) -> None:
    if architecture is None or architecture in _LLAMAS:
        return
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise UserError(
            f"{config}: model.arch.type is {architecture!r:.80}, which cannot generate here. Supported are "
            f"{', '.join(_LLAMAS)}, and the other causal language models of transformers."
        )


def _checkpoint(config: str, content: Any) -> str:
    name = value_at(content, "load_checkpoint")
    if not (name and isinstance(name, str)):
        raise UserError(f"{config}: load_checkpoint must name a run, a model's folder or a hub model.")
    if name.endswith(".ckpt"):
        raise UserError(f"{config}: {name} is MindSpore's format. Name the model's Hugging Face folder.")
    if _folder_of(name) != name and not _STANDARD_FILE.fullmatch(os.path.basename(name)):
        raise UserError(
            f"{config}: a model is loaded from its folder, where {name} would be passed over. "
            "Give it a folder of its own, as model.safetensors beside the config and the tokenizer."
        )
    return _folder_of(name)


def _tokenizer(content: Any) -> str | None:
    names = (value_at(content, key) for key in _TOKENIZER_KEYS)
    return next((_folder_of(name) for name in names if name and isinstance(name, str)), None)


def _folder_of(name: str) -> str:
    """Golden Stick names single files where transformers takes their folder."""
    return os.path.dirname(storage.absolute(name)) if os.path.isfile(storage.absolute(name)) else name

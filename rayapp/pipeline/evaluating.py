"""What both evaluations do: check the models, spread the work, compare, and write the scores."""

import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rayapp import storage
from rayapp.cluster import Devices, Pool, connect_pool
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.errors import TooFewGpus, UserError, causes
from rayapp.evaluation.bootstrap import paired_difference
from rayapp.evaluation.task import Measured, Subject, Task
from rayapp.imports import quick_imports
from rayapp.models.access import require_weights
from rayapp.recipe import Model
from rayapp.recipe.schema import Cluster as Settings
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import locate_model

FORMAT = 2

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Scores:
    model: str
    scores: dict[str, Any]
    differences: dict[str, dict[str, float | None]]
    """From the first model: for each score its `difference`, and the `low` and `high` of a 95% interval."""
    predictions: dict[str, str]


def listed(paths: Paths) -> list[str]:
    return [os.fspath(one) for one in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def examine(name: str, trust_remote_code: bool, tokenizer: str | None = None) -> Subject:
    location = locate_model(name)
    with quick_imports():
        from rayapp.models import build, config
    build.silence_transformers()
    settings = config.from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
    config.require_writer(settings, name)
    require_weights(location)
    tokenizer = locate_model(tokenizer) if tokenizer else location
    loaded = load_pretrained(tokenizer, trust_remote_code)
    if not loaded.encode("a", add_special_tokens=False):
        raise UserError(f"{tokenizer} holds no tokenizer.")
    config.require_room(settings, Model(pretrained=location), config.needed_embeddings(loaded))
    return Subject(name, location, tokenizer, trust_remote_code, config.context_length(settings)[1])


def examine_all(models: Paths, trust_remote_code: bool) -> list[Subject]:
    if not (names := listed(models)):
        raise UserError("Name a model to evaluate.")
    return [examine(name, trust_remote_code) for name in names]


def evaluate(
    subjects: Sequence[Subject],
    task: Task,
    cluster: Settings,
    local: bool,
    progress: Progress,
    output: PathLike | None = None,
) -> list[Scores]:
    folder = None if output is None else storage.lasting(os.fspath(output))
    if folder:  # Now, and not after hours of work.
        storage.write_bytes(storage.join(folder, ".writable"), b"")
        storage.remove(storage.join(folder, ".writable"))
    with connect_pool(cluster, local, progress.note) as pool:
        measured = [_measure(subject, task, pool, cluster, progress) for subject in subjects]
    results = [
        Scores(subject.name, one.scores, _differences(measured[0], one) if number else {}, one.predictions)
        for number, (subject, one) in enumerate(zip(subjects, measured, strict=True))
    ]
    if folder:
        _write(results, folder)
        progress.note(f"The scores are in {storage.join(folder, 'scores.json')}")
    return results


def read_scores(folder: str) -> list[Scores]:
    """Without predictions."""
    content = storage.read_checked_json(uri := storage.join(folder, "scores.json"), FORMAT)
    own = ("format", "model", "differences", "folder")
    with storage.parsing(uri):
        return [
            Scores(
                one["model"], {key: one[key] for key in one if key not in own}, one.get("differences", {}), {}
            )
            for one in content.get("models", [content])
        ]


def _measure(subject: Subject, task: Task, pool: Pool, cluster: Settings, progress: Progress) -> Measured:
    items = task.cut(subject, load_pretrained(subject.tokenizer, subject.trust_remote_code), progress.note)
    start = functools.partial(_start, subject, task.solver, task.precision, cluster.gpu_memory_limit)
    inputs = [uri for uri in (subject.location, subject.tokenizer) if storage.exists(uri)]
    progress.note(f"Evaluating {subject.name}")
    gpus = 1
    while True:
        answers: list[Any] = []
        progress.begin(task.unit, sum(map(len, items)))
        try:
            for seconds, some in pool.map_on_devices(start, items, inputs, gpus):
                if not answers:
                    progress.note(f"Loading the model took {seconds:.1f} s")
                answers += some
                progress.advance(len(answers))
        except TooFewGpus as error:
            gpus = error.needed
            progress.note(f"The model is too large for fewer than {gpus} GPUs.")
        else:
            progress.end()
            return task.score(answers)


def _start(
    subject: Subject, solver: Callable[..., Any], precision: str, memory_limit: float | None, devices: Devices
) -> Callable[[list[Any]], tuple[float, list[Any]]]:
    """On a worker. With its answers comes the time that loading took."""
    with quick_imports():
        from rayapp.models import inference
        from rayapp.objectives.probes import require_causal
        from rayapp.training import hardware
    began = time.monotonic()
    device, *_ = [
        hardware.claim(name, devices.threads, memory_limit, sharded=False) for name in devices.names
    ]
    # bfloat16's rounding depends on the batch, and on a CPU gains too little to make up for that.
    dtype = hardware.compute_dtype(
        "float32" if (precision, device.type) == ("auto", "cpu") else precision, device
    )
    hardware.choose_kernels(dtype, steady_shapes=False)
    model = inference.load_on_cpu(subject.location, subject.trust_remote_code, dtype)
    model = inference.place(model, devices.names, memory_limit)
    require_causal(model, subject.name)
    solve = solver(model, load_pretrained(subject.tokenizer, subject.trust_remote_code))
    seconds = time.monotonic() - began

    def work(item: list[Any]) -> tuple[float, list[Any]]:
        try:
            return seconds, solve(item)
        except Exception as error:
            if any(map(hardware.ran_out_of_memory, causes(error))):
                raise UserError(
                    "A worker ran out of memory. Lower the batch size or the sequence length."
                ) from None
            raise

    return work


def _differences(first: Measured, other: Measured) -> dict[str, dict[str, float | None]]:
    return {
        name: paired_difference(ratio, other.ratios[name])._asdict() for name, ratio in first.ratios.items()
    }


def _folder_name(number: int, model: str) -> str:
    last = model.rstrip("/").rpartition("/")[2]
    return re.sub(r"[^\w.-]+", "-", f"{number}-{last:.100}").rstrip(".")


def _write(results: list[Scores], folder: str) -> None:
    """Each of several models gets a folder with what it would have got alone."""
    entries = []
    for number, one in enumerate(results, 1):
        name = _folder_name(number, one.model)
        own = storage.join(folder, name) if len(results) > 1 else folder
        entry = {"model": one.model} | one.scores
        if one.predictions:
            storage.write_json(storage.join(own, "predictions.json"), one.predictions, indent=2)
        storage.write_checked_json(storage.join(own, "scores.json"), {"format": FORMAT} | entry, indent=2)
        entries.append(entry | {"folder": name, "differences": one.differences})
    if len(results) > 1:
        if results[0].predictions:
            storage.remove(storage.join(folder, "predictions.json"))  # Of an earlier model on its own.
        storage.write_checked_json(
            storage.join(folder, "scores.json"), {"format": FORMAT, "models": entries}, indent=2
        )

"""Running an evaluation: check the models, spread the batches, compare the models, and write the scores."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.cluster import Devices, Pool, connect
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.errors import TooFewGpus, UserError, causes
from rayapp.evaluation.bootstrap import paired_difference
from rayapp.evaluation.task import ModelInfo, Predictor, Task, TaskResult
from rayapp.imports import quick_imports
from rayapp.models.metadata import require_weights
from rayapp.pipeline.locating import resolve_model, resolve_tokenizer
from rayapp.pipeline.scratch import current_scratch
from rayapp.recipe import Model
from rayapp.recipe.cluster import Cluster
from rayapp.reporting.progress import Progress
from rayapp.runs.results import Scores

FORMAT = 2

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def listed(paths: Paths) -> list[str]:
    return [os.fspath(one) for one in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def examine(name: str, trust_remote_code: bool, tokenizer: str | None = None) -> ModelInfo:
    """Check that a model can be evaluated, without loading its weights."""
    location = resolve_model(name, trust_remote_code)
    with quick_imports():
        from rayapp.models import build, config
    build.silence_transformers()
    settings = config.from_pretrained(Model(pretrained=location, trust_remote_code=trust_remote_code))
    config.require_generative(settings, name)
    require_weights(location)
    tokenizer = resolve_tokenizer(tokenizer) if tokenizer else location
    loaded = load_pretrained(tokenizer, trust_remote_code)
    if not loaded.encode("a", add_special_tokens=False):
        raise UserError(f"{tokenizer} holds no tokenizer.")
    config.require_vocab_fits(settings, Model(pretrained=location), config.needed_embeddings(loaded))
    return ModelInfo(name, location, tokenizer, trust_remote_code, config.context_length(settings)[1])


def inspect_models(models: Paths, trust_remote_code: bool, progress: Progress) -> list[ModelInfo]:
    if not (names := listed(models)):
        raise UserError("Name a model to evaluate.")
    for name in names:  # Says which step is the best.
        resolve_model(name, trust_remote_code, progress.note)
    return [examine(name, trust_remote_code) for name in names]


def evaluate(
    models: Sequence[ModelInfo],
    task: Task,
    cluster: Cluster,
    local: bool,
    progress: Progress,
    output: PathLike | None = None,
) -> list[Scores]:
    folder = None if output is None else storage.lasting(os.fspath(output))
    if folder:  # Now, and not after hours of work.
        storage.write_bytes(storage.join(folder, ".writable"), b"")
        storage.remove(storage.join(folder, ".writable"))
    if not local:
        shared = current_scratch().for_all_nodes
        models = [
            replace(one, location=shared(one.location), tokenizer=shared(one.tokenizer)) for one in models
        ]
    with connect(None, local, progress.note, cluster, runs=1) as pool:
        results = [_run_task(task, info, pool, cluster, progress) for info in models]
    scores: list[Scores] = []
    for info, result in zip(models, results, strict=True):
        baselines = results[0].ratios if scores else {}
        differences = {
            name: paired_difference(one, result.ratios[name])
            for name, one in baselines.items()
            if name in result.ratios
        }
        scores.append(Scores(info.name, result.scores, differences, result.predictions))
    if folder:
        _write_scores(scores, folder)
        progress.note(f"The scores are in {storage.join(folder, 'scores.json')}")
    return scores


def read_scores(folder: str) -> list[Scores]:
    """Read a folder's scores, without the predictions."""
    content = storage.read_checked_json(uri := storage.join(folder, "scores.json"), FORMAT)

    def parse(entry: dict[str, Any]) -> Scores:
        scores = {key: entry[key] for key in entry if key not in ("format", "model", "differences", "folder")}
        return Scores(entry["model"], scores, entry.get("differences", {}), {})

    with storage.parsing(uri):
        return list(map(parse, content.get("models", [content])))


def _run_task(task: Task, info: ModelInfo, pool: Pool, cluster: Cluster, progress: Progress) -> TaskResult:
    batches = task.batches(info, info.load_tokenizer(), progress.note)
    start = functools.partial(
        start_worker, type(task).predictor, task.settings, info, cluster.gpu_memory_limit
    )
    inputs = [uri for uri in (info.location, info.tokenizer) if storage.exists(uri)]
    progress.note(f"Evaluating {info.name}")
    outputs: list[Any] = []
    progress.begin(task.unit, sum(map(len, batches)))
    for seconds, some in on_enough_gpus(pool, start, batches, inputs, progress):
        if not outputs:
            progress.note(f"Loading the model took {seconds:.1f} s")
        outputs += some
        progress.advance(len(outputs))
    progress.end()
    return task.score(outputs)


def on_enough_gpus(
    pool: Pool,
    start: Callable[[Devices], Any],
    batches: Sequence[Any],
    inputs: Sequence[str],
    progress: Progress,
) -> Iterator[Any]:
    """Each batch's result once, as they finish. If a worker finds the model too large, all start again with more GPUs."""
    pending, gpus = dict(enumerate(batches)), 1

    def numbered(devices: Devices) -> Callable[[tuple[int, Any]], tuple[int, Any]]:
        work = start(devices)
        return lambda item: (item[0], work(item[1]))

    while pending:
        try:
            for number, result in pool.map_on_devices(numbered, list(pending.items()), inputs, gpus):
                del pending[number]
                yield result
        except TooFewGpus as error:
            gpus = error.needed
            progress.note(f"The model is too large for fewer than {gpus} GPUs.")


def start_worker(
    predictor: Callable[..., Predictor],
    settings: Any,
    info: ModelInfo,
    memory_limit: float | None,
    devices: Devices,
) -> Callable[[list[Any]], tuple[float, list[Any]]]:
    """Load the model on a worker. Each batch's outputs come back with the seconds that loading took."""
    with quick_imports():
        import torch

        from rayapp.models import inference
        from rayapp.objectives.model_checks import require_causal
        from rayapp.training import hardware
    began = time.monotonic()
    device, *_ = [hardware.claim(one, devices.threads, memory_limit, sharded=False) for one in devices.names]
    # bfloat16's rounding depends on the batch, and on a CPU gains too little to make up for that.
    precision = "float32" if (settings.precision, device.type) == ("auto", "cpu") else settings.precision
    dtype = hardware.compute_dtype(precision, device)
    hardware.choose_kernels(dtype, steady_shapes=False)
    model = inference.load_on_cpu(info.location, info.trust_remote_code, dtype)
    model = inference.to_devices(model, devices.names, memory_limit)
    require_causal(model, info.name)
    predict = predictor(settings, info, model, info.load_tokenizer())
    seconds = time.monotonic() - began

    @torch.inference_mode()
    def work(batch: list[Any]) -> tuple[float, list[Any]]:
        try:
            return seconds, predict(batch)
        except Exception as error:
            if any(map(hardware.ran_out_of_memory, causes(error))):
                raise UserError(
                    "A worker ran out of memory. Lower the batch size or the sequence length."
                ) from None
            raise

    return work


def _write_scores(results: list[Scores], folder: str) -> None:
    """With several models, each gets a folder with the files that it would have alone."""
    entries = []
    for number, one in enumerate(results, 1):
        last = one.model.rstrip("/").rpartition("/")[2]
        name = re.sub(r"[^\w.-]+", "-", f"{number}-{last:.100}").rstrip(".")
        own = storage.join(folder, name) if len(results) > 1 else folder
        entry = {"model": one.model} | one.scores
        if one.predictions:
            storage.write_json(storage.join(own, "predictions.json"), one.predictions, indent=2)
        storage.write_checked_json(storage.join(own, "scores.json"), {"format": FORMAT} | entry, indent=2)
        entries.append(entry | {"folder": name, "differences": one.differences})
    if len(results) > 1:
        if results[0].predictions:
            storage.remove(storage.join(folder, "predictions.json"))  # Left by an earlier, single model.
        storage.write_checked_json(
            storage.join(folder, "scores.json"), {"format": FORMAT, "models": entries}, indent=2
        )

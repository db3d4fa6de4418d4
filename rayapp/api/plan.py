"""`plan`: what a run would consume and need."""

import sys
from dataclasses import dataclass

from rayapp.api.inputs import preview_corpus, storage_faults_explained, with_located_model
from rayapp.cluster.devices import least_used_first, visible_gpus
from rayapp.data.corpus import Rows
from rayapp.data.ordering import order_of
from rayapp.imports import quick_imports
from rayapp.recipe import Overrides, Recipe, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start

# For a recipe that asks for GPUs, planned on a machine without one.
_ASSUMED_GPU_BYTES = 80 << 30
_ASSUMED_GPUS_ON_NODE = 8


@dataclass(frozen=True)
class Examples:
    kept: int
    """Held-out ones and cut ones among them."""
    cut: int
    dropped: dict[str, int]
    """By reason."""
    packing_efficiency: float | None
    """The share of its training rows that examples fill, if they are packed."""


@dataclass(frozen=True)
class SourcePlan:
    tokens: int
    """That it has for training."""
    share: float
    """Of the run's rows."""
    repeats: float
    """How many times the run goes through it."""
    validation_tokens: int
    examples: Examples | None
    """None for plain text."""


@dataclass(frozen=True)
class Plan:
    sources: dict[str, SourcePlan]
    steps: int
    tokens: int
    parameters: int
    trained_parameters: int
    workers: int
    """With `cluster.workers: auto`, as on this machine; with a range, the fewest."""
    accelerator: str
    precision: str
    micro_batch_size: int
    memory_per_worker: int
    """Bytes, estimated."""
    checkpoint_size: int
    """Bytes."""


def plan(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> Plan:
    """Tokenizes what is missing, since shares and repeats are counted in tokens. Trains nothing."""
    checked = load_recipe(recipe, overrides)
    with storage_faults_explained(), Progress(sys.stdout) as progress:
        corpus = preview_corpus(checked, Start.of(checked), progress, local)
    order = order_of(checked, corpus)
    rows, repeats = order.rows_by_source(), order.repeats()
    sources = {
        name: SourcePlan(
            tokens=source.train_tokens,
            share=rows[name] / order.total_rows,
            repeats=repeats[name],
            validation_tokens=source.validation_tokens,
            examples=_examples(corpus.sources[name].rows, checked),
        )
        for name, source in order.sources.items()
    }

    with quick_imports():
        import torch

        from rayapp.models import build
        from rayapp.models.config import fitted_config
        from rayapp.models.footprint import Footprint, outline_of
        from rayapp.objectives.head import chunk_positions
        from rayapp.training.hardware import compute_dtype, memory_bytes
    settings, precision = checked.cluster, checked.train.precision
    gpus = len(least_used_first(settings.model_copy(update={"devices": None}), visible_gpus()))
    gpus *= torch.cuda.is_available()
    device = torch.device("cuda" if gpus or settings.accelerator == "gpu" else "cpu")
    workers = (
        max(1, len(settings.devices or range(gpus)))
        if settings.workers == "auto"
        else settings.fewest_workers
    )
    shards = {"ddp": 1, "fsdp": workers, "hybrid": min(workers, gpus or _ASSUMED_GPUS_ON_NODE)}[
        settings.parallelism
    ]
    if device.type == "cuda" and not gpus:
        memory, bfloat16 = int(_ASSUMED_GPU_BYTES * (settings.gpu_memory_limit or 1)), precision != "float32"
    else:
        memory = memory_bytes(device, 1, settings.gpu_memory_limit)
        bfloat16 = compute_dtype(precision, device) == torch.bfloat16
    build.silence_transformers()
    located = with_located_model(checked)
    model = outline_of(fitted_config(located, corpus.tokenizer), located.model)
    vocab_size = model.config.get_text_config().vocab_size
    footprint = Footprint.of(model, checked, bfloat16, device.type, workers, shards).with_logits(
        vocab_size, chunk_positions(device.type, vocab_size)
    )
    micro_rows = footprint.micro_batch_rows(checked, workers, device.type, memory)
    return Plan(
        sources=sources,
        steps=order.steps,
        tokens=sum(
            rows[name] * one.train_tokens // max(1, one.train_rows) for name, one in order.sources.items()
        ),
        parameters=footprint.parameters,
        trained_parameters=footprint.trained,
        workers=workers,
        accelerator="gpu" if device.type == "cuda" else "cpu",
        precision="bfloat16" if bfloat16 else "float32",
        micro_batch_size=micro_rows,
        memory_per_worker=footprint.bytes_for(micro_rows),
        checkpoint_size=footprint.checkpoint_bytes,
    )


def _examples(rows: Rows | None, recipe: Recipe) -> Examples | None:
    if rows is None:
        return None
    packed = recipe.train.objective == "sft" and recipe.data.packing and rows.train
    filled = rows.train_tokens / (rows.train * recipe.data.sequence_length) if packed else None
    return Examples(rows.kept, rows.cut, rows.dropped, filled)

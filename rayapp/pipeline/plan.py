"""`plan`: works out the data that a run would consume, and the memory and time that it would need."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from rayapp.data.order.streaming import AnyOrder, order_of
from rayapp.data.prepare.source_warnings import file_warnings
from rayapp.data.read.files import SourceFiles, find_sources
from rayapp.data.shards.corpus import Corpus, Rows
from rayapp.data.shards.curation import Curation
from rayapp.errors import UserError
from rayapp.models.metadata import require_weights
from rayapp.pipeline.inputs import preview_corpus
from rayapp.pipeline.locating import with_located_tokenizer
from rayapp.pipeline.memory_check import fits_without_trace, target_on_this_machine
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Draft, Overrides, Recipe
from rayapp.recipe.extras import require_extras
from rayapp.recipe.schedule import BatchSchedule
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start
from rayapp.training.planning.estimate import Estimate
from rayapp.training.planning.planner import Request, estimate
from rayapp.training.planning.target import GPUS_PER_NODE, Target, parse_gpus

# Past about 4 epochs repeated text is worth less, and past 16 little (Muennighoff et al., 2023).
_MAX_REPEATS = 16


@dataclass(frozen=True)
class Examples:
    kept: int
    """Includes held-out and cut examples."""
    cut: int
    dropped: dict[str, int]
    """Counts by reason."""
    packing_efficiency: float | None
    """The share of its training rows that examples fill, if they are packed."""


@dataclass(frozen=True)
class Files:
    count: int
    size: int
    """Bytes, as stored."""


@dataclass(frozen=True)
class SourcePlan:
    tokens: int
    """The tokens that the source has for training."""
    share: float
    """Its share of the run's rows."""
    repeats: float
    """How many times the run goes through it."""
    validation_tokens: int
    examples: Examples | None
    """None for plain text."""
    files: dict[str, Files]
    """By format, such as `jsonl` or `jsonl+gzip`. Empty if a begun run's input is gone."""
    curation: Curation | None = None
    """The documents and tokens left after each rule. None for a source that no rule applies to."""


@dataclass(frozen=True)
class Plan:
    sources: dict[str, SourcePlan]
    """Empty without data."""
    steps: int | None
    """None for epochs without data."""
    tokens: int | None
    """Without data, this assumes that every row is full."""
    parameters: int
    trained_parameters: int
    workers: int
    """For `cluster.workers: auto`, the count on this machine. For a range, the fewest."""
    accelerator: str
    precision: str
    micro_batch_size: int
    memory_per_worker: int
    """The peak size of its tensors. All sizes are in bytes."""
    checkpoint_size: int
    gpu: str | None
    memory_by_part: dict[str, int]
    memory_available: int
    """The memory that a worker has for tensors."""
    fits: bool
    suggestions: list[list[str]]
    """If the run does not fit, lists of overrides with which it does."""
    gpu_hours: float | None
    share_of_peak: float
    """The share of the card's peak FLOPs that `gpu_hours` assumes."""
    warnings: list[str]
    layout: list[str] = field(default_factory=list)
    """The overrides that `cluster.parallelism: auto` stands for on these workers."""
    layout_reason: str | None = None


@repairing
def make_plan(
    draft: Draft,
    overrides: Overrides,
    local: bool,
    gpus: str | None,
    data: bool,
    share_of_peak: float,
    progress: Progress,
) -> Plan:
    if not 0 < share_of_peak <= 1:
        raise UserError(f"The share of peak is above 0 and up to 1, not {share_of_peak}.")
    recipe, target = _with_target(draft, overrides, gpus)
    require_extras(recipe)
    # Tokenizing uses the machines at hand, not those that `gpus` names.
    here = draft.overridden(overrides)
    corpus, files, warnings = _read(here.check(), local, progress) if data else (None, {}, [])
    located = with_located_tokenizer(recipe)
    request = Request(located, corpus.tokenizer if corpus else None, target, suggest=True)
    found = estimate(request, prefer_in_process=fits_without_trace(request))
    if choice := found.choice:
        recipe, located = choice.applied_to(recipe), choice.applied_to(located)
    order = corpus and order_of(recipe, corpus)
    steps, tokens = (order.steps, _tokens(order)) if order else _length_without_data(recipe)
    sources = _sources(recipe, corpus, order, files) if corpus and order else {}
    return Plan(
        sources=sources,
        steps=steps,
        tokens=tokens,
        parameters=found.parameters,
        trained_parameters=found.trained_parameters,
        workers=target.workers,
        accelerator="gpu" if target.card else "cpu",
        precision=found.precision,
        micro_batch_size=found.micro_batch_size,
        memory_per_worker=found.peak_bytes,
        checkpoint_size=found.checkpoint_bytes,
        gpu=target.card and target.card.name,
        memory_by_part=dict(sorted(found.parts.items(), key=lambda part: -part[1])),
        memory_available=found.available_bytes,
        fits=found.fits,
        suggestions=found.suggestions,
        gpu_hours=_gpu_hours(recipe, target, found, tokens, share_of_peak),
        share_of_peak=share_of_peak,
        warnings=[*warnings, *_warnings(located, target, found, sources, data)],
        layout=choice.overrides if choice else [],
        layout_reason=choice.reason if choice else None,
    )


def _read(
    recipe: Recipe, local: bool, progress: Progress
) -> tuple[Corpus, dict[str, SourceFiles], list[str]]:
    """Tokenizes what is missing. Returns the corpus, its files, and the warnings about those."""
    start, files = Start.of(recipe), {}
    with suppress(UserError):  # A begun run needs no input. For any other, this is raised again below.
        files = find_sources(recipe.data, list(recipe.data.sources), start.run.storage_root)
    warnings = file_warnings(recipe.data, files)
    try:
        corpus = preview_corpus(recipe, start, progress, local, needs_weights=False, listed=files)
    except BaseException:  # No plan will carry the warnings, and they may explain the error.
        for warning in warnings:
            progress.note(f"Warning: {warning}")
        raise
    return corpus, files, warnings


def _with_target(draft: Draft, overrides: Overrides, gpus: str | None) -> tuple[Recipe, Target]:
    """`gpus` overrules the recipe's workers, and an override of `cluster.workers` overrules both."""
    if gpus is None:
        recipe = draft.overridden(overrides).check()
        return recipe, target_on_this_machine(recipe)
    count, card = parse_gpus(gpus)
    rented = {"cluster.accelerator": "gpu", "cluster.devices": None}
    workers = {"cluster.workers": count} if count else {}
    recipe = draft.overridden(rented | workers).overridden(overrides).check()
    # The recipe says that its nodes have at least so many.
    on_node = max(GPUS_PER_NODE, recipe.cluster.tensor_parallel)
    return recipe, Target.of_gpus(recipe.cluster.fewest_workers, card, on_node)


def _length_without_data(recipe: Recipe) -> tuple[int | None, int | None]:
    train, batches = recipe.train, BatchSchedule(recipe.train)
    steps = batches.steps_for(-(-train.tokens // recipe.tokens_per_row)) if train.tokens else train.steps
    if not steps or train.cooldown:
        return None, None
    return steps, batches.rows_after(steps) * recipe.tokens_per_row


def _tokens(order: AnyOrder) -> int:
    rows = order.rows_by_source()
    own = sum(rows[name] * one.train_tokens // max(1, one.train_rows) for name, one in order.sources.items())
    return order.branch.tokens + own


def _sources(
    recipe: Recipe, corpus: Corpus, order: AnyOrder, files: dict[str, SourceFiles]
) -> dict[str, SourcePlan]:
    rows, repeats = order.rows_by_source(), order.repeats()
    return {
        name: SourcePlan(
            tokens=source.train_tokens,
            share=rows[name] / max(1, rows.total()),
            repeats=repeats[name],
            validation_tokens=source.validation_tokens,
            examples=_examples(corpus.sources[name].rows, recipe),
            files=_by_format(files[name]) if name in files else {},
            curation=corpus.sources[name].curation,
        )
        for name, source in order.sources.items()
    }


def _by_format(files: SourceFiles) -> dict[str, Files]:
    sizes: dict[str, list[int]] = {}
    for file in (*files.train, *files.validation):
        format = "+".join(filter(None, ["binary" if file.binary else file.format, file.compression]))
        sizes.setdefault(format, []).append(file.size)
    return {format: Files(len(listed), sum(listed)) for format, listed in sorted(sizes.items())}


def _examples(rows: Rows | None, recipe: Recipe) -> Examples | None:
    if rows is None:
        return None
    packed = recipe.train.spec.takes_conversations and recipe.data.packing and rows.train
    filled = rows.train_tokens / (rows.train * recipe.data.sequence_length) if packed else None
    return Examples(rows.kept, rows.cut, rows.dropped, filled)


def _gpu_hours(
    recipe: Recipe, target: Target, found: Estimate, tokens: int | None, share: float
) -> float | None:
    """Returns None if the objective spends its time sampling, or the data sheet's rate does not apply."""
    peak, spec = target.card and target.card.peak_flops, recipe.train.spec
    if (
        not (peak and tokens)
        or spec.samples
        or recipe.train.distill.on_policy
        or found.precision == "float32"
    ):
        return None
    # The cost in forward passes. A backward pass costs two, or one without the weights' gradients.
    forwards = (2 if recipe.model.lora else 3) + recipe.train.has_reference + 2 * spec.compares_rows
    # A step lasts as long as its busiest worker.
    occupied = target.rows(recipe) * target.layout(recipe).data / recipe.train.max_batch_size
    flops = (found.flops_per_token * forwards + found.teacher_flops_per_token) / 3
    return occupied * tokens * flops / (share * peak) / 3600


def _warnings(
    recipe: Recipe, target: Target, found: Estimate, sources: dict[str, SourcePlan], data: bool
) -> Iterator[str]:
    if not found.fits:
        yield f"It does not fit. {found.shortfall}"
    if found.trace_error:
        yield f"This model's step cannot be traced, so its activations are an upper bound. {found.trace_error}"
    rows, workers = recipe.train.max_batch_size, max(target.workers, recipe.cluster.most_workers or 0)
    if (idle := workers - rows * target.layout(recipe).row_workers) > 0:
        yield (
            f"There are more workers than rows: of {workers:,} workers, {idle:,} would be idle in every "
            f"step. Raise train.batch_size from {rows:,}."
        )
    for name, source in sources.items():
        yield from (f"{name}: {warning}" for warning in (source.curation.warnings if source.curation else ()))
        if source.repeats > _MAX_REPEATS:
            yield (
                f"The run repeats {name} {source.repeats:,.0f} times, so the model may learn it by heart. "
                "Add text, or lower its weight or train.steps."
            )
    if data and (origin := recipe.model.pretrained or recipe.model.initial_weights):
        try:
            require_weights(origin)
        except UserError as error:
            yield f"Training would be refused: {error}"

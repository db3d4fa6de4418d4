"""`peek`: reads and decodes the rows of one step, with no cluster."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

from rayapp.data.megatron.sources import found_again
from rayapp.data.order.batches import Batch, format_hash
from rayapp.data.order.example_batches import ExampleBatch, reader_of
from rayapp.data.order.origins import Origins
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.pipeline.inputs import preview_corpus
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.metrics import read_metrics
from rayapp.runs.model_names import find_run
from rayapp.runs.spikes import worst_steps
from rayapp.runs.start import Start, parent_of


@dataclass(frozen=True)
class PeekedSequence:
    """Tokens that attend to each other and to nothing else in the row."""

    kind: str
    tokens: int
    parts: list[tuple[str, bool]]
    """Its text in spans, each with whether it is trained."""


@dataclass(frozen=True)
class PeekedRow:
    source: str
    origins: list[str]
    """`file:line` of each document in the row."""
    input_ids: list[int]
    trained: list[bool]
    """For each token, whether predicting it counts towards the loss."""
    text: str
    passages: list[PeekedSequence]
    """Empty in pretraining."""


@dataclass(frozen=True)
class Peek:
    batch_hash: str
    """The same as in metrics.jsonl."""
    rows: list[PeekedRow]


@dataclass(frozen=True)
class PeekedSpike(Peek):
    step: int
    loss: float | None
    grad_norm: float | None
    """Either is None if it was NaN or infinite."""
    skipped: bool


@repairing
def read_step(recipe: Recipe, step: int, progress: Progress, local: bool) -> Peek:
    if step < 1:
        raise UserError(f"Steps count from 1, so there is no step {step}.")
    start = Start.of(recipe)
    return _read(start.run, Frozen(recipe, preview_corpus(recipe, start, progress, local)), step)


@repairing
def read_spikes(recipe: Recipe, count: int, progress: Progress, local: bool) -> list[PeekedSpike]:
    if count < 1:
        raise UserError(f"The number of steps to show is 1 or more, not {count}.")
    start = Start.of(recipe)
    if not (spikes := worst_steps(read_metrics(start.run), count, not recipe.train.spec.samples)):
        raise UserError(f"{start.run.uri} has too few steps for any to stand out.")
    # The steps were taken with the run's own recipe, whatever has been edited since.
    frozen = start.run.frozen()
    preview_corpus(recipe, start, progress, local)  # Rebuilds any shard that is missing.
    return [
        PeekedSpike(
            **vars(_read(start.run, frozen, one.step)),
            step=one.step,
            loss=one.loss if math.isfinite(one.loss) else None,
            grad_norm=one.grad_norm if math.isfinite(one.grad_norm) else None,
            skipped=one.skipped,
        )
        for one in spikes
    ]


def _read(run: RunFolder, frozen: Frozen, step: int) -> Peek:
    while step <= frozen.branch_step:  # Its parent took that step, perhaps with other data.
        parent = parent_of(str(frozen.recipe.train.init_from), run.storage_root)
        if not find_run(parent.uri) or parent.frozen().branch_step >= frozen.branch_step:
            if not frozen.corpus.branch:  # It takes its batches as if it had run from step 1.
                break
            raise UserError(f"Step {step:,} was taken by {parent.uri}, which is no longer there.")
        run, frozen = parent, parent.frozen()
    (recipe, corpus), folder = frozen, run.tokens_folder
    corpus = replace(corpus, sources={name: found_again(one) for name, one in corpus.sources.items()})
    reader = reader_of(recipe, corpus, folder)
    if step > reader.order.steps:
        raise UserError(f"This run has {reader.order.steps:,} steps, so there is no step {step:,}.")
    (batch,) = reader.read_steps(range(step, step + 1))
    origins, decode = Origins(corpus, folder), reference(corpus.tokenizer, folder).decode
    contents = _contents(batch, recipe.train.spec.records, reader.example_rows, decode)
    rows = [
        PeekedRow(row.source, list(origins.of(row)), ids, trained, decode(ids), sequences)
        for row, (ids, trained, sequences) in zip(reader.rows.rows(step), contents, strict=True)
    ]
    return Peek(format_hash(batch.row_hash_sum()), rows)


def _contents(
    batch: Batch | ExampleBatch, records: str, of_examples: Container[str], decode: Callable[[list[int]], str]
) -> Iterator[tuple[list[int], list[bool], list[PeekedSequence]]]:
    if isinstance(batch, Batch):
        for ids, trained in zip(batch.input_ids_BT.tolist(), batch.trained_BT.tolist(), strict=True):
            yield ids, trained, []
        return

    def shown(kind: str, sequence: TokenSequence) -> PeekedSequence:
        parts: list[tuple[str, bool]] = []
        before: list[int] = []
        for ids, trained in sequence.runs():
            # Decoded alone, SentencePiece's text would lose its first space.
            parts.append((decode(before + ids)[len(decode(before)) :], trained))
            before = ids
        return PeekedSequence(kind, len(sequence), parts)

    for row in batch.rows:
        kinds = {
            "conversations": ["example" if row.source in of_examples else "text"] * len(row.sequences),
            "labelled": ["desirable" if row.metadata.get("label") else "undesirable"],
            "prompts": ["prompt"],
        }.get(records, ["chosen", "rejected"])
        yield (
            [token for sequence in row.sequences for token in sequence.ids.tolist()],
            [flag for sequence in row.sequences for flag in sequence.trained.tolist()],
            list(map(shown, kinds, row.sequences)),
        )

"""`peek`: the rows of one step, with no cluster."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rayapp.data.examples.batches import ExampleBatch, reader_of
from rayapp.data.examples.records import TokenSequence
from rayapp.data.order.batches import Batch, format_hash
from rayapp.data.order.origins import Origins
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.pipeline.inputs import preview_corpus, storage_faults_explained
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start


@dataclass(frozen=True)
class PeekedPassage:
    """Tokens that attend to each other and to nothing else in the row."""

    kind: str
    tokens: int
    parts: list[tuple[str, bool]]
    """Its text, in stretches that are trained or not."""


@dataclass(frozen=True)
class PeekedRow:
    source: str
    origins: list[str]
    """`file:line` of each document in the row."""
    input_ids: list[int]
    trained: list[bool]
    """For each token, whether predicting it counts towards the loss."""
    text: str
    passages: list[PeekedPassage]
    """Empty in pretraining."""


@dataclass(frozen=True)
class Peek:
    batch_hash: str
    """As in metrics.jsonl."""
    rows: list[PeekedRow]


@repairing
def peek(recipe: RecipeLike, overrides: Overrides = (), *, step: int = 1, local: bool = False) -> Peek:
    """The batch of a step, counted from 1, as training sees it on any number of workers."""
    checked = load_recipe(recipe, overrides)
    if step < 1:
        raise UserError(f"Steps count from 1, so there is no step {step}.")
    with storage_faults_explained(), Progress(sys.stderr) as progress:
        start = Start.of(checked)
        corpus, folder = preview_corpus(checked, start, progress, local), start.run.tokens_folder
        reader = reader_of(checked, corpus, folder)
        if step > reader.order.steps:
            raise UserError(f"This run has {reader.order.steps:,} steps, so there is no step {step:,}.")
        (batch,) = reader.read_steps(range(step, step + 1))
        origins, decode = Origins(corpus, folder), reference(corpus.tokenizer, folder).decode
        contents = _contents(batch, checked.train.spec.records, decode)
        return Peek(
            format_hash(batch.row_hash_sum()),
            [
                PeekedRow(row.source, list(origins.of(row)), ids, trained, decode(ids), passages)
                for row, (ids, trained, passages) in zip(reader.rows.rows(step), contents, strict=True)
            ],
        )


def _contents(
    batch: Batch | ExampleBatch, records: str, decode: Callable[[list[int]], str]
) -> Iterator[tuple[list[int], list[bool], list[PeekedPassage]]]:
    if isinstance(batch, Batch):
        for ids, trained in zip(batch.input_ids_BT.tolist(), batch.trained_BT.tolist(), strict=True):
            yield ids, trained, []
        return

    def shown(kind: str, passage: TokenSequence) -> PeekedPassage:
        parts: list[tuple[str, bool]] = []
        before: list[int] = []
        for ids, trained in passage.runs():  # Decoded alone, SentencePiece's text would lose its first space.
            parts.append((decode(before + ids)[len(decode(before)) :], trained))
            before = ids
        return PeekedPassage(kind, len(passage), parts)

    for row in batch.rows:
        kinds = {
            "conversations": ["example" if row.source else "text"] * len(row.sequences),
            "labelled": ["desirable" if row.metadata.get("label") else "undesirable"],
            "prompts": ["prompt"],
        }.get(records, ["chosen", "rejected"])
        yield (
            [token for passage in row.sequences for token in passage.ids.tolist()],
            [flag for passage in row.sequences for flag in passage.trained.tolist()],
            list(map(shown, kinds, row.sequences)),
        )

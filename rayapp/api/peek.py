"""`peek`: the rows of one step, with no cluster."""

import sys
from dataclasses import dataclass

from rayapp.api.inputs import preview_corpus, storage_faults_explained
from rayapp.data.batches import BatchReader, format_hash
from rayapp.data.encoders import reference
from rayapp.data.origins import Origins
from rayapp.errors import UserError
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start


@dataclass(frozen=True)
class PeekedRow:
    source: str
    origins: list[str]
    """`file:line` of each document in the row."""
    input_ids: list[int]
    trained: list[bool]
    """For each token, whether predicting it counts towards the loss."""
    text: str


@dataclass(frozen=True)
class Peek:
    batch_hash: str
    """As in metrics.jsonl."""
    rows: list[PeekedRow]


def peek(recipe: RecipeLike, overrides: Overrides = (), *, step: int = 1, local: bool = False) -> Peek:
    """The batch of a step, counted from 1, as training sees it on any number of workers."""
    checked = load_recipe(recipe, overrides)
    if step < 1:
        raise UserError(f"Steps count from 1, so there is no step {step}.")
    with storage_faults_explained(), Progress(sys.stderr) as progress:
        start = Start.of(checked)
        corpus, folder = preview_corpus(checked, start, progress, local), start.run.tokens_folder
        reader = BatchReader(checked, corpus, folder)
        if step > reader.order.steps:
            raise UserError(f"This run has {reader.order.steps:,} steps, so there is no step {step:,}.")
        (batch,) = reader.read_steps(range(step, step + 1))
        origins, decode = Origins(corpus, folder), reference(corpus.tokenizer, folder).decode
        rows = zip(
            reader.order.rows(step), batch.input_ids_BT.tolist(), batch.trained_BT.tolist(), strict=True
        )
        return Peek(
            format_hash(batch.row_hash_sum()),
            [
                PeekedRow(row.source, list(origins.of(row)), ids, trained, decode(ids))
                for row, ids, trained in rows
            ],
        )

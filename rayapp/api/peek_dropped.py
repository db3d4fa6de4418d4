"""`rayapp.peek_dropped`."""

import sys

from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.curate import without_model
from rayapp.pipeline.dropped import DroppedDocument, read_dropped
from rayapp.pipeline.scratch import scratch_scope
from rayapp.pipeline.stored_recipes import read_draft
from rayapp.recipe import Overrides, RecipeLike
from rayapp.reporting.progress import Progress


def peek_dropped(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    rule: str | None = None,
    count: int = 3,
    local: bool = False,
) -> list[DroppedDocument]:
    """Return the first documents that each rule drops, or only a rule such as `gopher` or `gopher.min_words`."""
    with storage_errors_explained(), scratch_scope(), Progress(sys.stderr) as progress:
        checked = without_model(read_draft(recipe, overrides).overridden(overrides))
        return read_dropped(checked, rule, count, progress, local)

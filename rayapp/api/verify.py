"""`rayapp.verify`."""

import os

from rayapp.pipeline import verify as pipeline
from rayapp.pipeline.command import storage_errors_explained
from rayapp.tabular.verify import TableChecker


def verify(run: str | os.PathLike[str]) -> pipeline.Verification:
    """Check every file of a run or a sweep, with its shards and tokenizer, or of a model that rayapp wrote."""
    with storage_errors_explained():
        return pipeline.verify(os.fspath(run), TableChecker())

"""`prepare`: tokenize, and nothing else."""

import sys
from dataclasses import dataclass

from rayapp.cluster import connect
from rayapp.data.shards.corpus import SourceShards
from rayapp.pipeline.inputs import Inputs, storage_faults_explained
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Overrides, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start


@dataclass(frozen=True)
class PreparedSource:
    """Counts include the source's validation files."""

    tokens: int
    documents: int
    shards: int
    skipped_records: int


@repairing
def prepare(
    recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False
) -> dict[str, PreparedSource]:
    """Tokenize whatever has no shard yet, and count what each source holds."""
    checked = load_recipe(recipe, overrides)
    with storage_faults_explained(), Progress(sys.stdout) as progress:
        start = Start.of(checked)
        inputs = Inputs(checked, start, progress)
        with connect(checked, start.run.path("logs"), local, progress.note) as cluster:
            corpus = inputs.corpus(cluster)
    return {name: _counted(source) for name, source in corpus.sources.items()}


def _counted(source: SourceShards) -> PreparedSource:
    listed, rows = [*source.train, *source.validation], source.rows
    return PreparedSource(
        tokens=rows.train_tokens + rows.validation_tokens if rows else sum(shard.tokens for shard in listed),
        documents=rows.kept if rows else sum(shard.documents for shard in listed),
        shards=len(listed),
        skipped_records=sum(shard.skipped for shard in listed),
    )

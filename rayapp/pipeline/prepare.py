"""`prepare`: tokenize, and nothing else."""

from dataclasses import dataclass

from rayapp.data.shards.corpus import SourceShards
from rayapp.pipeline.inputs import Inputs, connect_for_data
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start


@dataclass(frozen=True)
class PreparedSource:
    """Counts include the source's validation files, and leave out what curation drops."""

    tokens: int
    documents: int
    shards: int
    skipped_records: int


@repairing
def prepare(recipe: Recipe, local: bool, progress: Progress) -> dict[str, PreparedSource]:
    start = Start.of(recipe)
    inputs = Inputs(recipe, start, progress)
    with connect_for_data(recipe, start.run, local, progress) as cluster:
        corpus = inputs.corpus(cluster)
    return {name: _counted(source) for name, source in corpus.sources.items()}


def _counted(source: SourceShards) -> PreparedSource:
    listed, rows = [*source.train, *source.validation], source.rows
    distinct = source.train if source.splits_documents else listed
    return PreparedSource(
        tokens=rows.train_tokens + rows.validation_tokens
        if rows
        else sum(shard.used.tokens for shard in listed),
        documents=rows.kept if rows else sum(shard.used.documents for shard in listed),
        shards=len(distinct),
        skipped_records=sum(shard.skipped for shard in distinct),
    )

"""Gopher's rules and MinHash in datatrove, as its own examples chain them. It runs in datatrove's environment."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(source: str, output: str) -> None:
    def writer(name: str) -> JsonlWriter:
        return JsonlWriter(f"{output}/{name}", compression=None)

    config, cores = minhash.MinhashConfig(), os.cpu_count() or 1
    # The cheaper filter goes first, and the signatures are made in the same pass.
    filtering = [
        JsonlReader(source),
        GopherQualityFilter(exclusion_writer=writer("dropped/quality")),
        GopherRepetitionFilter(exclusion_writer=writer("dropped/repetition")),
        writer("filtered"),
        minhash.MinhashDedupSignature(f"{output}/signatures", config),
    ]
    removing = minhash.MinhashDedupFilter(f"{output}/remove", exclusion_writer=writer("dropped/copies"))
    stages = [
        (filtering, cores),
        (
            [minhash.MinhashDedupBuckets(f"{output}/signatures", f"{output}/buckets", config=config)],
            config.num_buckets,
        ),
        ([minhash.MinhashDedupCluster(f"{output}/buckets", f"{output}/remove", config)], 1),
        ([JsonlReader(f"{output}/filtered"), removing, writer("kept")], cores),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(
            pipeline, tasks, min(tasks, cores), f"{output}/logs/{number}", start_method="fork"
        ).run()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Finding the rows of step 10^8 in a blend of 100 sources, beside finding those of step 1."""

import time
import tracemalloc

from benchmarks.measure import llama, report
from rayapp.data.order.streaming import Order
from rayapp.data.shards.corpus import Corpus, Shard, SourceShards
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.recipe import load_recipe

FAR = 10**8


def main() -> None:
    weights = {f"source{n}": {0: n + 1, 1000 * (n % 10 + 1): 100 - n} for n in range(100)}
    sources = {name: {"path": name, "weight": weight} for name, weight in weights.items()}
    recipe = load_recipe(
        {
            "model": {"architecture": llama(128)},
            "data": {"sequence_length": 2048, "sources": sources},
            "train": {"steps": FAR, "batch_size": 1024},
        }
    )
    # Finding rows takes only the shards' sizes, so these need no files.
    shards = {
        name: SourceShards([Shard(f"{n:032x}", 10**9 * (n + 1), 1, 0, [], [], 0)], [])
        for n, name in enumerate(sources)
    }
    corpus = Corpus(StoredTokenizer("", "", 50257, (), 0, 0, True), shards)

    def find(step: int) -> float:
        began = time.perf_counter()
        assert len(Order(recipe, corpus).rows(step)) == 1024
        return 1000 * (time.perf_counter() - began)

    times = [(find(1), find(FAR)) for _ in range(9)]
    near, far = (
        report(f"step {step:,}, ms", column, 0)
        for step, column in zip((1, FAR), zip(*times, strict=True), strict=True)
    )
    for step in (1, FAR):
        tracemalloc.start()
        find(step)
        print(f"step {step:,}, peak MB: {tracemalloc.get_traced_memory()[1] / 1e6:.2f}")
        tracemalloc.stop()
    print(f"time {far / near:.2f}x")


if __name__ == "__main__":
    main()

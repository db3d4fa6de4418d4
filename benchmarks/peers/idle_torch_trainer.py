"""A TorchTrainer that does nothing but wait for the first batch of a Ray Data stream."""

import json
import sys
import time

import ray
import ray.data
import ray.train
from ray.train.torch import TorchTrainer


def wait_for_a_batch() -> float:
    next(iter(ray.train.get_dataset_shard("train").iter_batches(batch_size=8)))
    return time.time()


ray.init("local", include_dashboard=False)
result = TorchTrainer(
    wait_for_a_batch,
    scaling_config=ray.train.ScalingConfig(num_workers=1),
    run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
    datasets={
        "train": ray.data.from_items(list(range(64)), override_num_blocks=2).map_batches(lambda batch: batch)
    },
).fit()
print(json.dumps({"first_batch_at": result.return_value}))

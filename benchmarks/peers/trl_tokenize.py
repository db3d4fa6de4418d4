"""Time SFTTrainer's preparation of conversations, on all cores, once the file has been loaded."""

import json
import os
import sys
import tempfile
import time
from typing import Any

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, path = sys.argv[1:]


class Timed(SFTTrainer):
    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        prepared = super()._prepare_dataset(*args, **kwargs)
        print(json.dumps({"seconds": time.monotonic() - began}))
        return prepared


with tempfile.TemporaryDirectory() as output:
    Timed(
        model,
        args=SFTConfig(output, use_cpu=True, bf16=False, dataset_num_proc=os.cpu_count()),
        train_dataset=load_dataset("json", data_files=path, split="train", cache_dir=output),
    )

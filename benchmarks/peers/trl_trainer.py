"""One of TRL's trainers on a JSONL file, with its defaults but for the settings given."""

import json
import resource
import statistics
import sys
import tempfile
import time
from typing import Any

import trl
from datasets import load_dataset
from transformers import TrainerCallback

from benchmarks.rewards import variety

kind, model, path, settings = *sys.argv[1:4], json.loads(sys.argv[4])
times: list[float] = []


class Clock(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        times.append(time.monotonic())

    on_step_end = on_train_begin


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [variety(turns[0]["content"], {}) for turns in completions]


with tempfile.TemporaryDirectory() as output:
    arguments = getattr(trl, f"{kind}Config")(
        output,
        num_train_epochs=1,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=load_dataset("json", data_files=path, split="train", cache_dir=output),
        callbacks=[Clock()],
        **({"reward_funcs": reward} if kind == "GRPO" else {}),
    )
    trainer.train()
lengths = [line[key] for line in trainer.state.log_history if (key := "completions/mean_length") in line]
cut_off = [line[key] for line in trainer.state.log_history if (key := "completions/clipped_ratio") in line]
answer = {
    "seconds": times[-1] - times[0],
    "steps": len(times) - 1,
    "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    "completion_tokens": statistics.fmean(lengths or [0]),
    "finished": 1 - statistics.fmean(cut_off or [0]),
}
print(json.dumps(answer))

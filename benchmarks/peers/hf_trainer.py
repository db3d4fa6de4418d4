"""transformers.Trainer on a recipe's model, settings and very batches, read from memory."""

import json
import resource
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

settings = json.loads(sys.argv[1])
gpu = settings["gpu"]
rows = np.load(settings["rows"])
train_NT = torch.from_numpy(rows["train"].astype(np.int64))


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if gpu:
            torch.cuda.synchronize()
        self.times.append(time.monotonic())

    on_step_end = on_train_begin


torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings["architecture"], use_cache=False))
clock = Clock()
with tempfile.TemporaryDirectory() as output:
    arguments = TrainingArguments(
        output,
        max_steps=settings["steps"],
        per_device_train_batch_size=settings["batch_size"],
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        warmup_steps=min(100, settings["steps"] // 10),
        gradient_checkpointing=settings["activation_checkpointing"],
        weight_decay=0.1,
        adam_beta2=0.95,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        gradient_accumulation_steps=settings["passes"],
        use_cpu=not gpu,
        bf16=gpu,
        tf32=gpu or None,
        torch_compile=gpu,
        logging_nan_inf_filter=False,  # It would wait for the GPU after every pass.
    )
    dataset = [{"input_ids": row, "labels": row} for row in train_NT]
    Trainer(model, arguments, train_dataset=dataset, callbacks=[clock]).train()
peak_bytes = (
    torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
)

model.eval()
losses = []
with torch.no_grad():
    for name in set(rows.files) - {"train"}:
        held_out_NT = torch.from_numpy(rows[name].astype(np.int64))
        total = sum(model(input_ids=ids, labels=ids).loss.item() * len(ids) for ids in held_out_NT.split(8))
        losses.append(total / len(held_out_NT))
answer = {"step_seconds": np.diff(clock.times).tolist(), "peak_bytes": peak_bytes}
print(json.dumps(answer | {"validation_loss": float(np.mean(losses)) if losses else None}))

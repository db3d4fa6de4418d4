"""Tokenize a JSONL file the usual way: datasets.map, batched, on all cores."""

import os
import sys

from datasets import load_dataset
from transformers import AutoTokenizer

path, tokenizer_name, cache = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
dataset = load_dataset("json", data_files=path, split="train", cache_dir=cache)
dataset.map(
    lambda batch: {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]},
    batched=True,
    num_proc=os.cpu_count(),
    remove_columns=dataset.column_names,
)

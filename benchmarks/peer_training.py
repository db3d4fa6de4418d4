"""Hand a recipe's model, settings and batches to transformers.Trainer."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Measured, run
from rayapp.data.order.batches import BatchReader
from rayapp.pipeline.inputs import preview_corpus
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start

TRAINER = "benchmarks.peers.hf_trainer"


def run_trainer(recipe_path: Path, *overrides: str) -> Measured:
    return run(TRAINER, json.dumps(trainer_settings(recipe_path, *overrides)))


def trainer_settings(recipe_path: Path, *overrides: str) -> dict[str, Any]:
    """Writes the batches beside the recipe."""
    recipe = load_recipe(recipe_path, overrides)
    start = Start.of(recipe)
    with (recipe_path.parent / "peer.log").open("a") as log:
        corpus = preview_corpus(recipe, start, Progress(log), local=True)
    reader = BatchReader(recipe, corpus, start.run.tokens_folder)
    batches = reader.read_steps(range(1, reader.order.steps + 1))
    validation = {
        f"validation-{name}": batch.input_ids_BT for name, batch in reader.read_validation().items()
    }
    rows = recipe_path.parent / "rows.npz"
    np.savez(rows, train=np.concatenate([batch.input_ids_BT for batch in batches]), **validation)
    micro = recipe.train.micro_batch_size
    rows_a_pass = recipe.train.max_batch_size if micro == "auto" else micro
    return {
        "rows": str(rows),
        "architecture": {"vocab_size": corpus.tokenizer.vocab_size, **(recipe.model.architecture or {})},
        "steps": reader.order.steps,
        "activation_checkpointing": recipe.train.activation_checkpointing,
        "batch_size": rows_a_pass,
        "passes": recipe.train.max_batch_size // rows_a_pass,
        "gpu": recipe.cluster.accelerator == "gpu",
        "learning_rate": recipe.train.learning_rate,
    }

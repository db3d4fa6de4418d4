"""`languages generate`: writes the recipe of one of the paper's runs, in the paper's three files."""

import os
from typing import Any

from rayapp import storage
from rayapp.data.languages.rules import language as language_named
from rayapp.errors import UserError
from rayapp.languages.paper_corpus import label
from rayapp.pipeline.command import storage_errors_explained
from rayapp.pipeline.evaluating import PathLike
from rayapp.recipe.languages import PAPER_TOKENIZER, TRAIN_SETS, require_language
from rayapp.recipe.loading import dump_yaml

PARENTHESIS_MODELS = {
    "CROSS": "flat-parens_vocab500-uniform_deplength-nesting-nolimit",
    "NEST": "nested-parens0.49_vocab500-uniform",
    "RAND": "random_vocab500-uniform",
}
_RANDOM = "randinit"
_GPT2_TOKENS = 50257
_GPT2_SMALL = {
    **{"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024},
    **{"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
}
_TRAINING = {
    **{"steps": 3000, "batch_size": 512, "optimizer": "adamw", "learning_rate": 6e-4, "warmup_steps": 300},
    **{"schedule": "linear", "final_learning_rate_fraction": 0, "betas": [0.9, 0.999], "weight_decay": 0.1},
    **{"max_grad_norm": 1, "checkpoint_every": 100, "checkpoint_minutes": None, "keep_checkpoints": "all"},
}


def generate(
    language: str,
    train_set: str,
    seed: int,
    weights: str,
    *,
    position_embeddings: bool = True,
    data: PathLike = "babylm_data_perturbed",
    checkpoint_root: PathLike = "babylm_models",
    parenthesis_root: PathLike = "parenthesis_models",
    conf: PathLike = "conf",
) -> str:
    """Returns the path of the file to train. Earlier files of the same names are replaced."""
    markers, name = language_named(require_language(language)).markers, label(language)
    if train_set not in TRAIN_SETS:
        raise UserError(f"The training set is {' or '.join(TRAIN_SETS)}, not {train_set!r:.40}.")
    if weights not in (_RANDOM, *PARENTHESIS_MODELS):
        raise UserError(f"The weights are {_RANDOM}, {', '.join(PARENTHESIS_MODELS)}, not {weights!r:.40}.")
    if seed < 0:
        raise UserError(f"A seed is 0 or more, not {seed}.")
    variant = "" if position_embeddings else "_no_positional_encodings"
    group = f"babylm_{name}_{train_set}_{weights}{variant}"
    run_id, folder = f"{group}_seed{seed}", storage.join(os.fspath(conf), group)
    corpus = storage.join(os.fspath(data), f"babylm_{name}")
    runs = storage.join(os.fspath(checkpoint_root), group)

    start = PARENTHESIS_MODELS.get(weights)
    model = {
        "architecture": _GPT2_SMALL | {"vocab_size": _GPT2_TOKENS + len(markers)},
        "position_embeddings": position_embeddings,
        "initial_weights": start and storage.join(os.fspath(parenthesis_root), start, "checkpoint-5000"),
    }
    source = {
        "path": storage.join(corpus, f"babylm_{train_set}", "*.train"),
        "validation": storage.join(corpus, "babylm_dev", "*.dev"),
        "format": "ids",
    }
    model_file = f"gpt2{variant.replace('_', '-')}-small-{name}-{weights}.yaml"
    dataset_file = f"dataset_{name}_{train_set}_seed{seed}.yaml"
    train_file = f"seed{seed}/train_{name}_{train_set}_{weights}{variant}_seed{seed}.yaml"
    contents: dict[str, dict[str, Any]] = {
        model_file: {
            "tokenizer": PAPER_TOKENIZER,
            "model": model,
            "data": {"sequence_length": 1024, "markers": list(markers)},
        },
        f"seed{seed}/{dataset_file}": {
            "data": {"order": "documents", "sources": {f"babylm_{name}_{train_set}_seed{seed}": source}}
        },
        train_file: {
            "inherit": [dataset_file, f"../{model_file}"],
            "name": run_id,
            "storage": storage.join(runs, run_id, "runs"),
            "seed": seed,
            "train": _TRAINING,
        },
    }
    with storage_errors_explained():
        if storage.is_local(runs):
            os.makedirs(storage.absolute(runs), exist_ok=True)
        for file, content in contents.items():
            storage.write_bytes(storage.join(folder, file), dump_yaml(content).encode())
    return storage.join(folder, train_file)

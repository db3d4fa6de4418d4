import csv
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "likes",
    "chases",
    "finds",
    "red",
    "small",
    "quick",
    "old",
    "naïve",
    "東京",
]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
_EXPERTS = LLAMA | {"num_key_value_heads": 1, "num_experts_per_tok": 2}
MIXTRAL = _EXPERTS | {"model_type": "mixtral", "num_local_experts": 4}
# It has a routing bias, and its first block has no experts.
GLM_MOE = _EXPERTS | {
    "model_type": "glm4_moe",
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "head_dim": 16,
}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 5}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [f"{number} " + " ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for number in range(count)]


def jsonl(texts, column="text"):
    return "".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in texts)


def make_project(folder):
    """Two sources and a recipe that trains in a moment. Returns the recipe's path."""
    (folder / "a.jsonl").write_text(jsonl(sentences(200, seed=1)), "utf-8")
    (folder / "b.txt").write_text("\n".join(sentences(120, seed=2)), "utf-8")
    recipe = {
        "storage": str(folder / "runs"),
        "tokenizer": {"train": {"vocab_size": 300}},
        "model": {"architecture": LLAMA},
        "data": {
            "sequence_length": 32,
            "split": "90,10,0",
            "sources": {
                "a": {"path": str(folder / "a.jsonl"), "weight": 3},
                "b": {"path": str(folder / "b.txt"), "weight": {0: 1, 6: 3}},
            },
        },
        "train": {"steps": 12, "batch_size": 8, "precision": "float32", "checkpoint_every": 4},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "tiny.yaml"


def metrics(run_folder, *keys):
    lines = [json.loads(line) for line in (Path(run_folder) / "metrics.jsonl").read_text().splitlines()]
    return [tuple(line[key] for key in keys) for line in lines] if keys else lines


def curve(run_folder):
    return metrics(run_folder, "step", "loss", "learning_rate", "batch_hash")


def assert_same_steps(run_folder, reference):
    """Each step once, with the same rows and nearly the same loss."""
    assert metrics(run_folder, "step", "batch_hash") == metrics(reference, "step", "batch_hash")
    losses = [[line["loss"] for line in metrics(run)] for run in (run_folder, reference)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(ROOT)} | more


def python(*arguments, cwd=None, **more):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(**more), timeout=900
    )


def cli(*arguments, **options):
    return python("-m", "rayapp", *arguments, **options)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def missing(reason):
    (pytest.fail if os.environ.get("RAYAPP_NO_SKIPS") else pytest.skip)(reason)


def hub_model(name):
    """The local folder of a model that has been downloaded. Tests never download."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "tokenizer.json")
    if not isinstance(config, str):
        missing(f"{name} is not in the Hugging Face cache; `make test-models` downloads it")
    return str(Path(config).parent)


def trial_rows(sweep_folder):
    with (Path(sweep_folder) / "trials.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rates(*values):
    return f"sweep.parameters.train.learning_rate={{grid: {list(values)}}}"

"""The promise under tensor, context and expert parallelism, on real process groups."""

import pytest
import torch
from safetensors.torch import load_file

import rayapp
from tests.chats import chat_recipe, make_model, pairs, write_records
from tests.helpers import GLM_MOE, GPT_OSS, LLAMA, assert_same_steps, curve, make_project, metrics
from tests.processes import train_on_workers

HEADS = LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2}
BIASED = HEADS | {"attention_bias": True, "mlp_bias": True}
QWEN = HEADS | {"model_type": "qwen3", "head_dim": 8, "tie_word_embeddings": True}
QWEN_MOE = QWEN | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
WIDE = QWEN | {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_hidden_layers": 1}
LORA, CHECKPOINTING = {"model.lora": {"rank": 2}}, {"train.activation_checkpointing": True}
LONG, ADAMW = {"train.steps": 50, "train.micro_batch_size": "auto"}, {"train.optimizer": "adamw"}


def layout(workers, parallelism, **degrees):
    keys = {f"cluster.{kind}_parallel": degree for kind, degree in degrees.items()}
    return workers, {"cluster.parallelism": parallelism} | keys


# The model, the settings that one worker has too, and the layout.
PRETRAINING = {
    "llama": (BIASED, LONG | {"data.isolate_documents": True}, layout(4, "fsdp", tensor=2, context=2)),
    "qwen": (QWEN, LONG | ADAMW | {"train.z_loss": 0.01}, layout(4, "hybrid", tensor=2)),
    "experts": (QWEN_MOE, LONG | {"train.expert_loss_weight": 1}, layout(4, "ddp", tensor=2, expert=4)),
    # A worker without rows, and a routing bias.
    "idle": (GLM_MOE, CHECKPOINTING | {"train.batch_size": 1}, layout(4, "fsdp", expert=2)),
    # Windows, sinks, one key-value head, and a row that does not divide.
    "sinks": (
        GPT_OSS,
        {"data.sequence_length": 31, "data.reset_position_ids": True},
        layout(2, "ddp", context=2, expert=2),
    ),
    # Its plan gathers the outputs of its attention's layers.
    "gathered": (
        HEADS | {"model_type": "olmo2"},
        {"train.samples": ["the cat", "a"]},
        layout(2, "ddp", tensor=2),
    ),
    "compiled": (QWEN, {"train.compile": True, "train.steps": 2}, layout(2, "ddp", tensor=2)),
    "automatic": (HEADS, {"train.batch_size": 1}, layout(2, "auto")),
}
TUNING = {
    "sft": (QWEN_MOE, LORA | CHECKPOINTING, layout(4, "fsdp", tensor=2, expert=2)),
    "dpo": (QWEN, {}, layout(4, "fsdp", tensor=2, context=2)),
    "dpo-lora": (BIASED, LORA, layout(2, "ddp", tensor=2)),
    "reward": (BIASED, {}, layout(2, "ddp", context=2)),
    "sft-quantized": (WIDE, LORA | {"model.quantization": "nf4"}, layout(4, "fsdp", tensor=2)),
}
MOVES = [layout(4, "fsdp", tensor=2), layout(2, "ddp", context=2, expert=2), layout(3, "fsdp")]


def both(folder, name, settings, workers, keys):
    return [
        {
            "workers": count,
            "on_node": min(count, 2),
            "overrides": settings | keys | {"name": f"{name}-{count}"},
        }
        | {"gradients": f"{folder}/{name}-{count}"}
        for count in (1, workers)
    ]


@pytest.fixture(scope="module")
def folder(forking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    recipe, scenarios = make_project(folder), []
    short = {
        "train.steps": 4,
        "train.micro_batch_size": 3,
        "train.learning_rate": 1e-3,
        "train.checkpoint_every": None,
        "train.eval_rows": 7,  # Two workers get different numbers of micro-batches.
    }
    for name, (model, settings, how) in PRETRAINING.items():
        scenarios += both(folder, name, short | {"model.architecture": model} | settings, *how)

    moved = short | {"model.architecture": QWEN_MOE, "train.steps": 8}
    for name, settings in {"moved": moved, "moved8": moved | {"train.optimizer": "adamw8bit"}}.items():
        for number, (workers, keys) in enumerate(MOVES[: 3 if name == "moved" else 2], 1):
            scenarios.append(
                {"workers": workers, "overrides": settings | keys | {"name": name}, "stop_at": 2 * number}
            )
        scenarios += [
            {"workers": 1, "overrides": settings | MOVES[0][1] | {"name": one}} for one in (name, f"{name}-1")
        ]
    _, dropout = layout(2, "ddp", tensor=2)
    dropout |= short | {"model.architecture": HEADS | {"attention_dropout": 0.2}}
    scenarios += [
        {"workers": 2, "overrides": dropout | {"name": name}, **stop}
        for name, stop in (("unbroken", {}), ("broken", {"stop_at": 2}), ("broken", {}))
    ]
    (folder / "log").write_text(train_on_workers(recipe, scenarios, **forking))

    scenarios = []
    for name, (model, settings, how) in TUNING.items():
        own = {
            "model.pretrained": make_model(folder / name, model),
            "train.objective": name.partition("-")[0],
        }
        sizes = {"train.steps": 3, "data.split": "80,20", "train.batch_size": 3, "train.micro_batch_size": 1}
        scenarios += both(folder, name, own | sizes | settings, *how)
    recipe = write_records(folder / "chat.yaml", [chat_recipe(folder, "unused", pairs(12))])
    train_on_workers(recipe, scenarios, **forking)
    return folder


@pytest.mark.parametrize("name", [*PRETRAINING, *TUNING])
def test_a_layout_equals_one_worker(folder, name):
    workers = (PRETRAINING | TUNING)[name][2][0]
    names = f"{name}-{workers}", f"{name}-1"
    many, one = (folder / "runs" / each for each in names)
    assert set(metrics(many, "workers")) == {(workers,)}
    assert_same_steps(many, one)
    gradients = [load_file(folder / each) for each in names]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    assert max(gradient.abs().max() for gradient in gradients[0].values()) > 1e-4
    found, expected = (metrics(each)[-1] for each in (many, one))
    for key in expected.keys() & {
        "tokens",
        "grad_norm",
        "validation_loss",
        "margin",
        "z_loss",
        "expert_imbalance",
        "loss_by_source",
    }:
        assert found[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-4), key
    weights = (load_file(each / "model/model.safetensors") for each in (many, one))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_the_log_names_the_layout_and_why_it_was_picked(folder):
    log = (folder / "log").read_text()
    assert "sharded over 4, tensor parallel over 2, context parallel over 2" in log
    assert "cannot be compiled" not in log
    # One row would leave the second worker idle.
    assert "_parallel=2: it should be the fastest that fits 2 CPU workers" in log


def test_replies_are_those_of_one_worker(folder):
    many, one = (
        [file.read_text() for file in sorted(folder.glob(f"runs/gathered-{count}/samples/*"))]
        for count in (2, 1)
    )
    assert many == one != []


def test_a_run_moves_through_layouts_and_ends_on_one_worker(folder):
    assert [workers for (workers,) in metrics(folder / "runs/moved", "workers")] == [4, 4, 2, 2, 3, 3, 1, 1]
    assert_same_steps(folder / "runs/moved", folder / "runs/moved-1")
    assert not rayapp.verify(folder / "runs/moved").problems


def test_moments_in_8_bits_move_too(folder):
    runs = folder / "runs/moved8", folder / "runs/moved8-1"
    assert metrics(runs[0], "batch_hash") == metrics(runs[1], "batch_hash")
    moved, still = (load_file(one / "model/model.safetensors") for one in runs)
    # Moments that were lost would move the weights by about the learning rate.
    assert max((moved[name] - still[name]).abs().mean() for name in moved) < 1e-4


def test_a_resume_on_the_same_layout_is_exact_with_dropout(folder):
    assert curve(folder / "runs/broken") == curve(folder / "runs/unbroken")

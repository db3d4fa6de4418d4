"""Blocks really are compiled, once, and give the losses of eager ones."""

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import rayapp
from rayapp.training import compiling, setup
from tests.chats import chat_recipe, make_model, pairs
from tests.helpers import GPT_OSS, LLAMA, MIXTRAL, metrics

DEEP = {"num_hidden_layers": 3}


@pytest.fixture
def graphs(monkeypatch):
    """The operations of each graph of a block that reaches the compiler."""
    found = []

    def backend(module, inputs):
        text = module.print_readable(print_output=False)
        if "linear" in text:
            found.append(text)
        return aot_eager(module, inputs)

    monkeypatch.setattr(compiling, "BACKEND", backend)
    setup._reset_compiler_if_changed.cache_clear()
    return found


def assert_same_losses(recipe, overrides, tolerance=1e-4):
    eager = {"name": "eager", "train.compile": False, "train.activation_checkpointing": False}
    runs = (
        rayapp.train(recipe, {"train.steps": 4} | overrides | more, local=True).folder
        for more in ({"train.compile": True}, eager)
    )
    compiled, expected = ([loss for (loss,) in metrics(run, "loss")] for run in runs)
    assert compiled == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("checkpointing", "parallelism", "apart"),
    [(False, "ddp", False), (True, "fsdp", False), ("selective", "ddp", True)],
)
def test_all_blocks_and_steps_of_pretraining_share_one_graph(
    recipe, graphs, checkpointing, parallelism, apart
):
    overrides = {
        "model.architecture": LLAMA | DEEP,
        "train.activation_checkpointing": checkpointing,
        "train.micro_batch_size": 4,
        "cluster.parallelism": parallelism,
        "data.isolate_documents": apart,
    }
    assert_same_losses(recipe, overrides)
    (graph,) = graphs
    assert ("tag_activation_checkpoint" in graph, "segment_attention" in graph) == (
        bool(checkpointing),
        apart,
    )


def test_experts_are_balanced_within_one_graph(recipe, graphs, tmp_path):
    overrides = {
        "model.architecture": MIXTRAL | DEEP | {"router_aux_loss_coef": 1.0},
        "train.activation_checkpointing": True,
    }
    assert_same_losses(recipe, overrides)
    assert len(graphs) == 1
    assert metrics(tmp_path / "runs/tiny", "expert_imbalance") == metrics(
        tmp_path / "runs/eager", "expert_imbalance"
    )


@pytest.mark.parametrize(
    ("objective", "overrides", "count"),
    [
        ("sft", {"train.activation_checkpointing": "selective"}, 1),
        # The first block's input needs no gradient.
        ("dpo", {"train.activation_checkpointing": True, "model.lora": {"rank": 2, "targets": "q_proj"}}, 2),
    ],
)
def test_post_training_needs_no_graph_for_other_lengths(
    tmp_path, chat_model, graphs, objective, overrides, count
):
    assert_same_losses(chat_recipe(tmp_path, chat_model, pairs(40), objective), overrides)
    assert len(graphs) == count


@pytest.mark.parametrize("checkpointing", [True, "selective"])
def test_a_block_that_is_not_one_graph(tmp_path, graphs, capsys, checkpointing):
    model = make_model(tmp_path / "model", GPT_OSS | {"num_hidden_layers": 1})
    assert_same_losses(
        chat_recipe(tmp_path, model, pairs(40)), {"train.activation_checkpointing": checkpointing}
    )
    in_parts = checkpointing is True
    assert (len(graphs) > 1, "cannot be compiled whole" not in capsys.readouterr().out) == (
        in_parts,
        in_parts,
    )


def test_without_a_compiler_it_says_so_and_runs_eagerly(recipe, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    setup._reset_compiler_if_changed.cache_clear()
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}):
        assert_same_losses(recipe, {"train.activation_checkpointing": True}, tolerance=0)
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "Warning" in line)
    assert "runs eagerly" in warning and "No working C++ compiler" in warning

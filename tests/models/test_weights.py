import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayapp.models import build, initialization
from rayapp.models.counting import flops_per_token
from rayapp.models.pretrained import load_pretrained
from rayapp.recipe import Model
from tests.helpers import GPT2, LLAMA

ARCHITECTURES = [
    LLAMA | {"pad_token_id": 3, "tie_word_embeddings": True},
    GPT2,
    LLAMA | {"model_type": "gemma2", "num_key_value_heads": 1, "head_dim": 16},
    LLAMA | {"model_type": "mixtral", "num_key_value_heads": 1},
    LLAMA | {"model_type": "apertus"},
    GPT2 | {"model_type": "openai-gpt"},
    {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2},
]


def initialize_model(architecture, take_block=lambda block: None):
    config = AutoConfig.for_model(**{"vocab_size": 200} | architecture)
    return initialization.initialize_model(config, Model(architecture=architecture), 0, take_block)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda one: one["model_type"])
def test_first_weights_are_drawn_as_transformers_draws_them(architecture):
    ours = initialize_model(architecture)
    theirs = AutoModelForCausalLM.from_config(ours.config)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (mine == 0).sum() == (other == 0).sum(), name
        spread = other.std(correction=0).item()
        assert mine.std(correction=0).item() == pytest.approx(spread, rel=0.3), name
        assert mine.mean().item() == pytest.approx(other.mean().item(), abs=spread), name


def test_each_block_is_handed_on_before_the_next_takes_memory(monkeypatch):
    found, made, all_blocks = [], [], build.all_blocks
    monkeypatch.setattr(build, "all_blocks", lambda model: found.extend(all_blocks(model)) or found)
    initialize_model(
        LLAMA | {"num_hidden_layers": 3},
        lambda _: made.append([not one.mlp.up_proj.weight.is_meta for one in found]),
    )
    assert made == [[True, False, False], [True, True, False], [True, True, True]]


def test_pretrained_blocks_are_handed_on_before_they_are_read(unbroken):
    empty = []
    load_pretrained(
        f"{unbroken.folder}/model", False, lambda block: empty.append(next(block.parameters()).is_meta)
    )
    assert empty == [True, True]


def test_flops_agree_with_llm_c():
    """It reports 468,000 tokens a second as 41% of an H100."""
    gpt2 = build.create(AutoConfig.for_model("gpt2", vocab_size=50304), Model(pretrained="unread"), "meta")
    flops = flops_per_token(gpt2, 1024)
    assert 468_000 * flops / 989e12 == pytest.approx(0.41, abs=0.007)

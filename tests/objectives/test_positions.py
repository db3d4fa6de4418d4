"""With any position encoding, a sequence's loss and its next token are what transformers gives it alone."""

import copy
import functools

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from rayapp.data.order.batches import Batch
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.sequences import TokenSequence
from rayapp.evaluation.losses import window_losses
from rayapp.evaluation.perplexity import Window
from rayapp.generation.request import Sampling
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.grpo import Grpo
from rayapp.objectives.next_token import NextToken
from rayapp.objectives.reward import RewardModel
from rayapp.objectives.sft import Sft
from rayapp.recipe import objective_settings
from rayapp.recipe.data import Resets
from rayapp.training.group import WorkerGroup

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 50,
    "initializer_range": 0.2,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
ROPE = {"rope_theta": 1e4, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 12}
LONG = ROPE | ORIGINAL | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_parameters": ROPE | {"rope_type": "dynamic"}, "max_position_embeddings": 12}
YARN = ROPE | ORIGINAL | {"rope_type": "yarn"}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}
WINDOWS = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
# With one head, half of the indexer's scores are zero, and so tie.
SPARSE = {"index_topk": 5, "index_n_heads": 1, "index_head_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
SPARSE |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "head_dim": 8}
MODELS = {
    "longrope": ("phi3", ORIGINAL | {"rope_parameters": LONG}),
    "longrope-scales": (
        "phimoe",
        EXPERTS | {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.4}},
    ),
    "dynamic": ("llama", DYNAMIC),
    "dynamic-unpacked": ("lfm2", DYNAMIC | {"layer_types": ["conv", "full_attention"]}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "scaled-queries": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    "temperature": ("llama4_text", LLAMA4 | {"floor_scale": 16, "attn_scale": 1.0}),
    "chunks": ("llama4_text", LLAMA4 | {"attention_chunk_size": 10}),
    "windows": ("gemma3_text", WINDOWS),
    "window": ("mistral", {"sliding_window": 10}),
    "m-rope": ("qwen2_vl", {"rope_parameters": LONG | {"mrope_section": [4, 2, 2]}}),
    "alibi": ("bloom", {}),
    "offset": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "recurrent": ("mamba", {"state_size": 4}),
    "own-state": ("rwkv", {"attention_hidden_size": 32}),
    "own-cache": ("minimax", EXPERTS | {"block_size": 4}),
    "sparse": ("deepseek_v32", SPARSE),
    "sparse-shared": ("glm_moe_dsa", SPARSE),
    "sparse-by-value": ("doge", {"keep_window_size": 5, "attn_implementation": "eager"}),
    "blocks": (
        "minimax_m3_vl_text",
        EXPERTS
        | {"layer_types": ["indexed_attention"] * 2, "index_block_size": 4, "index_topk_blocks": 3}
        | {"index_n_heads": 2, "index_head_dim": 16, "rotary_dim": 8, "shared_intermediate_size": 32},
    ),
}
_RANDOM = np.random.default_rng(0)
SEQUENCES = [TokenSequence(_RANDOM.integers(50, size=n), np.arange(n) > 0) for n in (27, 4, 13, 12, 6, 19)]


def make(name, kind=AutoModelForCausalLM, **more):
    family, settings = MODELS[name][0], SHAPE | copy.deepcopy(MODELS[name][1]) | more
    if family == "qwen2_vl":
        vision = {"depth": 1, "hidden_size": 32, "embed_dim": 16, "num_heads": 2}
        kind, settings = AutoModelForImageTextToText, {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(family, **settings)).eval()


def logits_alone(model, ids):
    """Dynamic NTK remembers the longest row that it has seen, so each gets a new model."""
    return copy.deepcopy(model)(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0]


@functools.cache
@torch.no_grad()
def log_probs_alone(name):
    model = make(name)
    return [
        logits_alone(model, one.ids)[:-1].log_softmax(1).gather(1, torch.tensor(one.ids[1:, None]))[:, 0]
        for one in SEQUENCES
    ]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("segments", [True, False], ids=["segments", "masks"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_examples_and_isolated_documents(name, segments):
    sft, expected = Sft(make(name)).eval(), log_probs_alone(name)
    sft.check_model(segments=segments)
    assert_close(sft.token_log_probs(SEQUENCES), torch.cat(expected))
    assert_close(sft.token_log_probs(SEQUENCES[1:]), torch.cat(expected[1:]))
    if not sft.packs:
        return
    pretraining = NextToken(make(name)).eval()
    pretraining.check_model(Resets(True, True), segments)
    ids, positions = np.zeros((2, 2, 44), np.int64)
    for row, some in enumerate([SEQUENCES[2::-1], SEQUENCES[3:]]):
        joined = np.concatenate([one.ids for one in some])
        ids[row, : len(joined)] = joined
        lengths = [*map(len, some[:-1]), len(some[-1]) + 44 - len(joined)]
        positions[row] = np.concatenate(list(map(np.arange, lengths)))
    lengths = np.array([44, 37])
    batch = Batch(0, ids, (positions > 0) & (np.arange(44) < lengths[:, None]), lengths, positions)
    assert_close(pretraining(batch), -torch.cat(expected).sum())
    assert pretraining(batch.part(2, 3)) == 0


@pytest.mark.parametrize("name", ["longrope", "dynamic"])
def test_gradients(name):
    sft, plain = Sft(make(name)), make(name)
    sft.check_model()
    sft(ExampleBatch(0, [ExampleRow(SEQUENCES)])).backward()
    for one in sorted(SEQUENCES, key=len):
        ids = torch.tensor(one.ids)[None]
        (plain(input_ids=ids, labels=ids).loss * (len(one) - 1)).backward()
    for found, expected in zip(sft.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["longrope", "dynamic"])
@torch.no_grad()
def test_reward_models(name):
    model = make(name, AutoModelForSequenceClassification, num_labels=1)
    expected = torch.cat([logits_alone(model, one.ids) for one in SEQUENCES])
    objective = RewardModel(model, torch.float32)
    objective.check_model()
    assert_close(objective.scores(SEQUENCES), expected)


@pytest.mark.parametrize("name", MODELS)
def test_perplexity(name):
    windows = [Window(number, 0, one.ids, 1) for number, one in enumerate(SEQUENCES)]
    for number, _, losses in window_losses(make(name), 8, windows):
        assert_close(-torch.from_numpy(losses), log_probs_alone(name)[number])


@pytest.mark.parametrize("name", ["window", "windows", "chunks"])
@torch.no_grad()
def test_a_mask_between_documents_keeps_the_windows(name):
    ids, positions = np.concatenate([one.ids for one in SEQUENCES[1::-1]]), np.r_[:4, :27]
    batch = Batch(0, ids[None], positions[None] > 0, np.array([31]), positions[None], Resets(False, True))
    losses = []
    for segments in (True, False):
        objective = NextToken(make(name))
        objective.check_model(batch.resets, segments)
        losses.append(objective(batch))
    assert_close(*losses)


@pytest.mark.parametrize("name", [name for name in MODELS if "dynamic" not in name])
@torch.no_grad()
def test_grpo_samples_each_prompt_as_if_it_were_alone(name):
    """At a temperature near 0, so that the likeliest token of a whole pass is the only right one."""
    grpo = Grpo(make(name), torch.float32, objective_settings.Grpo(max_new_tokens=6))
    grpo.check_model()
    grpo._seed, grpo._sampling = 0, Sampling((), 40, temperature=1e-6)
    prompts, plain = [SEQUENCES[5].ids, SEQUENCES[1].ids, SEQUENCES[0].ids[:9]], make(name)
    batch = ExampleBatch(0, [ExampleRow([TokenSequence(ids, ids < 0)]) for ids in prompts])
    for prompt, group in zip(
        prompts, grpo.sample(batch, 1, 2, MicroBatching(WorkerGroup(), 3, 8, 999)), strict=True
    ):
        ids = prompt.tolist()
        for _ in range(6):
            ids.append(int(plain(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1, :40].argmax()))
        if "sparse" in name:  # In transformers too, ties fall otherwise with a cache than in a whole pass.
            options = {"max_new_tokens": 6, "do_sample": False, "suppress_tokens": list(range(40, 50))}
            ids = plain.generate(torch.tensor(prompt)[None], **options)[0].tolist()
        assert [one.tolist() for one in group] == [ids[len(prompt) :]] * 2

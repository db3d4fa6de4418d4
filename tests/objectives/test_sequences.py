"""However passages are laid out, each is scored as if it were alone. And sampling matches the model."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.sequences import TokenSequence
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models import build
from rayapp.objectives import sequences as layout
from rayapp.objectives.base import MicroBatching
from rayapp.objectives.sft import Sft
from rayapp.training.group import WorkerGroup
from tests.helpers import GPT2, LLAMA

GROUPED = LLAMA | {"num_key_value_heads": 1}
# With whether it packs, and whether it then attends passage by passage.
ARCHITECTURES = {
    "llama": (GROUPED, True, True),
    "gpt2": (GPT2 | {"n_positions": 20}, True, True),
    "windowed": (GROUPED | {"model_type": "mistral", "sliding_window": 5}, True, True),
    "capped": (
        GROUPED
        | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 1.0},
        True,
        True,
    ),
    "sinks": (
        GROUPED | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 5, "num_local_experts": 4},
        True,
        True,
    ),
    "chunked": (
        GROUPED
        | {
            "model_type": "llama4_text",
            "head_dim": 16,
            "attention_chunk_size": 4,
            "num_local_experts": 2,
            "intermediate_size_mlp": 32,
        },
        True,
        True,
    ),
    "masked": (GROUPED, True, False),
    "bloom": ({"model_type": "bloom", "hidden_size": 32, "n_layer": 2, "n_head": 2}, False, False),
    "convolving": (GROUPED | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, False, False),
}


def make(name):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **ARCHITECTURES[name][0], vocab_size=50, initializer_range=0.2, pad_token_id=None
    )
    model = AutoModelForCausalLM.from_config(config)
    build.remove_dropout(model)
    return model


def some_passages():
    rng = np.random.default_rng(0)
    return [
        TokenSequence(rng.integers(50, size=n), (rng.random(n) < 0.7) & (np.arange(n) > 0))
        for n in (20, 3, 9, 2, 11, 7, 16)
    ]


def alone(model, sequence):
    ids = torch.from_numpy(sequence.ids)
    each = model(input_ids=ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return each[sequence.trained[1:]].sum()


def with_gradients(model, value):
    model.zero_grad()
    value.backward()
    return value.detach().float(), [weight.grad.clone() for weight in model.parameters()]


@pytest.mark.parametrize("width", [4096, 32])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_equals_unpacked(name, width, monkeypatch):
    monkeypatch.setattr(layout, "_SEGMENTED_WIDTH", width)
    model, sequences = make(name), some_passages()
    objective = Sft(model)
    objective.check_model(segments=name != "masked")
    assert (objective.packs, objective.segmented) == ARCHITECTURES[name][1:]
    work = objective.plan(
        ExampleBatch(0, [ExampleRow(sequences[:4]), ExampleRow(sequences[4:])]),
        1,
        MicroBatching(WorkerGroup(), 2, 1, 70),
    )
    packed = with_gradients(model, sum(map(objective, work.parts)) / work.terms)
    expected = with_gradients(model, -sum(alone(model, one) for one in sequences) / work.terms)
    torch.testing.assert_close(packed, expected, atol=1e-5, rtol=1e-5)

    weights = torch.linspace(-1, 1, len(sequences)) / work.terms
    expected = with_gradients(model, torch.stack([alone(model, one) for one in sequences]) @ weights)
    for head in (objective.head, None):
        objective.head = head
        scored = with_gradients(model, objective.log_probs(sequences).float() @ weights)
        torch.testing.assert_close(scored, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name, (*_, segmented) in ARCHITECTURES.items() if segmented])
def test_shared_prefixes_are_computed_once_with_the_same_gradients(name, monkeypatch):
    monkeypatch.setattr(layout, "_SEGMENTED_WIDTH", 24)  # Several rows, with padding.
    objective, widths = Sft(model := make(name)), []
    objective.check_model()
    objective.infer(objective._try_sharing_prefixes)
    replies = [3, 4, 5], [3, 4, 5], [3, 4], [3, 9, 9, 9], [8]
    sequences = [
        TokenSequence.continuing(np.arange(1, end), np.array(one)) for end in (9, 4) for one in replies
    ]
    weights = torch.linspace(-1, 2, len(sequences)) / 20
    expected = with_gradients(model, torch.stack([alone(model, one) for one in sequences]) @ weights)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].numel()))
    shared = with_gradients(model, objective.log_probs(sequences).float() @ weights)
    torch.testing.assert_close(shared, expected, atol=1e-5, rtol=1e-5)
    assert widths == [8 + 7 + 7]


def test_bfloat16_does_not_hide_a_small_leak():
    config = AutoConfig.for_model(**ARCHITECTURES["convolving"][0], vocab_size=50)
    torch.manual_seed(0)
    objective = Sft(AutoModelForCausalLM.from_config(config).bfloat16(), torch.bfloat16)
    objective.check_model()
    assert not objective.packs


def test_padding_counts_towards_the_size_of_a_pass():
    objective = Sft(make("masked"))
    objective.check_model(segments=False)
    rows = [ExampleRow([TokenSequence(np.zeros(n, int), np.zeros(n, bool))]) for n in [100] + [51] * 40]
    parts = objective.parts(0, rows, MicroBatching(WorkerGroup(), 41, 8, 800))
    assert sum(map(len, parts)) == len(rows)
    assert max(objective.lay_out(part.sequences).inputs.ids_BT.size for part in parts) <= 900


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_sampling_with_a_cache_draws_what_whole_passes_would(name):
    model, rng, stops = make(name).eval(), np.random.default_rng(1), tuple(range(6))
    prompts = [rng.integers(50, size=length) for length in (9, 2, 5)]
    requests = [Request(prompt, 8, seed, 4) for seed, prompt in enumerate(prompts)]
    draws, sizes, generator = [one.draws() for one in requests], [], Generator(model)
    assert bool(generator.continuous_columns) == (name != "convolving")
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: sizes.append(tuple(ids[0].shape))
    ):
        completions = generator.generate(requests, Sampling(stops, temperature=0.7))
    groups = [completions[start : start + 4] for start in (0, 4, 8)]
    assert sizes[0] == (3, 9)
    assert sum(rows * width for rows, width in sizes[1:]) == sum(
        len(ids) - 1 for group in groups for ids in group
    )
    assert len({len(ids) for group in groups for ids in group}) > 1
    for prompt, group, own in zip(prompts, groups, draws, strict=True):
        for completion, numbers in zip(group, own, strict=True):
            expected = []
            while len(expected) < 8 and not set(expected) & set(stops):
                logits = model(input_ids=torch.tensor([[*prompt, *expected]])).logits[0, -1]
                expected.append(int(((logits / 0.7).softmax(0).cumsum(0) < numbers[len(expected)]).sum()))
            assert completion.tolist() == expected

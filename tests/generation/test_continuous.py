"""Rows that join and leave a batch get the tokens that they would get alone."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from rayapp.generation import unpadding
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.generation.scheduling import prefix_groups
from tests.families import FAMILIES, SHAPE, class_of

# The first has a `floor_scale` of 8, and the others a recurrent state.
STATIC = {"llama4", "qwen3.5", "lfm2", "nemotron_h", "mamba2"}
RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.integers(20, 99, (2, 19))
PROMPTS = [
    np.concatenate([start, RANDOM.integers(20, 99, rest)])
    for start, rest in [(FIRST, 1), (SECOND, 3), (FIRST[:0], 1), (FIRST, 6), (SECOND, 0), (FIRST[:0], 14)]
]


def make(name):
    family = FAMILIES[name]
    text = SHAPE | {"vocab_size": 448, "pad_token_id": None, "initializer_range": 0.3} | family.text
    settings = {"text_config": text, **family.wrapper} if family.wrapper else text
    torch.manual_seed(0)
    return class_of(name).from_config(AutoConfig.for_model(family.model_type, **settings)).eval()


def shapes_seen(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    return shapes


@torch.no_grad()
def assert_drawn_from_whole_passes(model, requests, completions, sampling):
    rows = [(one, draws) for one in requests for draws in one.draws()]
    for (request, draws), ids in zip(rows, completions, strict=True):
        whole = torch.tensor([[*request.prompt, *ids[:-1]]])
        cdf = model(input_ids=whole, use_cache=False).logits[0, -len(ids) :].softmax(1).cumsum(1).numpy()
        assert (cdf < draws[: len(ids), None]).sum(1).tolist() == ids.tolist()
        assert not set(ids[:-1]) & set(sampling.stop_ids)
        assert ids[-1] in sampling.stop_ids or len(ids) == request.max_new_tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_draws_what_whole_passes_would(name, monkeypatch):
    monkeypatch.setattr("rayapp.generation.kv_cache._SPARE_COLUMNS", 3)
    monkeypatch.setattr("rayapp.generation.unpadding._CALL_BYTES", 0)
    generator, sampling = Generator(model := make(name)), Sampling(tuple(range(50)), temperature=1)
    assert bool(generator.continuous_columns) == (name not in STATIC)
    requests = [Request(prompt, 7 - seed % 3, seed, 1 + seed % 2) for seed, prompt in enumerate(PROMPTS)]
    assert_drawn_from_whole_passes(model, requests, generator.generate(requests, sampling, 2), sampling)


@pytest.mark.parametrize("batch_size", [1, 3, None])
def test_prompts_of_any_lengths_in_any_batch(batch_size):
    """Some are the beginning of others, or the same. A long one joins short ones, and rows outlast the buffers."""
    model, rng = make("gemma3"), np.random.default_rng(batch_size or 0)
    stems, sampling = rng.integers(20, 99, (3, 70)), Sampling(tuple(range(15)), temperature=1)
    prompts = [stems[rng.integers(3), : rng.choice([1, 2, 30, 31, 70])] for _ in range(14)]
    requests = [Request(one, rng.choice([1, 9, 45]), seed, 1 + seed % 3) for seed, one in enumerate(prompts)]
    completions = Generator(model).generate(requests, sampling, batch_size)
    assert_drawn_from_whole_passes(model, requests, completions, sampling)


def test_rows_that_end_make_room_for_waiting_ones():
    generator = Generator(model := make("qwen3"))
    assert generator.continuous_columns
    requests = [Request(np.array([40, 41 + seed]), 30 if seed % 4 == 0 else 2, seed) for seed in range(16)]
    shapes = shapes_seen(model)
    generator.generate(requests, Sampling(()), batch_size=4)
    steps = [rows for rows, width in shapes if width == 1]
    assert max(steps) == 4 and sum(steps) == 4 * 29 + 12
    assert len(steps) < 2 * 29  # Batch by batch, each of the four would take 29.


def test_a_prefix_is_computed_once_wherever_its_prompts_stand():
    generator, (first, second) = Generator(model := make("qwen3")), RANDOM.integers(20, 99, (2, 100))
    assert generator.continuous_columns
    prompts = [np.append([first, second][number % 2], [100 + number, 7]) for number in range(10)]
    shapes = shapes_seen(model)
    generator.generate([Request(prompt, 1, 0, 8) for prompt in prompts], Sampling(()), batch_size=2)
    assert sum(rows * width for rows, width in shapes) == 2 * 100 + 10 * 2


def test_a_long_row_does_not_make_the_short_ones_read_its_width(monkeypatch):
    read, attend = [], unpadding.scaled_dot_product_attention

    def noting(query, key, *rest, **options):
        read.append((len(key), key.shape[2]))
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(unpadding, "scaled_dot_product_attention", noting)
    monkeypatch.setattr(unpadding, "_CALL_BYTES", 20_000 / torch.get_num_threads())
    query, (key, value) = torch.randn(9, 2, 3, 8), torch.randn(2, 9, 2, 300, 8)
    mask = (torch.arange(300) >= torch.tensor([290, 280, 285, 0, 2, 270, 260, 290, 299])[:, None])[
        :, None, None
    ]
    with unpadding.skipping_padding():
        found = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    torch.testing.assert_close(found, attend(query, key, value, mask))
    assert read == [(3, 20), (2, 300), (4, 40)]


def test_passages_are_shared_and_not_only_the_system_message():
    def prompt(passage, question):
        return np.array([1] * 20 + [passage] * 100 + [question] * question)

    prompts = [prompt(2, 1), *(prompt(passage, question) for passage in (3, 4) for question in (5, 6, 7))]
    assert sorted(prefix_groups(prompts)) == [(0, [0]), (120, [3, 2, 1]), (120, [6, 5, 4])]


def test_a_row_with_nan_spoils_no_row_that_takes_its_slot():
    generator, sampling = Generator(model := make("qwen3")), Sampling((), temperature=1)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[447] = torch.nan
    prompts = [np.arange(100, 112), np.array([50, *[447] * 10]), np.array([60, 61]), np.array([70])]
    requests = [Request(one, 2 if seed == 1 else 8, seed) for seed, one in enumerate(prompts)]
    first, _, *rest = generator.generate(requests, sampling._replace(vocab_size=447), batch_size=2)
    alone = [
        generator.generate([one], sampling._replace(vocab_size=447))[0] for one in requests[:1] + requests[2:]
    ]
    assert [one.tolist() for one in (first, *rest)] == [one.tolist() for one in alone]

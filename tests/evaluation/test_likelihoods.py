import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayapp.evaluation import likelihoods
from rayapp.evaluation.harness import requests
from rayapp.evaluation.likelihoods import Likelihoods, Scored
from tests.families import FAMILIES, SHAPE, class_of
from tests.helpers import GPT2, LLAMA

OTHERS = {
    "gpt2": GPT2,
    "gpt_neo": {
        "model_type": "gpt_neo",
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 2,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 32,
    },
    "bloom": {"model_type": "bloom", "hidden_size": 32, "n_layer": 2, "n_head": 2},
    "falcon": {
        "model_type": "falcon",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "alibi": True,
    },
    "mistral": SHAPE | {"model_type": "mistral", "sliding_window": 30},
    "dynamic": LLAMA
    | {
        "max_position_embeddings": 30,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    },
}
IN_ROWS = {"llama4", "bloom", "falcon", "qwen3.5", "lfm2", "nemotron_h", "mamba2"}


def model_of(name):
    torch.manual_seed(0)
    if name in OTHERS:
        config = AutoConfig.for_model(**{"initializer_range": 0.1, "vocab_size": 448} | OTHERS[name])
        return AutoModelForCausalLM.from_config(config).eval()
    family = FAMILIES[name]
    text = SHAPE | {"vocab_size": 448, "pad_token_id": None} | family.text
    settings = {"text_config": text, **family.wrapper} if family.wrapper else text
    return class_of(name).from_config(AutoConfig.for_model(family.model_type, **settings)).eval()


def branching():
    """Shots that all share, contexts that some share, and endings. One is the beginning of another."""
    rng = np.random.default_rng(0)
    shots, found = rng.integers(1, 200, 14), []
    for context in (rng.integers(1, 200, length) for length in (2, 9, 25)):
        for ending in (rng.integers(1, 200, length) for length in (1, 1, 4, 7)):
            found.append(Scored(np.concatenate([shots, context, ending]), len(ending)))
    return [*found, Scored(shots[:5], 4), found[2], Scored(rng.integers(1, 200, 2), 1)]


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_each_sequence_gets_what_it_would_alone(name, monkeypatch):
    monkeypatch.setattr(likelihoods, "_CPU_PASS_TOKENS", 17)
    model, sequences, expected = model_of(name), branching(), []
    with torch.no_grad():
        sequences[0].ids[-1] = model(torch.tensor(sequences[0].ids[None, :-1])).logits[0, -1].argmax()
        for ids, count in sorted(
            sequences, key=lambda one: len(one.ids)
        ):  # Dynamic RoPE remembers a long input.
            logits = model(torch.tensor(ids[None, :-1]), use_cache=False).logits[0, -count:].log_softmax(-1)
            expected.append(
                (
                    logits[range(count), ids[-count:]].sum().item(),
                    logits.argmax(-1).tolist() == ids[-count:].tolist(),
                )
            )
    scorer = Likelihoods(model)
    found = scorer(sorted(sequences, key=lambda one: len(one.ids)))
    assert [one[0] for one in found] == pytest.approx([one[0] for one in expected], abs=1e-4)
    assert [one[1] for one in found] == [one[1] for one in expected] and any(one[1] for one in found)
    assert bool(scorer.shared_length) == (name not in IN_ROWS)


def test_a_prefix_runs_once_and_the_head_only_where_it_is_scored(monkeypatch):
    monkeypatch.setattr(likelihoods, "_CPU_PASS_TOKENS", 40)
    scorer, sequences, counts = Likelihoods(model := model_of("llama3")), branching(), {"in": 0, "out": 0}
    assert scorer.shared_length
    for name, layer in ("in", model.get_input_embeddings()), ("out", model.get_output_embeddings()):
        layer.register_forward_hook(
            lambda _, __, output, name=name: counts.update({name: counts[name] + output.shape[1]})
        )
    scorer(sequences)
    assert counts == {
        "in": len({tuple(ids[:end]) for ids, _ in sequences for end in range(1, len(ids))}),
        "out": len(
            {tuple(ids[:end]) for ids, count in sequences for end in range(len(ids) - count, len(ids))}
        ),
    }


def test_batches_part_no_choices_of_one_item(monkeypatch):
    monkeypatch.setattr(requests, "_NEW_TOKENS_IN_A_BATCH", 200)
    rng = np.random.default_rng(0)
    contexts = [rng.integers(1, 70_000, 20) for _ in range(40)]
    listed = [requests.Likelihood(n, np.r_[contexts[n // 4], rng.integers(1, 99, 3)], 3) for n in range(160)]
    batches = list(requests.likelihood_batches(listed))
    assert len(batches) > 4 and sorted(one.number for batch in batches for one in batch) == list(range(160))
    assert sum(len({one.number // 4 for one in batch}) for batch in batches) == 40

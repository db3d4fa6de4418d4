"""Every verb that samples does what its own settings say, whatever the model's folder stores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models.inference import load_on_cpu
from rayapp.models.mlflow_model import MlflowModel
from tests.chats import chat_recipe, pairs
from tests.squads import write_squad

STORED = {
    "filters": {"do_sample": True, "repetition_penalty": 9.0, "top_k": 2, "min_p": 0.9, "typical_p": 0.2},
    "tokens": {"suppress_tokens": list(range(9, 300)), "forced_eos_token_id": 7, "no_repeat_ngram_size": 1},
    "invalid": {
        "num_beams": 3,
        "num_return_sequences": 5,
        "temperature": 0.1,
        "min_length": 99,
        "max_length": 2,
    },
}
PROMPTS = [np.array([40, 50, 60, 70, 80]), np.array([90]), np.array([44, 55, 66])]
REQUESTS = [Request(prompt, 8, seed) for seed, prompt in enumerate(PROMPTS, 1)]


def samples(folder, work):
    served, table = MlflowModel(folder, [], None), pd.DataFrame({"text": ["the old"]})
    torch.manual_seed(0)
    found = {
        "served": [
            served.predict(table, {"max_new_tokens": 8, "temperature": t, "chat": False}) for t in (0, 1)
        ],
        "generate": [rayapp.generate(folder, "the old", max_new_tokens=8, chat=one) for one in (True, False)],
    }
    generator = Generator(load_on_cpu(folder, False))
    for beams in (1, 2):
        written = generator.generate(REQUESTS, Sampling((0,), 300, temperature=1, top_k=50, num_beams=beams))
        found[f"beams-{beams}"] = [one.tolist() for one in written]
    squad = write_squad(work / "squad.json")
    (scores,) = rayapp.eval_squad(folder, squad, max_new_tokens=4, questions=3, do_sample=True, local=True)
    found["squad"] = scores.predictions
    grpo = {"train.objective": "grpo", "train.steps": 1, "train.grpo": {"max_new_tokens": 8, "group_size": 2}}
    run = rayapp.train(chat_recipe(work, folder, pairs(20)), grpo, local=True)
    return found | {"grpo": [file.read_text() for file in Path(run.folder).glob("samples/*")]}


@pytest.fixture(scope="module")
def usual(chat_model, tmp_path_factory):
    return samples(chat_model, tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("name", STORED)
def test_stored_settings_change_nothing(chat_model, usual, tmp_path, name):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(STORED[name] | {"eos_token_id": 0}))
    assert samples(str(folder), tmp_path) == usual and all(usual.values())


def test_stored_stop_tokens_count(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    assert rayapp.generate(folder, "the", temperature=0, chat=False)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(300))}))
    assert rayapp.generate(folder, "the", temperature=0, chat=False) == ""
    options = {"max_new_tokens": 8, "temperature": 0, "chat": False}
    assert MlflowModel(str(folder), [], None).predict(pd.DataFrame({"text": ["the"]}), options) == [""]


@pytest.mark.parametrize("usual_nucleus", [4, 100])
@torch.no_grad()
def test_tokens_are_drawn_from_transformers_distribution(chat_model, monkeypatch, usual_nucleus):
    model, settings = AutoModelForCausalLM.from_pretrained(chat_model), {"top_k": 40, "top_p": 0.8}
    size = len(AutoTokenizer.from_pretrained(chat_model))
    (scores,) = model.generate(
        torch.from_numpy(PROMPTS[0])[None],
        max_new_tokens=1,
        do_sample=True,
        temperature=0.7,
        repetition_penalty=0.3,
        suppress_tokens=list(range(200, size)),
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    ).scores
    monkeypatch.setattr(Request, "draws", lambda _: (np.arange(2000)[:, None] + 0.5) / 2000)
    monkeypatch.setattr("rayapp.generation.sampling._USUAL_NUCLEUS", usual_nucleus)
    sampling = Sampling((), 200, 0.7, repetition_penalty=0.3, **settings)
    group = Generator(model).generate([Request(PROMPTS[0], 1, 0, 2000)], sampling)
    shares = np.bincount(np.concatenate(group), minlength=size) / 2000
    np.testing.assert_allclose(shares, scores[0].softmax(0), atol=1e-3)


def test_a_completion_does_not_depend_on_its_batch(chat_model):
    generator = Generator(load_on_cpu(chat_model, False))
    sampling = Sampling((0,), 300, temperature=1, top_k=50, repetition_penalty=0.2)
    requests = [one._replace(max_new_tokens=4 * one.seed, num_completions=one.seed) for one in REQUESTS]
    together = [ids.tolist() for ids in generator.generate(requests, sampling)]
    assert together == [ids.tolist() for one in requests for ids in generator.generate([one], sampling)]
    assert list(map(len, together)) == [4, 8, 8, 12, 12, 12] and together[1] != together[2]


@pytest.mark.parametrize("requests", [REQUESTS, []])
def test_a_worker_with_a_shard_runs_every_forward_pass_that_another_does(chat_model, requests):
    generator, events = Generator(model := load_on_cpu(chat_model, False)), []
    assert generator.padded_columns
    model.register_forward_hook(lambda *_: events.append("forward"))

    def any_worker(own):
        events.append("ask")
        return own or events.count("forward") < 15

    assert len(generator.generate(requests, Sampling(()), any_worker=any_worker)) == len(requests)
    assert events == ["ask", "forward"] * 15 + ["ask"]

"""Evaluations from a user's module."""

import json
import re
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from rayapp.evaluation.custom import CustomTask
from rayapp.pipeline.evaluating import examine
from rayapp.recipe.evaluation import CustomEvaluation
from tests.chats import assistant, chat_recipe, pairs, refused, user, write_records
from tests.helpers import ROOT, WORDS

MANUAL = (ROOT / "docs/evaluation.md").read_text("utf-8").partition("## Your own evaluation")[2]
MODULE, SECTION = re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL)[:2]
OTHERS = """
import functools
import random
import sys
import numpy as np
import torch

@rayapp.evaluator
def chance(model, examples, settings):
    return [
        {"a": random.random(), "b": np.random.rand(), "c": torch.rand(()), "d": len(example.pop("question"))}
        for example in examples
    ]

echo = rayapp.evaluator(lambda _, examples, __: [example["result"] for example in examples])
whole = rayapp.evaluator(lambda _, examples, __: {"accuracy": 1})
shown = rayapp.evaluator(lambda _, examples, __: [{"n": 1, "prediction": repr(one)} for one in examples])
quits = rayapp.evaluator(lambda *_: sys.exit())
partly = rayapp.evaluator(functools.partial(lambda k, _, examples, __: [{"k": k}] * len(examples), 1))
first_two = lambda record: record if len(record["question"].split()) < 3 else None
undecorated = lambda model, examples, settings: []
"""
QUIZ = [{"question": f"{word} " * (1 + n), "answer": WORDS[n + 1]} for n, word in enumerate(WORDS[:5])]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_evals.py").write_text(MODULE + OTHERS)
    write_records(tmp_path / "capitals.jsonl", QUIZ)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_evals", raising=False)


@pytest.fixture
def recipe(tmp_path, chat_model):
    recipe = chat_recipe(tmp_path, chat_model, pairs(8)) | yaml.safe_load(SECTION)
    return recipe | {"train": recipe["train"] | {"steps": 1}}


def load(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return rayapp.LanguageModel(model, tokenizer, examine(str(folder), False), batch_size=2)


@pytest.fixture(scope="module")
def model(chat_model):
    return load(chat_model)


def run(model, function, path="capitals.jsonl", order=list):
    """What the workers and the driver do, with the batches in the given order."""
    task = CustomTask(CustomEvaluation(function=f"my_evals:{function}", path=path, batch_size=2))
    predict = task.predictor(task.settings, None, model.model, model.tokenizer)
    batches = task.batches(None, None, print)
    predict(batches[0])  # As for an earlier model.
    return task.score([one for batch in order(batches) for one in predict(batch)])


@torch.no_grad()
def plain_log_prob(model, prompt, completion):
    start, end = (model.tokenizer.encode(text) for text in (prompt, completion))
    log_probs = model.model(torch.tensor([start + end])).logits[0, len(start) - 1 :].log_softmax(1)
    return sum(float(log_probs[position, token]) for position, token in enumerate(end))


def test_the_manuals_example_as_a_last_stage(recipe, tmp_path, capsys):
    def train(**more):
        result = rayapp.train(recipe, {"quantize": True} | more, local=True)
        return result, capsys.readouterr().out.count("Evaluating ")

    first, evaluations = train()
    folder, (trained, int8) = Path(first.folder), first.scores["capitals"]
    model, prompts = load(folder / "model"), [f"Q: {one['question']}\nA:" for one in QUIZ]
    expected = [
        plain_log_prob(model, text, f" {one['answer']}") for text, one in zip(prompts, QUIZ, strict=True)
    ]
    assert trained.scores == pytest.approx({"accuracy": 0, "log_prob": sum(expected) / 5, "total": 5})
    change = int8.differences["log_prob"]
    assert change["difference"] == pytest.approx(int8.scores["log_prob"] - trained.scores["log_prob"])
    assert change["low"] < change["difference"] < change["high"] and evaluations == 2
    replies = [
        rayapp.generate(folder, prompts[n], max_new_tokens=4, temperature=0, chat=False) for n in (0, 4)
    ]
    stored = json.loads((folder / "scores/capitals/1-model/predictions.json").read_text())
    assert [stored["1"], stored["5"]] == [reply.partition("\n")[0] for reply in replies]

    for file in (rayapp.report(folder), Path(rayapp.export(folder, tmp_path / "out"), "README.md")):
        assert re.search(
            rf"capitals.*log_prob.*{trained.scores['log_prob']:.2f}", Path(file).read_text(), re.S
        )

    assert train() == (first, 0)
    assert train(**{"evaluate.custom.capitals.settings.max_new_tokens": 2})[1] == 2
    (tmp_path / "my_evals.py").write_text(MODULE.replace("==", "!="))
    del sys.modules["my_evals"]
    edited, evaluations = train(**{"evaluate.custom.capitals.settings.max_new_tokens": 2})
    assert (edited.scores["capitals"][0].scores["accuracy"], evaluations) == (100, 2)
    assert train(**{"evaluate.custom.capitals": None})[0].scores == {}

    (tmp_path / "my_evals.py").unlink()
    del sys.modules["my_evals"]
    assert rayapp.verify(folder).ok  # Reading a run imports no code.
    shutil.rmtree(folder / "scores/capitals")
    assert not rayapp.verify(folder).ok


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("capitals.function", "no_evals:quiz", "Cannot import the evaluator no_evals:quiz"),
        ("capitals.function", "my_evals.quiz", "name a module and a function"),
        ("capitals.function", "my_evals:undecorated", "Decorate it with @rayapp.evaluator"),
        ("capitals.settings.max_tokens", 1, "my_evals:quiz: unknown key 'max_tokens'. Did you mean"),
        ("capitals.settings.max_new_tokens", "few", "max_new_tokens: should be a valid integer"),
        ("capitals.path", "none.jsonl", "none.jsonl matches no file"),
        ("a/b", None, "cannot name a folder"),
        ("Capitals", None, "cannot name a folder"),
        ("quantize", None, "is rayapp's own"),
        ("squad", None, "is rayapp's own"),
    ],
)
def test_a_mistake_is_found_before_training(recipe, tmp_path, key, value, message):
    with refused(message):
        rayapp.train(recipe, {f"evaluate.custom.{key}": value}, local=True)
    assert not list(tmp_path.glob("runs/*/run.json"))


def test_a_wrong_declaration():
    with refused(r"function of \(model, examples, settings\)"):
        rayapp.evaluator(lambda model, examples: [])
    with refused("subclass of rayapp.Settings"):
        rayapp.evaluator(settings=dict)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "a dict of scores for each example"),
        ({"prediction": "x"}, "a dict of scores for each example"),
        ({"a": "1"}, "'a' should be a finite number"),
        ({"a": float("nan")}, "'a' should be a finite number"),
        ({"a": [1]}, "'a' should be a finite number"),
        ({"a": 1, "prediction": 3}, "'prediction' is a string"),
        ({"model": 1}, "none of: checksum"),
        ({"b": 1}, r"\['b'\] for this example, and \['a'\] for the first"),
    ],
)
def test_a_wrong_score_is_named_with_its_line(model, result, message):
    path = write_records("odd.jsonl", [{"result": one} for one in ({"a": True}, {"a": 1}, result)])
    with refused(f"odd.jsonl:3: the evaluator my_evals:echo returned .*{message}"):
        run(model, "echo", path)


def test_a_function_that_fails_or_returns_no_list(model):
    with refused(
        r"raised KeyError at .*my_evals.py:\d+, on the batch that begins at .*capitals.jsonl:1: 'result'"
    ):
        run(model, "echo")
    with refused("returned {'accuracy': 1} for 2 examples"):
        run(model, "whole")


def test_scores_do_not_depend_on_the_order_of_batches(model):
    forwards, backwards = (run(model, "chance", order=order) for order in (list, reversed))
    assert forwards.scores == backwards.scores
    for name in "abc":
        values = forwards.ratios[name].numerators.tolist()
        assert values == backwards.ratios[name].numerators.tolist() and len(set(values)) == 5


def test_examples_are_dicts_in_any_format(model):
    records = [{"text": "a, b"}, {"text": "c"}]
    Path("a.txt").write_text("a, b\n\nc\n", "utf-8-sig", newline="\r\n")
    Path("a.csv").write_text('text\n"a, b"\nc\n')
    Path("a.json").write_text(json.dumps(records))
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    for path in ("a.txt", "a.csv", "a.json", "a.parquet"):
        assert list(run(model, "shown", path).predictions.values()) == list(map(repr, records))


def test_log_probs_of_texts_and_of_replies(model):
    cases = [("the", " old cat"), ("a much longer prompt", "x"), ("the", "")]
    expected = [plain_log_prob(model, *case) for case in cases]
    assert model.log_probs(*zip(*cases, strict=True)) == pytest.approx(expected, abs=1e-4)
    chat = [user("a"), assistant("b"), user("c")]
    prompt = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert model.log_probs([chat], ["the old"]) == pytest.approx([plain_log_prob(model, prompt, "the old")])
    assert model.log_probs([], []) == model.generate([]) == []


def test_generating(model, chat_model):
    prompts, options = ["the old", "a", "the old"], {"max_new_tokens": 8}
    greedy = model.generate(prompts, **options)
    assert greedy == [model.generate([one], **options)[0] for one in prompts]
    stop = greedy[0][3:5]
    assert model.generate(prompts, stop=[stop, "never"], **options) == [
        one.partition(stop)[0] for one in greedy
    ]
    drawn = model.generate(prompts, temperature=1, **options)
    assert drawn[0] != drawn[2] and drawn[1:2] == model.generate(["a"], temperature=1, **options)
    assert drawn != model.generate(prompts, temperature=1, seed=1, **options)
    reply = rayapp.generate(chat_model, "a", temperature=0, **options)
    assert model.generate([[user("a")]], **options) == [reply]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("the"), "Give a list of prompts"),
        (lambda model: model.generate([user("the")]), "Give a list of prompts"),
        (lambda model: model.generate(["the"], max_new_tokens=0), "must be 1 or more"),
        (lambda model: model.log_probs(["a", "b"], ["c"]), "one completion for each"),
        (lambda model: model.log_probs(["a"], ["x " * 3000]), "with its completion has .* tokens"),
    ],
)
def test_a_wrong_call_of_the_model(model, call, message):
    with refused(message):
        call(model)


def test_an_evaluator_that_exits_is_an_error(model):
    with refused("raised SystemExit"):
        run(model, "quits")


@pytest.mark.parametrize("completion", [None, 4])
def test_a_completion_that_is_no_string_has_no_score(model, completion):
    with refused("each completion as a string"):
        model.log_probs(["the"], [completion])


def test_an_edit_is_noticed_when_the_function_is_defined_elsewhere(tmp_path):
    settings = CustomEvaluation(function="my_evals:partly", path="capitals.jsonl")
    before = CustomTask.fingerprint(settings)
    (tmp_path / "my_evals.py").write_text(MODULE + OTHERS.replace("len(examples), 1", "len(examples), 20"))
    del sys.modules["my_evals"]
    assert CustomTask.fingerprint(settings) != before


def test_a_transform_leaves_examples_out():
    settings = CustomEvaluation(
        function="my_evals:shown", path="capitals.jsonl", transform="my_evals:first_two"
    )
    (batch,) = CustomTask(settings).batches(None, None, print)
    assert [example.record for example in batch] == QUIZ[:2]

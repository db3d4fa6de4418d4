"""plan, peek and generate."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from rayapp import UserError
from tests.helpers import jsonl, metrics


def test_peek_shows_what_training_consumed(recipe, unbroken):
    assert [(rayapp.peek(recipe, step=step).batch_hash,) for step in range(1, 13)] == metrics(
        unbroken.folder, "batch_hash"
    )


def test_origins_point_at_the_text(recipe):
    rows = [row for step in (7, 8, 9) for row in rayapp.peek(recipe, step=step).rows]
    assert {row.source for row in rows} == {"a", "b"}
    for row in rows:
        file, line = row.origins[0].rsplit(":", 1)
        lines = Path(file).read_text("utf-8").splitlines()
        opening, *documents = row.text.replace("\n", "<|endoftext|>").split("<|endoftext|>")
        assert opening.strip("\ufffd") in lines[int(line) - 1]
        if row.source == "a":
            assert len(row.origins) == 1 + len([text for text in documents if text])


def test_isolation_leaves_each_documents_first_token_untrained(recipe, tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(["a <|endoftext|> cat"] * 200))
    row = next(row for row in rayapp.peek(recipe, ["data.isolate_documents=true"]).rows if row.source == "a")
    assert row.trained == [False, *(previous != 0 for previous in row.input_ids[:-1])]
    assert row.trained.count(False) == len(row.origins) > 1


@pytest.mark.parametrize("step", [0, 13])
def test_peek_outside_the_run(recipe, step):
    with pytest.raises(UserError, match=f"no step {step}"):
        rayapp.peek(recipe, step=step)


def test_the_plan_is_what_happens(recipe, unbroken):
    plan = rayapp.plan(recipe)
    rows_of_a = sum(row.source == "a" for step in range(1, 13) for row in rayapp.peek(recipe, step=step).rows)
    assert plan.sources["a"].share == rows_of_a / 96 == (0.75 + 0.5) / 2
    assert plan.sources["a"].repeats == rows_of_a * 32 / plan.sources["a"].tokens
    assert (plan.steps, plan.tokens) == (unbroken.steps, unbroken.tokens)
    assert (
        plan.parameters == AutoModelForCausalLM.from_pretrained(f"{unbroken.folder}/model").num_parameters()
    )
    saved = next(Path(unbroken.folder).glob("checkpoints/*/*.safetensors")).stat().st_size
    assert plan.checkpoint_size == pytest.approx(saved, rel=0.05)


def test_greedy_generation_is_that_of_transformers(unbroken):
    model = AutoModelForCausalLM.from_pretrained(f"{unbroken.folder}/model")
    tokenizer = AutoTokenizer.from_pretrained(f"{unbroken.folder}/model")
    ids = model.generate(torch.tensor([tokenizer.encode("the na")]), max_new_tokens=9, do_sample=False)
    text = rayapp.generate(unbroken.folder, "the na", max_new_tokens=9, temperature=0)
    assert text
    assert "the na" + text == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_sampling_follows_its_seed(unbroken):
    first, again, other = (
        rayapp.generate(unbroken.folder, seed=seed, max_new_tokens=20) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_prompt_longer_than_the_context(unbroken):
    with pytest.raises(UserError, match="context is 2,048"):
        rayapp.generate(unbroken.folder, "x " * 3000)

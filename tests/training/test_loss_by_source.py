from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import rayapp
from rayapp.objectives.source_losses import SourceLosses
from tests.chats import chat_recipe, pairs, write_records
from tests.helpers import MIXTRAL, metrics, sentences

OWN_BALANCING = {
    "model.architecture": MIXTRAL | {"output_router_logits": True},
    "train.expert_balancing": "none",
}


def two_sources(folder, model, objective):
    recipe = chat_recipe(folder, model, pairs(20), objective)
    recipe["data"]["sources"]["more"] = {"path": write_records(folder / "more.jsonl", pairs(20, seed=1))}
    recipe["train"] |= {"steps": 2, "batch_size": 8, "micro_batch_size": 2}
    return recipe


def assert_weighted_mean_is_the_loss(recipe, overrides, terms=lambda row: sum(row.trained)):
    lines = metrics(rayapp.train(recipe, overrides, local=True).folder)
    for line in lines:
        counts = Counter()
        for row in rayapp.peek(recipe, overrides, step=line["step"], local=True).rows:
            counts[row.source] += terms(row)
        assert line["loss_by_source"].keys() == counts.keys()
        total = sum(line["loss_by_source"][name] * count for name, count in counts.items())
        assert total / counts.total() == pytest.approx(line["loss"], rel=1e-6)
    assert max(len(line["loss_by_source"]) for line in lines) > 1
    return lines


@pytest.mark.parametrize(
    "overrides",
    [{"data.order": "megatron"}, {"data.order": "documents", "data.isolate_documents": True}, OWN_BALANCING],
)
def test_in_pretraining_the_weighted_mean_is_the_loss(recipe, overrides):
    common = {"train.steps": 2, "train.micro_batch_size": 3, "data.sources.b.weight": 2}
    assert_weighted_mean_is_the_loss(recipe, common | overrides)


def test_a_source_without_rows_in_a_step_is_left_out(recipe):
    overrides = {"train.steps": 2, "data.sources.b.weight": {0: 0, 1: 3}}
    lines = assert_weighted_mean_is_the_loss(recipe, overrides)
    assert [list(line["loss_by_source"]) for line in lines] == [["a"], ["a", "b"]]


@pytest.mark.parametrize("packing", [True, False])
def test_each_source_has_the_loss_of_its_own_tokens(tmp_path, chat_model, packing):
    recipe = two_sources(tmp_path, chat_model, "sft")
    text = write_records(tmp_path / "text.jsonl", [{"text": one} for one in sentences(30)])
    recipe["data"]["sources"]["text"] = {"path": text}
    overrides = {"data.packing": packing}
    found = assert_weighted_mean_is_the_loss(recipe, overrides)[0]["loss_by_source"]
    model, losses = AutoModelForCausalLM.from_pretrained(chat_model), {}
    for row in rayapp.peek(recipe, overrides, local=True).rows:
        lengths = [one.tokens for one in row.passages]
        for ids, trained in zip(
            *(torch.tensor(one).split(lengths) for one in (row.input_ids, row.trained)), strict=True
        ):
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses.setdefault(row.source, []).append(each[trained[1:]])
    assert len(found) == 3
    assert found == pytest.approx(
        {name: torch.cat(some).mean().item() for name, some in losses.items()}, abs=1e-5
    )


@pytest.mark.parametrize("objective", ["simpo", "kto", "reward"])
def test_where_a_row_has_a_loss_the_mean_is_over_rows(tmp_path, chat_model, objective):
    assert_weighted_mean_is_the_loss(two_sources(tmp_path, chat_model, objective), {}, lambda row: 1)


def test_a_loss_that_is_not_finite_is_left_out_and_spoils_no_other():
    losses = SourceLosses("abc")
    losses.add(torch.tensor([1.0, torch.nan, 2.0, 6.0]), ["a", "b", "c", "a"], [1, 1, 0, 2])
    assert losses.means(losses.drain()) == {"a": 3.0}
    assert losses.means(losses.drain()) == {}


def test_tensorboard_gets_it(recipe):
    run = rayapp.train(recipe, {"train.steps": 1, "train.z_loss": 1e-4}, local=True)
    events = b"".join(file.read_bytes() for file in Path(run.folder).glob("tensorboard/*"))
    assert b"train_by_source/a" in events and b"train/z_loss" in events

"""No kernel is fetched from the hub without `trust_remote_code`."""

import json
from pathlib import Path

import kernels
import pytest
from transformers.integrations import hub_kernels
from transformers.utils.import_utils import is_flash_attn_kernel_fallback_available

import rayapp
from rayapp.models.kernels import hub_kernels_allowed
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import MIXTRAL


@pytest.fixture
def fetched(monkeypatch):
    names = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, *_, **__: names.append(name))
    monkeypatch.setattr(kernels, "get_kernel", hub_kernels.get_kernel_hub)
    return names


def test_a_stored_config_cannot_ask_for_kernels(tmp_path, fetched):
    model = make_model(tmp_path / "model", MIXTRAL)
    expected = rayapp.generate(model, "the cat", max_new_tokens=5, temperature=0)
    config = Path(model, "config.json")
    wishes = {"attn_implementation": "someone/attention", "experts_implementation": "deepgemm"}
    config.write_text(json.dumps(json.loads(config.read_text()) | wishes))
    assert rayapp.generate(model, "the cat", max_new_tokens=5, temperature=0) == expected
    run = rayapp.train(chat_recipe(tmp_path, model, pairs(4)), local=True)
    assert not fetched and "someone" not in Path(run.folder, "model/config.json").read_text()


def test_a_recipe_names_a_kernel_only_with_trust(recipe):
    with refused("someone/attention is code from the hub"):
        rayapp.plan(recipe, ["model.attention=someone/attention"], local=True)


def test_a_model_that_fetches_as_it_is_made_needs_trust(fetched):
    with hub_kernels_allowed(False), refused("kernel someone/scan from the hub"):
        hub_kernels.get_kernel_hub("someone/scan")
    with hub_kernels_allowed(True):
        hub_kernels.get_kernel_hub("someone/scan")
    assert fetched == ["someone/scan"]


def test_asking_whether_flash_attention_is_available_fetches_nothing(fetched):
    with hub_kernels_allowed(False):
        assert not is_flash_attn_kernel_fallback_available(2)
    assert not fetched
    assert is_flash_attn_kernel_fallback_available(2) and fetched

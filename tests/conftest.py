import gc
import shutil
from pathlib import Path

import pytest

import rayapp
from tests.helpers import make_project


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would scan all of torch and transformers.


@pytest.fixture
def recipe(tmp_path):
    return make_project(tmp_path)


@pytest.fixture
def interrupted(recipe):
    """A run whose newest checkpoint is of step 8 of 12."""
    run = Path(rayapp.train(recipe, local=True).folder)
    shutil.rmtree(next(run.glob("checkpoints/step-00000012-*")))
    (run / "summary.json").unlink()
    return run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The tiny recipe, trained in one go. Not to be changed by tests."""
    return rayapp.train(make_project(tmp_path_factory.mktemp("unbroken")), local=True)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.seaweed import Seaweed

    with Seaweed(tmp_path_factory.mktemp("s3")) as server:
        server.start()
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    for name, value in (s3_server.variables | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny Llama with the built-in ChatML template. Not to be changed by tests."""
    from tests.chats import make_model

    return make_model(tmp_path_factory.mktemp("chat_model"))

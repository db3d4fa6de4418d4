import compileall
import gc
import os
import shutil
from pathlib import Path

import pytest

import rayapp
from tests.helpers import ROOT, make_project
from tests.processes import fork_server


def pytest_configure(config):
    # Ray's workers get more threads than there are free cores. Spinning, they would take ten times as long.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(
            ROOT / "rayapp", quiet=1
        )  # PYTHONDONTWRITEBYTECODE would make each process do it.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, one process runs all tests that start Ray, and any other file stays in one process."""
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group(
                "ray" if item.get_closest_marker("ray") else item.nodeid.partition("::")[0]
            )
        )
    # The longest groups go first, so that both processes end together.
    items.sort(key=lambda item: (not item.get_closest_marker("ray"), item.path.parent.name != "training"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()  # Or each full collection would scan all of torch and transformers.
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a loss of power would show the difference. Commands that start afresh still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def forking():
    """The variables with which a command is forked from a server that has imported Ray, torch and rayapp."""
    with fork_server() as variables:
        yield variables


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

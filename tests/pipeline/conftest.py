import shutil
from pathlib import Path

import pytest

import rayapp
from tests.helpers import ROOT


@pytest.fixture
def finished(recipe):
    return Path(rayapp.train(recipe, local=True).folder)


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A half-finished run in the formats without checksums."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "copy"))
    return Path("runs/tiny")

import pytest

import rayapp
from tests.helpers import make_project


@pytest.fixture
def recipe(tmp_path):
    return make_project(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The tiny recipe, trained in one go. Not to be changed by tests."""
    return rayapp.train(make_project(tmp_path_factory.mktemp("unbroken")), local=True)

import pytest

from tests.tables import EVERY_TYPE, SIMPLE, rows_of, trained, write_csv


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def every_type(tmp_path_factory):
    """A run with inputs and outputs of all types. Not to be changed by tests."""
    folder = tmp_path_factory.mktemp("every_type")
    return trained(folder, EVERY_TYPE, data=write_csv(folder / "data.csv", rows_of(400)))


@pytest.fixture(scope="session")
def simple(tmp_path_factory):
    """Not to be changed by tests."""
    return trained(tmp_path_factory.mktemp("simple"), SIMPLE)

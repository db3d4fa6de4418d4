import pytest

from tests.processes import fork_server


@pytest.fixture(scope="session")
def forking():
    with fork_server() as variables:
        yield variables

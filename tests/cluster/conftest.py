import compileall

import pytest

from tests.helpers import ROOT
from tests.processes import fork_server


@pytest.fixture(scope="session")
def forking():
    compileall.compile_dir(ROOT / "rayapp", quiet=1)  # PYTHONDONTWRITEBYTECODE would make each process do it.
    with fork_server() as variables:
        yield variables

import os

import pytest

from rayapp.models.patching import environment_flag, patched


class Library:
    @staticmethod
    def load():
        return "stock"


def test_a_static_method_is_restored_after_an_error():
    with pytest.raises(KeyError), patched(f"{__name__}.Library.load", staticmethod(lambda: "ours")):
        assert Library().load() == "ours"
        raise KeyError
    assert Library().load() == "stock"


@pytest.mark.parametrize("before", [None, "0"])
def test_a_variable_is_restored(monkeypatch, before):
    monkeypatch.setattr(os, "environ", {} if before is None else {"FLAG": before})
    with environment_flag("FLAG"):
        assert os.environ["FLAG"] == "true"
    assert os.environ.get("FLAG") == before

"""Damage to any stored file gives the undisturbed result, or an error for the user."""

import functools

import pytest

import rayapp
from rayapp.data.read import fingerprints
from tests.damage import KINDS, WAYS, Stored


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprints, "_SETTLED_SECONDS", -1)  # Or files this new would not be cached.
        yield functools.cache(lambda store: Stored(store, tmp_path_factory.mktemp("damage")))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_repaired_or_named(stored, kind, way):
    stored(KINDS[kind].store).damage_and_run(KINDS[kind], way, seed=f"{kind} {way}")


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.verified])
def test_verify_finds_nothing_in_what_is_intact(stored, kind):
    found = rayapp.verify(stored(KINDS[kind].store).restore() / KINDS[kind].verified)
    assert (found.problems, found.warnings) == ([], [])

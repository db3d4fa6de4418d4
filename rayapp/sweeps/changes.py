"""Whether a recipe may continue a sweep: only if its trials can be ranked with the earlier ones."""

from typing import Any

from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.runs.changes import changes

_FIXED = ("steps", "first_rung", "reduction", "rank_by", "max_repeats")


def require_comparable(old: Recipe, new: Recipe) -> None:
    assert old.sweep and new.sweep
    swept = sorted(new.sweep.parameters)
    found: list[tuple[str, Any, Any]] = [
        ("the swept keys", sorted(old.sweep.parameters), swept),
        *((f"sweep.{key}", getattr(old.sweep, key), getattr(new.sweep, key)) for key in _FIXED),
        ("train.eval_rows", old.train.eval_rows, new.train.eval_rows),
        *changes(old, new),
    ]
    for key, before, after in found:
        if before != after and not any(f"{key}.".startswith(f"{one}.") for one in swept):
            raise UserError(
                f"Changing {key} from {before!r:.80} to {after!r:.80} would make new trials incomparable with "
                f"those that the sweep {new.name!r} has run. Choose another name to start afresh."
            )

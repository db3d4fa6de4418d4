"""`rayapp.plan`."""

from rayapp.pipeline.command import command
from rayapp.pipeline.plan import Plan, make_plan
from rayapp.pipeline.stored_recipes import read_draft
from rayapp.recipe import Overrides, RecipeLike


def plan(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    local: bool = False,
    gpus: str | None = None,
    data: bool = True,
    share_of_peak: float = 0.4,
) -> Plan:
    """Estimate a run's tokens, memory and time on this machine, or on `gpus` such as "64xH100".

    It needs no weights and trains nothing. With `data` it tokenizes what is missing, to count the tokens.
    `share_of_peak` is the share of the card's peak FLOPs that the GPU-hours assume.
    """
    with command() as progress:
        return make_plan(read_draft(recipe, overrides), overrides, local, gpus, data, share_of_peak, progress)

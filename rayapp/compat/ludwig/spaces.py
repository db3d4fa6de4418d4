"""The values that hyperopt tries, and their places in the config."""

import copy
import itertools
import math
from statistics import NormalDist
from typing import Any

from rayapp.data.order.permutation import key_of
from rayapp.errors import UserError
from rayapp.recipe.section import suggestion
from rayapp.recipe.sweep import MAX_TRIALS
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.config.parts import mapping, unsupported

_RANGES = ("uniform", "loguniform", "randint", "lograndint", "randn")
_SPACES = (*_RANGES, *(f"q{name}" for name in _RANGES), "choice", "grid_search")
_SECTIONS = (
    "trainer",
    "combiner",
    "preprocessing",
    "defaults",
    "adapter",
    "generation",
    "prompt",
    "base_model",
)


def draw_trials(settings: Hyperopt, seed: int) -> list[dict[str, Any]]:
    """Each sample runs the whole grid, with draws of its own at every point."""
    spaces, samples = settings.parameters, settings.executor.num_samples or 1
    grid = {
        path: _listed(path, space, "values")
        for path, space in spaces.items()
        if space.get("space") == "grid_search"
    }
    if samples * math.prod(map(len, grid.values())) > MAX_TRIALS:
        raise UserError(f"hyperopt: that would be over {MAX_TRIALS:,} trials. Sample the grid with `choice`.")
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    return [
        {
            path: point[path] if path in grid else _draw(path, space, key_of(seed, number, path))
            for path, space in spaces.items()
        }
        for number, point in enumerate(points * samples)
    ]


def with_values(content: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    content = copy.deepcopy(content)
    features = {str(one["name"]): one for one in content["input_features"] + content["output_features"]}
    for path, value in values.items():
        owner = max((name for name in features if path.startswith(f"{name}.")), key=len, default=None)
        keys = path.split(".")
        in_section = keys[0] in _SECTIONS and not (
            owner and {"encoder", "decoder", "preprocessing", "loss"} & set(keys[1:2])
        )
        if not (owner or in_section):
            hint = suggestion(keys[0], [*features, *_SECTIONS])
            raise UserError(f"hyperopt.parameters: {path} begins with neither a section nor a feature.{hint}")
        place, keys = (
            (content, keys) if in_section else (features[str(owner)], path[len(str(owner)) + 1 :].split("."))
        )
        for key in keys[:-1]:
            place[key] = mapping(place.get(key), f"hyperopt.parameters: {path}")
            place = place[key]
        place[keys[-1]] = copy.deepcopy(value)
    return content


def _listed(path: str, space: dict[str, Any], key: str) -> list[Any]:
    if not (isinstance(space.get(key), list) and space[key]):
        raise UserError(f"hyperopt.parameters: {path} needs a list of {key!r}.")
    return space[key]


def _draw(path: str, space: dict[str, Any], bits: int) -> Any:
    name, share = space.get("space"), ((bits >> 12) + 0.5) / 2**52
    if name not in _SPACES:
        raise unsupported(f"hyperopt.parameters: the space of {path}", name, _SPACES)
    if name == "choice":
        categories = _listed(path, space, "categories")
        return categories[int(share * len(categories))]

    def number(key: str, default: float | None = None) -> Any:
        value: Any = space.get(key, default)
        if type(value) not in (int, float) or not abs(value) < 2**53 or (key in ("q", "sd") and value <= 0):
            raise UserError(
                f"hyperopt.parameters: {path} needs a fitting number for {key!r}, not {value!r:.60}."
            )
        return value

    step = number("q") if name.startswith("q") else None
    if name.endswith("randn"):
        value = NormalDist(number("mean", 0), number("sd", 1)).inv_cdf(share)
        return _multiple(round(value / step), step) if step else value
    low, high = number("lower"), number("upper")
    if not low < high or ("log" in name and low <= 0):
        raise UserError(
            f"hyperopt.parameters: {path} needs 'lower' below 'upper', and above 0 for a log space."
        )
    value = low * (high / low) ** share if "log" in name else low + share * (high - low)
    whole = name.endswith("int")
    if not (step or whole):
        return value
    step = step or 1
    first = math.ceil(low / step - 1e-9)
    last = math.ceil(high / step - 1e-9) - 1 if whole else math.floor(high / step + 1e-9)
    if first > last:
        raise UserError(f"hyperopt.parameters: for {path}, no multiple of {step} lies between the ends.")
    value = _multiple(min(max(math.floor(value / step) if whole else round(value / step), first), last), step)
    return int(value) if whole else value


def _multiple(count: int, step: float) -> float:
    return count * step if isinstance(step, int) else float(f"{count * step:.12g}")

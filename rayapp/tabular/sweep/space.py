"""The values that `hyperopt` tries, from Ray Tune's distributions, and the config of each trial."""

import copy
import itertools
import math
from operator import attrgetter
from statistics import NormalDist
from typing import Any

from rayapp.data.permutation import key_of
from rayapp.errors import UserError
from rayapp.recipe.section import suggestion
from rayapp.recipe.sweep import MAX_TRIALS
from rayapp.sweeps.folder import Values
from rayapp.sweeps.ranges import interpolate
from rayapp.sweeps.results import describe
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.config.schema import Config
from rayapp.tabular.config.section import ignored_keys, mapping, unsupported
from rayapp.tabular.console import Console
from rayapp.tabular.training.inputs import trainable_config

_RANGES = ("uniform", "loguniform", "randint", "lograndint", "randn")
_SPACES = (*_RANGES, *(f"q{name}" for name in _RANGES), "choice", "grid_search")
_SECTIONS = (
    *("trainer", "combiner", "preprocessing", "defaults"),
    *("adapter", "generation", "prompt", "base_model"),
)


class TableSpace:
    """The trials of a config's `hyperopt` section. Making it checks the config of each."""

    def __init__(self, content: dict[str, Any], seed: int, console: Console) -> None:
        self._content, self.base = content, trainable_config(content)
        self.settings = _checked_section(self.base)
        own_seed = self.settings.search_alg.random_state_seed
        self.trials = draw_trials(self.settings, seed if own_seed is None else own_seed)
        console.warn_of_ignored_keys(self.base)
        idle = set(self.settings.parameters)
        for values in self.trials:
            try:
                idle &= set(ignored_keys(self.config(values)))
            except UserError as error:
                raise UserError(f"With {describe(values)}: {error}") from None
        if names := ", ".join(sorted(idle)):
            console.warn(f"These parameters are not supported, and change no trial: {names}.")

    def config(self, values: Values) -> Config:
        return trainable_config(with_values(self._content, values))


def _checked_section(config: Config) -> Hyperopt:
    if not (section := config.hyperopt) or not section.parameters:
        raise UserError("The config needs a 'hyperopt' section with 'parameters'.")
    for key, choices in {
        "metric": config.metrics_of(section.output_feature),
        "search_alg.type": ("variant_generator", "random"),
        "executor.type": ("ray",),
        "executor.scheduler.type": ("fifo", "async_hyperband", "asha"),
        "executor.scheduler.time_attr": ("training_iteration", "time_total_s"),
    }.items():
        if (value := attrgetter(key)(section)) not in choices:
            raise unsupported(f"hyperopt.{key}", value, choices)
    return section


def draw_trials(settings: Hyperopt, seed: int) -> list[Values]:
    """Each sample runs the whole grid, with draws of its own at every point."""
    spaces, samples = settings.parameters, settings.executor.num_samples or 1
    on_grid = [path for path, space in spaces.items() if space.get("space") == "grid_search"]
    grid = {path: _listed(path, spaces[path], "values") for path in on_grid}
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


def with_values(content: dict[str, Any], values: Values) -> dict[str, Any]:
    """A copy of a config with values set. A path begins with a section's or a feature's name."""
    content = copy.deepcopy(content)
    features = {str(one["name"]): one for one in content["input_features"] + content["output_features"]}
    for path, value in values.items():
        owner = max((name for name in features if path.startswith(f"{name}.")), key=len, default=None)
        place, keys = content, path.split(".")
        if owner and (keys[0] not in _SECTIONS or keys[1] in ("encoder", "decoder", "preprocessing", "loss")):
            place, keys = features[owner], path.removeprefix(f"{owner}.").split(".")
        elif keys[0] not in _SECTIONS:
            hint = suggestion(keys[0], [*features, *_SECTIONS])
            raise UserError(f"hyperopt.parameters: {path} begins with neither a section nor a feature.{hint}")
        for key in keys[:-1]:
            place[key] = mapping(place.get(key), f"hyperopt.parameters: {path}")
            place = place[key]
        place[keys[-1]] = copy.deepcopy(value)
    return content


def _needs(path: str, what: str) -> UserError:
    return UserError(f"hyperopt.parameters: {path} needs {what}.")


def _listed(path: str, space: dict[str, Any], key: str) -> list[Any]:
    if not (isinstance(space.get(key), list) and space[key]):
        raise _needs(path, f"a list of {key!r}")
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
            raise _needs(path, f"a fitting number for {key!r}, not {value!r:.60}")
        return value

    step = number("q") if name.startswith("q") else None
    if name.endswith("randn"):
        value = NormalDist(number("mean", 0), number("sd", 1)).inv_cdf(share)
        return _multiple(round(value / step), step) if step else value
    low, high = number("lower"), number("upper")
    if not low < high or ("log" in name and low <= 0):
        raise _needs(path, "'lower' below 'upper', and above 0 for a log space")
    value = interpolate(low, high, share, log="log" in name)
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

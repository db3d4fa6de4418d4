"""YAML and `key.path=value` overrides to a checked recipe, or to one clear message."""

import copy
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rayapp import storage
from rayapp.errors import UserError, brief
from rayapp.recipe.blend_strings import named_blend
from rayapp.recipe.curation import (
    Condition,
    conditions_by_name,
    decontaminate_keys,
    deduplicate_keys,
    filters_by_name,
)
from rayapp.recipe.functions import source_digest
from rayapp.recipe.hints import hint
from rayapp.recipe.objectives import ObjectiveTraits, is_users_own, load_objective
from rayapp.recipe.schema import Recipe
from rayapp.recipe.sweep import Range

MAX_RECIPE_BYTES = 1 << 22
_MAX_INHERITED = 32
_MAX_DIGITS = 1000
_NAME_KEYS = ("name", "column")

Kind = TypeVar("Kind", bound=BaseModel)
RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # PyYAML lets a repeated key silently replace the first.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
            # Names stay as they are written: 1.10 is not 1.1, and a source called `no` is not false.
            for scalar in (key, value) if name in _NAME_KEYS else (key,):
                if isinstance(scalar, yaml.ScalarNode) and not scalar.tag.endswith(":merge"):
                    scalar.tag = self.DEFAULT_SCALAR_TAG
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = node.tag.endswith((":int", ":float"))
        if is_number and len(node.value) > _MAX_DIGITS:
            raise yaml.MarkedYAMLError(problem=_too_long(len(node.value)), problem_mark=node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):  # Such as for `0x_` or `!!bool maybe`.
            problem = f"{node.value!r:.80} is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _too_long(digits: int) -> str:
    return f"a number has {digits:,} digits, and the most is {_MAX_DIGITS:,}"


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 reads 1e-4 as text, and 2026-01-01 as a date, which no key takes.
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass(frozen=True)
class Draft:
    """A recipe as it was written, before any default is filled in."""

    origin: str
    content: dict[str, Any]

    @classmethod
    def read(cls, recipe: RecipeLike) -> "Draft":
        if isinstance(recipe, Mapping):
            return cls("recipe", _plain(recipe))
        origin = os.fspath(recipe)
        name = re.sub(r"[^\w.-]+", "-", PurePath(origin).stem).lstrip(".-")
        return cls(origin, {"name": name} | _with_inherited(origin, itertools.count()))

    def overridden(self, overrides: Overrides) -> "Draft":
        content = copy.deepcopy(self.content)
        for key, value in _override_pairs(overrides):
            _assign(content, key, value)
        return Draft(self.origin, content)

    def check(self) -> Recipe:
        content = dict(self.content)
        if isinstance(content.get("train"), dict):
            content["train"] = self._with_own_objective(content["train"])
        return checked(Recipe, content, self.origin).with_defaults()

    def _with_own_objective(self, train: dict[str, Any]) -> dict[str, Any]:
        """If `train` names a user's objective, check its settings and add what it declares."""
        if not is_users_own(train.get("objective")):
            return {key: value for key, value in train.items() if key != "objective_traits"}
        spec, origin = load_objective(train["objective"]), f"{self.origin}: train.objective_settings"
        # The settings are kept as they were written: a validator may change a value each time that it runs.
        checked(spec.settings, train.get("objective_settings"), origin)
        traits = {key: getattr(spec, key) for key in ObjectiveTraits.model_fields}
        return train | {"objective_traits": traits | {"source": source_digest(train["objective"])}}


def _with_inherited(path: str, files_read: Iterator[int]) -> dict[str, Any]:
    """Read a recipe and those that it inherits. Later files win, and the recipe's own keys win over all."""
    if next(files_read) > _MAX_INHERITED:
        raise UserError(f"{path}: 'inherit' leads to over {_MAX_INHERITED} files, or in a circle.")
    content = read_yaml(path, "recipe", "'model' and 'data'")
    parents = content.pop("inherit", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: 'inherit' names files, not {parent!r:.80}.")
        beside = os.path.join(os.path.dirname(path), parent) if storage.is_local(parent) else parent
        merged = _merged(merged, _with_inherited(beside, files_read))
    return _merged(merged, content)


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def load_section(kind: type[Kind], options: Mapping[str, Any], origin: str = "") -> Kind:
    """Check the options of a command that takes a section's keys."""
    return checked(kind, _plain(options), origin)


def checked(kind: type[Kind], content: Any, origin: str) -> Kind:
    """Validate `content` as a `kind`, or raise a UserError that names one wrong key."""
    # Some keys parse numbers out of text, and Python refuses to beyond 4,300 digits.
    for key, value in flat_keys(content).items() if isinstance(content, dict) else ():
        if (digits := max(map(len, re.findall(r"\d+", f"{key} {value}")), default=0)) > _MAX_DIGITS:
            raise UserError(f"{origin}: {key:.80}: {_too_long(digits)}.".removeprefix(": "))
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        # For a key that takes several forms, the deepest complaint is about the form that was meant.
        problem = max(error.errors(), key=lambda one: (one["type"] == "value_error", len(one["loc"])))
        raise UserError(f"{origin}: {_describe(problem)}".removeprefix(": ")) from None


def load_recipe(recipe: RecipeLike, overrides: Overrides = ()) -> Recipe:
    return Draft.read(recipe).overridden(overrides).check()


def dump_recipe(recipe: Recipe, defaults: bool = True) -> str:
    return dump_yaml(recipe.model_dump(exclude_unset=not defaults))


def dump_yaml(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flat_keys(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Map each dotted key path to its value. A schedule counts as one value."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and value and not (key in ("weight", "batch_size") and 0 in value):
            flat |= flat_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _plain(content: Any) -> Any:
    """A private copy with text keys, paths as text, and no part shared through a YAML anchor."""

    def convert(value: Any) -> Any:
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)

    parts, size = [], 0
    try:
        for part in json.JSONEncoder(default=convert).iterencode(content):
            parts.append(part)
            if (size := size + len(part)) > MAX_RECIPE_BYTES:
                raise ValueError(f"it expands to over {MAX_RECIPE_BYTES >> 20} MiB")
    except (TypeError, ValueError) as error:
        raise UserError(f"A recipe holds only text, numbers, lists and mappings: {brief(error)}.") from None
    return json.loads("".join(parts))


def read_yaml(path: str, kind: str, keys: str) -> dict[str, Any]:
    try:
        with storage.open_file(path) as file:
            source = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the {kind} {path}: {error.strerror or brief(error)}.") from None
    if len(source) > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over {MAX_RECIPE_BYTES >> 20} MiB, too large to be a {kind}.")
    content = parse_yaml(source, path)
    if not isinstance(content, dict):
        raise UserError(f"{path}: a {kind} is a YAML mapping with at least {keys}.")
    return content


def parse_yaml(source: str | bytes, origin: str) -> Any:
    try:
        return _plain(yaml.load(source, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin}: not valid YAML in UTF-8: {brief(error)}.") from None


def _override_pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(_plain(overrides).items())
    pairs = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not (key and equals):
            raise UserError(f"{override!r} is not an override. Write key.path=value, as in train.steps=100.")
        is_name = key.rpartition(".")[2] in _NAME_KEYS and not key.startswith("sweep.parameters.")
        pairs.append((key, value.strip("'\"") if is_name else parse_yaml(value, f"override {key}")))
    return pairs


def _assign(content: dict[str, Any], key: str, value: Any) -> None:
    if key.startswith("data.sources.") and (sources := _sources_in(content)):
        content["data"]["sources"] = sources
    *parents, last = _path(content, key)
    if parents[:2] == ["sweep", "parameters"] and len(parents) == 3:  # A range has one kind.
        *parents, last, value = *parents, {last: value}
    for depth, name in enumerate(parents):
        child = _spelt_out(parents[: depth + 1], content.get(name))
        if not isinstance(child, dict | None):
            remedy = hint({last: None}) or f" Set {name} whole."
            raise UserError(f"Cannot set {key}: {name} is {child!r}, which has no keys.{remedy}")
        content[name] = content = child or {}
    content[last] = value
    if parents == ["sweep", "parameters"] and value is None:
        del content[last]


def _spelt_out(path: list[str], value: Any) -> Any:
    """The keys that a short form stands for, so that an override can set one of them."""
    with suppress(ValueError):  # A wrong short form stays, and is refused as one that has no keys.
        match path:
            case ["data", "sources", _] if isinstance(value, str | list):
                return {"path": value}
            case ["train", "samples"] if isinstance(value, str | list):
                return {"prompts": value}
            case ["data", "sources", _, "filters"]:
                return filters_by_name(value)
            case ["data", "sources", _, "filters", _] if value is True:
                return {}
            case ["data", "sources", _, "keep"]:
                return conditions_by_name(value)
            case ["data", "deduplicate"]:
                return deduplicate_keys(value)
            case ["data", "decontaminate"]:
                return decontaminate_keys(value)
    return value


def _path(content: dict[str, Any], key: str) -> list[str]:
    """Split a dotted key into names. Swept keys and the names of sources and signals may hold dots themselves."""
    if (swept := key.removeprefix("sweep.parameters.")) != key:
        name, _, kind = swept.rpartition(".")
        return ["sweep", "parameters", *([name, kind] if kind in Range.model_fields else [swept])]
    if (rest := key.removeprefix("data.sources.")) != key and (source := source_named_in(content, key)):
        names = rest.removeprefix(source).split(".")[1:]
        if names[:1] == ["keep"] and names[2:]:
            end = len(names) - (names[-1] in Condition.model_fields)
            names[1:end] = [".".join(names[1:end])]
        return ["data", "sources", source, *names]
    return key.split(".")


def source_named_in(content: dict[str, Any], key: str) -> str | None:
    """The source that a dotted key leads into, if any."""
    names = (name for name in _sources_in(content) if f"{key}.".startswith(f"data.sources.{name}."))
    return max(names, key=len, default=None)


def _sources_in(content: dict[str, Any]) -> dict[str, Any]:
    data = content.get("data")
    sources = data.get("sources") if isinstance(data, dict) else None
    with suppress(ValueError):  # A wrong blend string is explained when the recipe is checked.
        sources = named_blend(sources) if isinstance(sources, str) else sources
    return sources if isinstance(sources, dict) else {}


def _describe(problem: ErrorDetails) -> str:
    # pydantic also names the member of a union that it tried, such as "function-before[…]".
    union_member = re.compile(r"\[|^constrained-|^TrainedTokenizer$")
    key = ".".join(part for part in map(str, problem["loc"]) if not union_member.search(part))
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] in ("model_type", "dict_type"):
        cause = f"should be a mapping of keys to values, not {problem['input']!r:.80}."
    else:
        expected, given = problem["msg"].removeprefix("Input "), problem["input"]
        cause = f"{expected}, not {given!r:.80}.{hint(given)}"
    return f"{key}: {cause}" if key else cause

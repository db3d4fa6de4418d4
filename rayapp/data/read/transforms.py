"""A source's `transform`: the user's function from one record to any number of them."""

import ast
import copy
import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rayapp import storage
from rayapp.data.read.formats import Unreadable
from rayapp.errors import UserError, brief
from rayapp.recipe.functions import load_function, search_working_folder

MAX_OUTPUTS = 1_000_000


@dataclass(frozen=True)
class Transform:
    name: str
    digest: str
    """A hash of its code, which is part of a shard's name."""
    role: str = "transform"
    """What messages call it. The filters and scores of curation are loaded in the same way."""

    @classmethod
    def named(cls, name: str, role: str = "transform") -> "Transform":
        transform = cls(name, _digest(_modules(name)), role)
        _function(transform)
        return transform

    def answer(self, record: Any) -> Any:
        function = _function(self)
        try:
            made = function(record)
            if isinstance(made, Iterator):  # A generator may change one object between its yields.
                made = list(map(copy.deepcopy, itertools.islice(made, MAX_OUTPUTS + 1)))
        except (Exception, SystemExit) as error:  # The user's code.
            raise Unreadable(f"the {self.role} {self.name} failed{_described(error, function)}") from None
        return made

    def __call__(self, record: Any) -> list[dict[str, Any] | str]:
        made = self.answer(record)
        records = [one for one in (made if isinstance(made, list | tuple) else [made]) if one is not None]
        if len(records) > MAX_OUTPUTS:
            raise Unreadable(f"the transform {self.name} made over {MAX_OUTPUTS:,} records of this one")
        for one in records:
            named_fields = isinstance(one, dict) and all(isinstance(key, str) for key in one)
            if not (named_fields or isinstance(one, str)):
                raise Unreadable(
                    f"the transform {self.name} gave {one!r:.60}. It should return a record, which is a dict "
                    "of named fields or a text, a list of records, or None"
                )
        return records


@functools.cache
def _function(transform: Transform) -> Callable[[Any], Any]:
    """Import the version of the code that names the shards, even if this process has imported another."""
    modules = _modules(transform.name)
    if modules and _digest(modules) != transform.digest:
        raise UserError(
            f"The code of the {transform.role} {transform.name} changed while it was in use, or is another on this "
            "node. Run the command again."
        )
    for name, file in modules.items():
        if name != "__main__" and not _is_installed(file):
            sys.modules.pop(name, None)
            with suppress(OSError):  # Python trusts this file after an edit of equal length within a second.
                os.remove(importlib.util.cache_from_source(str(file)))
    return load_function(transform.name, transform.role)


def _digest(modules: dict[str, Path]) -> str:
    return storage.digest(
        {name: xxhash.xxh3_128_hexdigest(file.read_bytes()) for name, file in modules.items()}
    )


def _modules(function: str) -> dict[str, Path]:
    """The file of the function's module and, unless that is installed, of the modules beside it that it imports."""
    search_working_folder()
    importlib.invalidate_caches()
    name = function.partition(":")[0]
    if name == "__main__":
        script = getattr(sys.modules[name], "__file__", None)
        return {name: Path(script)} if script else {}
    top = name.partition(".")[0]
    spec = importlib.machinery.PathFinder.find_spec(top) or importlib.util.find_spec(top)
    places = [*(spec.submodule_search_locations or filter(None, [spec.origin]))] if spec else []
    found: dict[str, Path] = {}
    pending = [(Path(place).parent, name) for place in places]
    while pending:
        root, name = pending.pop()
        if "." in name:
            pending.append((root, name.rpartition(".")[0]))
        base = root.joinpath(*name.split("."))
        file = next(filter(Path.is_file, [base / "__init__.py", base.with_suffix(".py")]), None)
        if file and name not in found and name.partition(".")[0] != "rayapp":
            found[name] = file
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            pending += [] if _is_installed(file) else [(root, one) for one in _imports(file, package)]
    return found


def _imports(file: Path, package: str) -> Iterator[str]:
    """The imported names that may be modules. A broken file is reported later, when it is imported."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)


def _is_installed(file: Path) -> bool:
    library = sysconfig.get_path("stdlib")
    return file.is_relative_to(library) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _described(error: BaseException, function: Any) -> str:
    own = getattr(getattr(function, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own]
    where = f" at line {lines[-1]} of {os.path.basename(own)}" if own and lines else ""
    return f"{where}: {type(error).__name__}" + f": {brief(error).rstrip('.')}" * bool(str(error))

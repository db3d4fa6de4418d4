"""Where a run stood in its data at one step. A branch stores it, and so needs its parent no more."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple


class SourcePosition(NamedTuple):
    content: str
    """A digest of its training shards."""
    order: str
    """A digest of all else that decides the order of its rows."""
    shuffle_name: str
    """The name that its shuffles are keyed by. It stays when the source is renamed."""
    taken: int = 0
    """The number of its next row in that order."""
    epochs: float = 0.0
    """How many times it has been gone through, in any order."""
    built: int = 0
    """For Megatron's order, the number of samples that were asked for, since the shuffle depends on it."""


@dataclass(frozen=True)
class BranchPoint:
    """The defaults are the start of a new run."""

    step: int = 0
    rows: int = 0
    tokens: int = 0
    """Counts every row as full."""
    learning_rate: float = 0.0
    blend: str = ""
    """A digest of what deals the next rows to the sources."""
    blend_start: int = 0
    """The row at which that blend began."""
    sources: dict[str, SourcePosition] = field(default_factory=dict)

    def position(self, name: str, content: str, order: str, next_epoch_rows: int) -> SourcePosition:
        """Where a source goes on. If its rows or their order have changed, that is the start of an epoch."""
        before = self.sources.get(name)
        if not before or before.content != content:
            return SourcePosition(content, order, name)
        if before.order == order:
            return before
        return SourcePosition(content, order, name, math.ceil(before.epochs) * next_epoch_rows, before.epochs)

    def following_renames(self, contents: dict[str, str]) -> "BranchPoint":
        """`contents` has the branch's sources. One with a new name takes the place of its parent's equal."""
        sources = {name: one for name, one in self.sources.items() if contents.get(name) == one.content}
        others = {name: one for name, one in self.sources.items() if name not in sources}
        for name, content in contents.items():
            old = next((old for old, one in others.items() if one.content == content), None)
            if old and name not in sources:
                sources[name] = others.pop(old)
        return replace(self, sources=others | sources)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"sources": {name: one._asdict() for name, one in self.sources.items()}}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "BranchPoint":
        sources = {name: SourcePosition(**one) for name, one in content["sources"].items()}
        return replace(cls(**content), sources=sources)

"""What curation did to a source. A run keeps it in run.json, for its notes and its report."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class RuleCount:
    rule: str
    dropped: int
    """The documents that it dropped, of those that the rules before it left."""
    documents: int
    """The documents left after it."""
    tokens: int | None
    """The tokens left after it. None if the source was not tokenized."""


@dataclass(frozen=True)
class Histogram:
    signal: str
    edges: list[float]
    """The first and the last bin also count what lies beyond them. Empty if there are `labels`."""
    counts: list[int]
    thresholds: list[float]
    labels: list[str] = field(default_factory=list)
    """The commonest values of a signal that is no number."""
    kept: list[bool] = field(default_factory=list)
    """For each label, whether the rule keeps it."""


@dataclass(frozen=True)
class Curation:
    documents: int
    tokens: int | None
    """Both are counted before any rule drops a document."""
    rules: list[RuleCount]
    held_out: int
    """How many of the kept documents are held out, or are copies of one that is."""
    held_out_below: int
    """Documents with a lower hash are held out for validation. 0 if the source is not split by documents."""
    contaminated: dict[str, int]
    """The documents that `data.decontaminate` dropped, by the first of its files that they share words with."""
    histograms: list[Histogram]
    warnings: list[str]

    @property
    def kept(self) -> int:
        return self.rules[-1].documents if self.rules else self.documents

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Curation":
        own: dict[str, Any] = {
            "rules": [RuleCount(**one) for one in content["rules"]],
            "histograms": [Histogram(**one) for one in content["histograms"]],
        }
        return cls(**content | own)

"""What curation did to a source, as lines and as a table."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rayapp.data.shards.curation import Curation
from rayapp.recipe.curation import PUBLISHED_FILTERS

HEADER = ["rule", "dropped", "documents left", "tokens left"]


def curation_notes(curation: Curation, warns: bool = True) -> Iterator[str]:
    yield f"curation keeps {curation.kept:,} of {curation.documents:,} documents."
    for file, count in curation.contaminated.items():
        if count:
            yield f"{count:,} dropped for sharing words with {file}."
    yield from (f"Warning: {warning}" for warning in curation.warnings if warns)


def rule_rows(curation: Curation) -> list[list[str]]:
    def count(value: int | None) -> str:
        return "-" if value is None else f"{value:,}"

    rows = [["(as read)", "-", count(curation.documents), count(curation.tokens)]]
    for family, same in itertools.groupby(curation.rules, lambda one: one.rule.partition(".")[0]):
        rules = list(same)
        if family in PUBLISHED_FILTERS:  # They have many rules, and those that drop nothing are left out.
            rules = [one for one in rules if one.dropped] or [replace(rules[-1], rule=family)]
        rows += ([one.rule, *map(count, (one.dropped, one.documents, one.tokens))] for one in rules)
    return rows

"""What a sweep keeps in its folder, so that it can be resumed and reported. See docs/storage.md."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from rayapp import storage
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import Damaged
from rayapp.recipe import Recipe
from rayapp.runs.folder import RunFolder

FORMAT = 5

Values = dict[str, Any]
"""The value of each swept key."""
Status = Literal[
    "waiting", "running", "paused", "completed", "stopped", "diverged", "out_of_memory", "failed", "skipped"
]
UNFINISHED = ("waiting", "running", "paused")
RETRYABLE = ("out_of_memory", "failed")
"""Other settings or machines may help, so a resumed sweep runs these again."""
UNSCORED = ("diverged", "out_of_memory", "failed", "skipped")


@dataclass
class Trial:
    number: int
    values: Values
    status: Status = "waiting"
    steps: int = 0
    score: float | None = None
    """The score of its last validation, which was at step `scored_at`."""
    scored_at: int = 0
    rungs: dict[int, float] = field(default_factory=dict)
    """Its score at each rung at which it was compared, counted from 0."""
    first_loss: float = 0.0
    reason: str = ""
    sweep_seconds: float = 0.0
    """How long the sweep had been running when this was written."""
    parameters: int | None = None
    tokens: int | None = None
    flops_per_token: float | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def flops(self) -> int | None:
        return round(self.flops_per_token * self.tokens) if self.flops_per_token and self.tokens else None


def identity(values: Any) -> str:
    """A string that is equal for equal values, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(values), parse_int=float), sort_keys=True)


class FrozenSweep(NamedTuple):
    recipe: Recipe
    """Its `sweep` section has the defaults filled in."""
    corpora: dict[str, Corpus]
    """Keyed by the `identity` of the values that affect tokenizing."""


@dataclass(frozen=True)
class SweepFolder:
    folder: RunFolder

    def exists(self) -> bool:
        return storage.exists(self.folder.path("sweep.json"))

    @property
    def ladder_file(self) -> str:
        """It exists if the sweep is that of `rayapp scaling`."""
        return self.folder.path("ladder.json")

    def freeze(self, frozen: FrozenSweep) -> None:
        corpora = {key: corpus.to_json() for key, corpus in frozen.corpora.items()}
        state = {"format": FORMAT, "recipe": frozen.recipe.model_dump(), "corpora": corpora}
        storage.write_checked_json(self.folder.path("sweep.json"), state)

    def frozen(self) -> FrozenSweep:
        uri, remedy = self.folder.path("sweep.json"), "Restore it, or choose another name to start afresh."
        if not self.exists():
            raise Damaged(uri, "", remedy)
        state = storage.read_checked_json(uri, FORMAT, remedy)
        with storage.parsing(uri, remedy):
            corpora = {key: Corpus.from_json(corpus) for key, corpus in state["corpora"].items()}
            return FrozenSweep(Recipe.from_stored(state["recipe"]), corpora)

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.folder.path("trials", trial.name), sweep=self.folder)

    def save(self, trial: Trial) -> None:
        storage.write_checked_json(self.run_of(trial).path("trial.json"), {"format": FORMAT, **asdict(trial)})

    def has_ended(self, name: str) -> bool:
        trial = self.read(name)
        return bool(trial and trial.status not in UNFINISHED)

    def trial_names(self) -> list[str]:
        names = storage.list_names(self.folder.path("trials"))
        return [name for name in names if re.fullmatch(r"trial-\d+", name)]

    def trials(self) -> list[Trial]:
        with ThreadPoolExecutor(16) as pool:
            found = pool.map(self.read, self.trial_names())
            return sorted(filter(None, found), key=lambda trial: trial.number)

    def read(self, name: str) -> Trial | None:
        uri = self.folder.path("trials", name, "trial.json")
        remedy = "Restore it, or delete the trial's folder."
        try:
            state = storage.read_checked_json(uri, FORMAT, remedy)
        except FileNotFoundError:
            # A trial's record is written before its run begins.
            if storage.exists(self.folder.path("trials", name, "run.json")):
                raise Damaged(uri, "", remedy) from None
            return None
        del state["format"]
        with storage.parsing(uri, remedy):
            state["rungs"] = {int(rung): score for rung, score in state["rungs"].items()}
            trial = Trial(**state)
            if trial.name != name:
                raise Damaged(uri, f"it is the record of {trial.name}", remedy)
        return trial

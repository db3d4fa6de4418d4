"""Where each part of a run lives. See docs/storage.md."""

import re
import uuid
from dataclasses import asdict, dataclass
from typing import ClassVar, Literal, NamedTuple

from rayapp import storage
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import Damaged
from rayapp.recipe import Recipe, dump_recipe
from rayapp.runs.checkpoints import Checkpoints
from rayapp.runs.exports import check_export
from rayapp.runs.results import RunResult

FORMAT = 4


class Frozen(NamedTuple):
    """The recipe and shards that a run has trained with, as stored in run.json."""

    recipe: Recipe
    corpus: Corpus

    @property
    def branch_step(self) -> int:
        """How many of its steps another run took."""
        if self.corpus.branch:
            return self.corpus.branch.step
        step = (self.recipe.train.init_from or "").rpartition("@")[2]
        return int(step) if step.isdecimal() else 0


@dataclass(frozen=True)
class TrainingFolder:
    """What the folders of runs and of table models share: checkpoints, and a place for the lease."""

    uri: str
    CHECKPOINTS: ClassVar[str] = "checkpoints"

    def path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    def checkpoints(self, keep: int | Literal["all"] = "all") -> Checkpoints:
        return Checkpoints(self.path(self.CHECKPOINTS), keep)


@dataclass(frozen=True)
class RunFolder(TrainingFolder):
    sweep: "RunFolder | None" = None
    """The sweep that this run is a trial of."""

    @classmethod
    def of(cls, recipe: Recipe) -> "RunFolder":
        return cls.at(storage.join(storage.lasting(recipe.storage), recipe.name))

    @classmethod
    def at(cls, uri: str) -> "RunFolder":
        """Also finds the sweep around a trial's folder."""
        above = uri.rpartition("/trials/")[0]
        return cls(uri, cls(above) if above and storage.exists(storage.join(above, "sweep.json")) else None)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def storage_root(self) -> str:
        return (self.sweep or self).uri.rpartition("/")[0]

    @property
    def tokens_folder(self) -> str:
        return storage.join(self.storage_root, "tokens")

    def freeze(self, recipe: Recipe, corpus: Corpus) -> None:
        if storage.exists(self.path("stages.json")):  # They were made of a model that will be replaced.
            storage.remove_folder(self.path("quantized"))
            storage.remove_folder(self.path("scores"))
            storage.remove(self.path("stages.json"))
        storage.remove(self.path("summary.json"))
        state = {"format": FORMAT, "recipe": recipe.model_dump(), "corpus": corpus.to_json()}
        storage.write_checked_json(self.path("run.json"), state)
        storage.write_bytes(self.path("recipe.yaml"), dump_recipe(recipe).encode())

    def frozen(self) -> Frozen:
        uri, remedy = self.path("run.json"), "Restore it, or choose another name to start afresh."
        if not storage.exists(uri):
            raise Damaged(uri, "", remedy)
        state = storage.read_checked_json(uri, FORMAT, remedy)
        with storage.parsing(uri, remedy):
            return Frozen(Recipe.from_stored(state["recipe"]), Corpus.from_json(state["corpus"]))

    def finish(self, result: RunResult) -> None:
        summary = {key: value for key, value in asdict(result).items() if key not in ("folder", "scores")}
        summary["run"] = self._checksum()
        storage.write_checked_json(self.path("summary.json"), {"format": FORMAT, **summary}, indent=2)

    def result(self) -> RunResult | None:
        uri = self.path("summary.json")
        remedy = "Run `rayapp train` again to have it made from the last checkpoint."
        if not storage.exists(uri):
            return None
        summary = storage.read_checked_json(uri, FORMAT, remedy)
        with storage.parsing(uri, remedy):
            return RunResult(self.uri, **{key: summary[key] for key in summary.keys() - {"format", "run"}})

    def require_own_summary(self) -> None:
        """Detect a summary.json or run.json copied from another run, which passes its own checksum."""
        uri = self.path("summary.json")
        if (stated := storage.read_json(uri).get("run")) and stated != self._checksum():
            raise Damaged(
                uri,
                "it was written for another run.json",
                "Restore whichever of the two was replaced, or delete the summary to have it made again.",
            )

    def _checksum(self) -> str | None:
        return storage.read_json(self.path("run.json")).get("checksum")

    def tracking_id(self) -> str:
        """A resumed run continues its record in a tracker, and one that starts over in an emptied folder does not."""
        uri, new = self.path("tracking-id"), uuid.uuid4().hex.encode()
        storage.create(uri, new + b" " + storage.digest(new.hex()).encode())
        # The first format is the UUID alone.
        stored = re.fullmatch(rb"([0-9a-f]{32})(?: ([0-9a-f]+))?", storage.read_bytes(uri))
        if not stored or stored[2] not in (None, storage.digest(stored[1].hex()).encode()):
            raise Damaged(uri, "it fails its checksum", "Delete it to go on as a new run in the trackers.")
        return storage.digest(stored[1].hex())

    def exports(self, recipe: Recipe) -> list[str]:
        """The folders that training ends by writing."""
        return [
            self.path("model"),
            *[self.path("adapter")] * bool(recipe.model.lora and recipe.model.pretrained),
        ]

    def has_intact_model(self) -> bool:
        """Raises Damaged if a finished run has lost both its model and its last checkpoint."""
        try:
            check_export(self.path("model"))
        except Damaged as error:
            if (result := self.result()) and not self.checkpoints().at(result.steps):
                raise without_last_checkpoint(error) from None
            return False
        return True


def without_last_checkpoint(error: Damaged) -> Damaged:
    remedy = "The last checkpoint has been deleted, so it cannot be exported again."
    return Damaged(error.uri, error.cause, f"{remedy} {error.remedy or 'Restore it.'}")

"""The steps that `train.skip_spikes` has chosen to skip. They are stored at once, so that a resume skips them too."""

from dataclasses import asdict, dataclass, field

from rayapp import storage
from rayapp.runs.folder import RunFolder

FORMAT = 1
FILE = "skips.json"


@dataclass(frozen=True)
class Rollback:
    checkpoint: int
    """The step that the run went back to."""
    first: int
    last: int
    """The steps that it then skips, with both ends."""


@dataclass
class Skips:
    spikes: list[int] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)

    def rolled_past(self, step: int) -> bool:
        return any(one.first <= step <= one.last for one in self.rollbacks)

    @classmethod
    def read(cls, run: RunFolder) -> "Skips":
        uri, remedy = run.path(FILE), "Delete it, and the steps since the last checkpoint are decided anew."
        if not storage.exists(uri):
            return cls()
        content = storage.read_checked_json(uri, FORMAT, remedy)
        with storage.parsing(uri, remedy):
            return cls(list(content["spikes"]), [Rollback(**one) for one in content["rollbacks"]])

    def write(self, run: RunFolder) -> None:
        storage.write_checked_json(run.path(FILE), {"format": FORMAT, **asdict(self)})

"""Where a recipe's training begins: afresh, at its own run's checkpoint, or at another run's."""

from dataclasses import dataclass

from rayapp import storage
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.runs.best import best_step
from rayapp.runs.changes import config_changes, model_change
from rayapp.runs.checkpoints import Checkpoint
from rayapp.runs.folder import Frozen, RunFolder


@dataclass(frozen=True)
class Start:
    run: RunFolder
    taken: int = 0
    checkpoint: Checkpoint | None = None
    owner: RunFolder | None = None
    """The run that took those steps: this one, or the one that it branches from."""
    frozen: Frozen | None = None

    @property
    def branches(self) -> bool:
        """Whether it begins from another run's checkpoint."""
        return self.owner not in (None, self.run)

    @classmethod
    def of(cls, recipe: Recipe, run: RunFolder | None = None) -> "Start":
        run = run or RunFolder.of(recipe)
        if result := run.result():  # Its checkpoints may have been deleted since.
            frozen = run.frozen()
            run.require_own_summary()
            return cls(run, result.steps, run.checkpoints().at(result.steps), run, frozen)
        if checkpoint := run.checkpoints().newest():
            return cls(run, checkpoint.step, checkpoint, run, run.frozen())
        return cls.first(recipe, run)

    @classmethod
    def first(cls, recipe: Recipe, run: RunFolder) -> "Start":
        """As if the run had taken no step yet."""
        if recipe.train.init_from:
            parent, checkpoint = _find_branch_point(recipe.train.init_from, run.storage_root)
            frozen = parent.frozen()
            if change := model_change(frozen.recipe, recipe):
                key, before, after = change
                remedy = " To go on from a finished run, name it in model.pretrained." * (
                    key == "train.objective"
                )
                if change in config_changes(frozen.recipe, recipe):
                    remedy = " The reference model would change with it."
                raise UserError(
                    f"train.init_from: {key} is {before!r:.80} there, and cannot become {after!r:.80}.{remedy}"
                )
            return cls(run, checkpoint.step, checkpoint, parent, frozen)
        return cls(run)


def parent_of(init_from: str, storage_root: str) -> RunFolder:
    """The run in RUN@STEP, where RUN is a name in the same storage, or a run's folder."""
    name = init_from.rpartition("@")[0]
    return RunFolder.at(
        storage.lasting(name).rstrip("/") if "/" in name else storage.join(storage_root, name)
    )


def _find_branch_point(init_from: str, storage_root: str) -> tuple[RunFolder, Checkpoint]:
    run, wanted = parent_of(init_from, storage_root), init_from.rpartition("@")[2]
    if not (steps := run.checkpoints().steps()):
        raise UserError(f"train.init_from: {run.uri} has no checkpoint of step {wanted}. It has none at all.")
    if (step := best_step(run) if wanted == "best" else int(wanted)) is None:
        raise UserError(f"train.init_from: {run.uri} has no validation yet, and so no best step.")
    if checkpoint := run.checkpoints().at(step):
        return run, checkpoint
    if wanted == "best" and best_step(run) != step:  # The run has saved a better step meanwhile.
        return _find_branch_point(init_from, storage_root)
    found = f"It has those of {', '.join(map(str, steps[-20:]))}"
    raise UserError(f"train.init_from: {run.uri} has no checkpoint of step {step}. {found}.")

"""`verify`: read all that a run, a sweep or a model's folder has stored, and change nothing."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rayapp import storage
from rayapp.data.megatron.order import IndexedOrder
from rayapp.data.megatron.sources import found_again
from rayapp.data.prepare import verifying
from rayapp.data.shards.corpus import Corpus
from rayapp.data.tokenize.tokenizer import require_intact
from rayapp.errors import Damaged, UserError, first_few
from rayapp.pipeline.stages import check_stage, stages_done
from rayapp.runs import checkpoints
from rayapp.runs.exports import check_export, edited_message
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.metrics import metrics_faults, read_starts
from rayapp.runs.model_names import (
    BASES,
    Step,
    kept_copy,
    models_named_in,
    require_run,
    saved_step,
    split_step,
)
from rayapp.runs.skips import Skips
from rayapp.runs.status import RUN_FILE, SWEEP_FILE, read_record
from rayapp.runs.step_scores import check_scores
from rayapp.sweeps.folder import SweepFolder

Item = TypeVar("Item")
_SWEEP_EXTRAS = ("study.json", "ladder.json", "scaling.json")
_LOSSES, _STUDY_FORMAT = "sentence-losses", 2
_RUN_FILES = {"run.json", "recipe.yaml", "summary.json", "checkpoints"}


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    """One for each file or folder that is damaged or missing."""
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(name: str, checker: "Checker") -> Verification:
    if named := split_step(name):
        checker.check_step(require_run(name), named.step)
    elif not (uri := storage.find(name)):
        raise UserError(f"There is no folder {name}.")
    elif not checker.check_folder(uri):
        raise UserError(
            f"{name} is not the folder of a run or a sweep, or of a model with {storage.MANIFEST}."
        )
    if unchecked := sorted(checker.unchecked):
        checker.warnings.append(
            f"Only the form of {first_few(unchecked, 1)} could be checked, for lack of checksums."
        )
    return Verification(sorted(set(checker.problems)), checker.warnings)


class Checker:
    """Collects problems in place of raising them, so that all are reported."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.unchecked: set[str] = set()
        self._seen: set[str] = set()
        """Token files that have been checked. A sweep's trials share them."""

    def check_folder(self, uri: str) -> bool:
        """Returns False if the folder is of no kind that rayapp writes."""
        names = set(storage.list_names(uri))
        if is_sweep := bool(names & {"sweep.json", "trials"}):
            self._sweep(SweepFolder(RunFolder(uri)))
        for name in storage.list_names(storage.join(uri, BASES)):
            if not name.startswith("."):
                self._model(storage.join(uri, BASES, name))
        if names & _RUN_FILES:
            self._run(RunFolder.at(uri))
            return True
        return self.check_model([uri, storage.join(uri, "model")]) or is_sweep

    def check_step(self, run: RunFolder, step: Step) -> None:
        """Check what the model of RUN@STEP is made of."""
        saved = saved_step(run, step)
        with self._collecting():
            recipe, corpus = run.frozen()
            require_intact(corpus.tokenizer, run.tokens_folder)
            if recipe.model.pretrained and split_step(recipe.model.pretrained):
                self._model(kept_copy(run, recipe.model.pretrained))
        if saved.checkpoint:
            self._checkpoint(saved.checkpoint)
        if (result := run.result()) and saved.step == result.model_step:
            self._model(run.path("model"))

    def check_model(self, folders: list[str]) -> bool:
        """Check the first of the folders that holds a model. Returns False if none does."""
        found = next((one for one in folders if storage.exists(storage.join(one, storage.MANIFEST))), None)
        if found:
            self._model(found)
        return bool(found)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            self.problems.append(error.finding)
        except checkpoints.DamagedCheckpoint as error:
            self.problems.append(f"{storage.join(error.uri, error.file)} is damaged.")
        except UserError as error:
            self.problems.append(str(error))

    def _each(self, check: Callable[[Item], object], items: Iterable[Item]) -> None:
        def collecting(item: Item) -> None:
            with self._collecting():
                check(item)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(collecting, items))

    def _sweep(self, sweep_folder: SweepFolder) -> None:
        with self._collecting():
            for corpus in sweep_folder.frozen().corpora.values():
                self._corpus(corpus, sweep_folder.folder.tokens_folder)
        with self._collecting():
            read_record(sweep_folder.folder.path(SWEEP_FILE))
        study_files = list(filter(storage.exists, map(sweep_folder.folder.path, _SWEEP_EXTRAS)))
        for name in sweep_folder.trial_names():
            with self._collecting():
                sweep_folder.read(name)
            run = RunFolder(sweep_folder.folder.path("trials", name), sweep_folder.folder)
            losses = (one for one in storage.list_names(run.path(_LOSSES)) if one.endswith(".json"))
            study_files += [run.path(_LOSSES, one) for one in losses]
            if _RUN_FILES.intersection(storage.list_names(run.uri)):
                self._run(run)
        self._each(functools.partial(storage.read_checked_json, newest_format=_STUDY_FORMAT), study_files)

    def _run(self, run: RunFolder) -> None:
        frozen = result = None
        with self._collecting():
            frozen = run.frozen()
            self._corpus(frozen.corpus, run.tokens_folder)
            self._orders(frozen, run.tokens_folder)
            copies = (kept_copy(run, name) for name in models_named_in(frozen.recipe) if split_step(name))
            self.problems += [f"{copy} is missing." for copy in copies if not storage.exists(copy)]
        with self._collecting():
            if (result := run.result()) and frozen:
                run.require_own_summary()
        saved = run.checkpoints()
        self._checkpoints(saved, finished=bool(result))
        with self._collecting():
            taken = result.steps if result else max(saved.steps(), default=0)
            self.problems += [fault.finding for fault in metrics_faults(run, taken, bool(result))]
        with self._collecting():
            read_starts(run)
        with self._collecting():
            Skips.read(run)
        with self._collecting():
            check_scores(run)
        with self._collecting():
            read_record(run.path(RUN_FILE))
        with self._collecting():
            if storage.exists(run.path("tracking-id")):
                run.tracking_id()
        expected = run.exports(frozen.recipe) if result and frozen else []
        present = filter(storage.exists, map(run.path, ("model", "adapter", "quantized")))
        for folder in sorted({*expected, *present}):
            self._model(folder)
        if storage.exists(run.path("model")) and not storage.exists(summary := run.path("summary.json")):
            self.warnings.append(f"{summary} is missing, as it is while a finished run is being extended.")
        with self._collecting():
            self._each(functools.partial(check_stage, run), stages_done(run))

    def _corpus(self, corpus: Corpus, folder: str) -> None:
        with self._collecting():
            require_intact(corpus.tokenizer, folder)
        checks: dict[str, Callable[[], bool]] = {}
        for source in corpus.sources.values():
            with self._collecting():
                found_again(source)  # Megatron's token files.
            for shard in (one for one in (*source.train, *source.validation) if not one.prefix):
                checks[f"{shard.id}.shard"] = functools.partial(verifying.check_shard, shard, folder)
            for selection in source.selections:
                checks[selection.file] = functools.partial(verifying.check_selection, selection, folder)
            if source.rows:
                checks[f"{source.rows.id}.rows"] = functools.partial(
                    verifying.check_rows, source.rows, folder
                )
        self._tokens(checks, folder)

    def _orders(self, frozen: Frozen, folder: str) -> None:
        if frozen.recipe.data.order != "rayapp":
            files = IndexedOrder(*frozen).files().items()
            self._tokens(
                {name: functools.partial(verifying.check_order, name, rows, folder) for name, rows in files},
                folder,
            )

    def _tokens(self, checks: dict[str, Callable[[], bool]], folder: str) -> None:
        def check(name: str) -> None:
            if not checks[name]():
                self.unchecked.add(storage.join(folder, name))

        self._each(check, checks.keys() - self._seen)
        self._seen.update(checks)

    def _checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        known = len(self.problems)
        with self._collecting():
            marker = checkpoints.read_marker(checkpoint.uri)
            self._each(
                functools.partial(checkpoints.read_file, checkpoint.uri, marker=marker), marker["checksums"]
            )
        if not storage.exists(storage.join(checkpoint.uri, checkpoints.MARKER)):
            del self.problems[known:]
            self.warnings.append(f"{checkpoint.uri} was pruned while it was being checked.")

    def _checkpoints(self, saved: checkpoints.Checkpoints, finished: bool) -> None:
        for checkpoint in saved.complete():
            self._checkpoint(checkpoint)
        for checkpoint in saved.unfinished():
            missing = f"{storage.join(checkpoint.uri, checkpoints.MARKER)} is missing"
            if finished:
                self.problems.append(f"{missing}.")
            else:
                self.warnings.append(f"{missing}, as it is while a checkpoint is written or after a kill.")

    def _model(self, folder: str) -> None:
        with self._collecting():
            for name in check_export(folder):
                self.warnings.append(edited_message(folder, name))
            if not storage.exists(storage.join(folder, storage.MANIFEST)):
                self.unchecked.add(folder)

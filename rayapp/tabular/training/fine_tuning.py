"""`model_type: llm` as a recipe for SFT, whose validations become rounds."""

import functools
import io
import threading
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from rayapp import storage
from rayapp.cluster import Fitter, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.data.examples.remarks import RAW_NOTE, RENDERED_REMEDY, TOKEN_REMEDY
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.pipeline.fitting import assign, fit
from rayapp.pipeline.inputs import Inputs, with_located_model
from rayapp.recipe import Model, Recipe, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.events import EpochDone, Saved, StepDone
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.metrics import read_metrics
from rayapp.runs.start import Start
from rayapp.runs.tensorboard import TensorBoard
from rayapp.tabular.data.prompts import write_examples
from rayapp.tabular.evaluation.metrics import figures_of, of_llm_loss, with_combined
from rayapp.tabular.model_folder import LLM_RUN
from rayapp.tabular.training.job import TableJob, best_epoch, has_converged

_MARKER_TOKENS = 8


def fine_tune(
    job: TableJob, batches: str, fitter: Fitter, on_event: Callable[[Any], None], stop: threading.Event
) -> bool:
    if job.config.trainer.type == "none":
        if job.first_weights and job.first_weights.has_weights():
            raise UserError(
                "--model_load_path needs trainer.type finetune. To score that model, use `evaluate`."
            )
        scored = fitter.fit(functools.partial(_score_base_model, job), on_event, stop)
        if isinstance(scored, EpochDone):
            job.folder.record(batches, [scored])
        return isinstance(scored, EpochDone)

    recipe, run, halt = recipe_of(job), job.folder.llm_run, _Either(stop)
    history = _History(job, batches, run, on_event, halt)
    with Lease(run, on_event) as lease:
        start = Start.of(recipe)
        if start.frozen:  # It may have begun from another run's weights.
            recipe = recipe.model_copy(update={"model": start.frozen.recipe.model})
        history.resume(start.taken)
        try:
            corpus = _tokenized(job, recipe, start, on_event)
            if not history.finished:
                fit(assign(recipe, corpus, start, lease.claim), fitter, history.hear, halt)
            if history.rounds:
                _export(job, run, best_epoch(history.rounds, job.config.trainer).step)
                history.write_log()
        finally:  # Model folders are passed on, so the user's text does not stay in one.
            storage.remove_folder(run.tokens_folder)
            for split in job.data.splits:
                storage.remove(_examples(job, split))
    return history.finished


def _tokenized(job: TableJob, recipe: Recipe, start: Start, tell: Callable[[str], None]) -> Corpus:
    config: Any = job.config
    for split, rows in job.data.splits.items():
        write_examples(_examples(job, split), config, rows, recipe.data.sequence_length)
    said = io.StringIO()
    corpus = Inputs(recipe, start, Progress(said)).corpus(LocalCluster(recipe.cluster))
    for line in said.getvalue().splitlines():
        if RAW_NOTE not in line:  # The config's prompt is meant to be used as it is.
            line = line.removesuffix(RENDERED_REMEDY).removesuffix(TOKEN_REMEDY).rstrip()
            tell(line.replace("data.sequence_length", "preprocessing.global_max_sequence_length"))
    return corpus


def recipe_of(job: TableJob) -> Recipe:
    config: Any = job.config
    adapter, splits = config.adapter, job.data.splits
    if job.first_weights and (adapter or getattr(job.first_weights.config(), "adapter", True)):
        raise UserError(
            "For an llm, --model_load_path is supported only from and to a model without an adapter."
        )
    base = job.first_weights.whole_llm(job.first_weights.config()) if job.first_weights else config.base_model
    lora = adapter and {
        "rank": adapter.r,
        "alpha": adapter.alpha,
        "dropout": adapter.dropout,
        "targets": adapter.target_modules or [],
    }
    sources = {
        split: {"path" if split == "training" else "validation": _examples(job, split)}
        for split in splits
        if len(splits[split])
    }
    scoring = {"eval_rows": max(map(len, splits.values())), "keep_checkpoints": "all"}
    return load_recipe(
        {
            "name": LLM_RUN,
            "storage": job.folder.checkpoints.folder,
            "seed": job.seed,
            "model": {"pretrained": base, "lora": lora},
            "data": {
                "sources": sources,
                "split": "1,0,0",
                "packing": False,
                "sequence_length": _length(job, base),
            },
            "train": config.trainer.as_train_section(job.rows) | scoring | {"objective": "sft"},
            "cluster": {"gpu_memory_limit": job.gpu_memory_limit},
        }
    )


def _examples(job: TableJob, split: str) -> str:
    return storage.join(job.folder.checkpoints.folder, f"{split}.jsonl")


def _length(job: TableJob, base: str) -> int:
    with quick_imports():
        from rayapp.models.config import context_length, from_pretrained
    longest = sum(facts["max_sequence_length"] for facts in job.data.metadata.values()) + _MARKER_TOKENS
    context = context_length(from_pretrained(Model(pretrained=base)))[1]
    return min(filter(None, [longest, context, job.config.preprocessing.global_max_sequence_length]))


class _Either(threading.Event):
    """Set by itself or by another event, which it leaves as it is."""

    def __init__(self, other: threading.Event) -> None:
        super().__init__()
        self._other = other

    def is_set(self) -> bool:
        return super().is_set() or self._other.is_set()


class _History:
    def __init__(
        self, job: TableJob, batches: str, run: RunFolder, tell: Callable[[Any], None], halt: threading.Event
    ) -> None:
        self._job, self._batches, self._run, self._tell, self._halt = job, batches, run, tell, halt
        self._trainer = job.config.trainer
        self._steps, self._each = self._trainer.steps(job.rows), self._trainer.steps_per_epoch(job.rows)
        self._losses: dict[int, float] = {}
        self.rounds: list[EpochDone] = []

    @property
    def finished(self) -> bool:
        return bool(self.rounds) and (
            self.rounds[-1].step >= self._steps or has_converged(self.rounds, self._trainer)
        )

    def resume(self, taken: int) -> None:
        self.rounds = [one for one in self._job.rounds() if one.step <= taken]
        self._losses = {record["step"]: record["loss"] for record in read_metrics(self._run)} if taken else {}

    def hear(self, event: Any) -> None:
        if isinstance(event, Saved) and not self.rounds:
            self._job.folder.record(self._batches, [])
        if isinstance(event, Saved) and (rounds := list(self.rounds)):
            best = best_epoch(rounds, self._trainer).step
            self._run.checkpoints().remove_all(
                but=lambda step: step == best or step >= min(event.step, rounds[-1].step)
            )
        if not isinstance(event, StepDone):
            self._tell(event)
            return
        self._losses[event.step] = event.loss
        self._tell(replace(event, validation_loss_by_source=None))
        # A step may be heard twice after a fault, and some go by before the workers learn of a stop.
        is_new = not self.finished and not (self.rounds and self.rounds[-1].step >= event.step)
        if is_new and (event.step % self._each == 0 or event.step == self._steps):
            self._end_round(event)

    def write_log(self) -> None:
        if self._job.logs:
            board = TensorBoard(self._job.folder.path("logs"), 0)
            for one in self.rounds:
                board.add_figures(one.step, one.scalars)
            board.flush()
            board.close()

    def _end_round(self, done: StepDone) -> None:
        outputs, first = self._job.config.output_features, self.rounds[-1].step + 1 if self.rounds else 1
        heard = [self._losses[step] for step in range(first, done.step + 1) if step in self._losses]
        losses = {"training": fmean(heard)} | (done.validation_loss_by_source or {})
        figures = {
            split: with_combined(outputs, {outputs[0].name: of_llm_loss(loss)})
            for split, loss in losses.items()
        }
        self.rounds.append(EpochDone(len(self.rounds) + 1, done.step, figures))
        self._job.folder.record(self._batches, self.rounds)
        if has_converged(self.rounds, self._trainer):
            self._halt.set()
        self._tell(self.rounds[-1])


def _export(job: TableJob, run: RunFolder, step: int) -> None:
    from rayapp.models.export import export_trained, staged
    from rayapp.models.merging import Merger
    from rayapp.training.parallel import whole_weights
    from rayapp.training.restoring import model_at

    recipe, corpus = run.frozen()
    if not (checkpoint := run.checkpoints().at(step)):
        raise UserError(f"{run.uri} has lost the checkpoint of its best step, {step:,}.")
    recipe, target = with_located_model(recipe), job.folder.llm_weights
    model = model_at(checkpoint, recipe, corpus.tokenizer)
    if recipe.model.lora:
        merger = Merger(model, {})
        for _ in merger.merged(whole_weights(model)):
            pass
        with staged(target) as folder:
            merger.write_adapter(str(recipe.model.pretrained), folder)
    else:
        export_trained(model, whole_weights(model), recipe.model, corpus.tokenizer, run.tokens_folder, target)
    for of_last_step in ("model", "adapter"):
        storage.remove_folder(run.path(of_last_step))


def _score_base_model(job: TableJob, worker: Worker) -> EpochDone | bool:
    if worker.rank:
        return True
    with quick_imports():
        from rayapp.tabular.evaluation.predictors import LlmPredictor
    predictor, outputs = LlmPredictor(job.folder, worker.device, 1, None), job.config.output_features
    splits = {split: rows for split, rows in job.data.splits.items() if len(rows)}
    worker.post(
        done := EpochDone(
            1, 0, {split: figures_of(outputs, predictor.losses(rows)) for split, rows in splits.items()}
        )
    )
    return done

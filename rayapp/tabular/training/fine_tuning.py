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
from rayapp.reporting.tensorboard import TensorBoard
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.metrics import read_metrics
from rayapp.runs.start import Start
from rayapp.runs.table_model import LLM_RUN
from rayapp.tabular.data.prompts import write_examples
from rayapp.tabular.evaluation.metrics import figures_of, of_llm_loss, with_combined
from rayapp.tabular.training.course import Course, best_round, has_converged
from rayapp.training.events import RoundDone, Saved, StepDone

_MARKER_TOKENS = 8


def fine_tune(
    course: Course, batches: str, fitter: Fitter, on_event: Callable[[Any], None], stop: threading.Event
) -> bool:
    if course.config.trainer.type == "none":
        if course.first_weights and course.first_weights.has_weights():
            raise UserError(
                "--model_load_path needs trainer.type finetune. To score that model, use `evaluate`."
            )
        scored = fitter.fit(functools.partial(_score_base_model, course), on_event, stop)
        if isinstance(scored, RoundDone):
            course.folder.record(batches, [scored])
        return isinstance(scored, RoundDone)

    recipe, run, halt = recipe_of(course), course.folder.llm_run, _Either(stop)
    history = _History(course, batches, run, on_event, halt)
    with Lease(run, on_event) as lease:
        start = Start.of(recipe)
        if start.frozen:  # It may have begun from another run's weights.
            recipe = recipe.model_copy(update={"model": start.frozen.recipe.model})
        history.resume(start.taken)
        try:
            corpus = _tokenized(course, recipe, start, on_event)
            if not history.finished:
                fit(assign(recipe, corpus, start, lease.claim), fitter, history.hear, halt)
            if history.rounds:
                _export(course, run, best_round(history.rounds, course.config.trainer).step)
                history.write_log()
        finally:  # Model folders are passed on, so the user's text does not stay in one.
            storage.remove_folder(run.tokens_folder)
            for split in course.data.splits:
                storage.remove(_examples(course, split))
    return history.finished


def _tokenized(course: Course, recipe: Recipe, start: Start, tell: Callable[[str], None]) -> Corpus:
    config: Any = course.config
    for split, rows in course.data.splits.items():
        write_examples(_examples(course, split), config, rows, recipe.data.sequence_length)
    said = io.StringIO()
    corpus = Inputs(recipe, start, Progress(said)).corpus(LocalCluster(recipe.cluster))
    for line in said.getvalue().splitlines():
        if RAW_NOTE not in line:  # The config's prompt is meant to be used as it is.
            line = line.removesuffix(RENDERED_REMEDY).removesuffix(TOKEN_REMEDY).rstrip()
            tell(line.replace("data.sequence_length", "preprocessing.global_max_sequence_length"))
    return corpus


def recipe_of(course: Course) -> Recipe:
    config: Any = course.config
    adapter, splits = config.adapter, course.data.splits
    if course.first_weights and (adapter or getattr(course.first_weights.config(), "adapter", True)):
        raise UserError(
            "For an llm, --model_load_path is supported only from and to a model without an adapter."
        )
    base = (
        course.first_weights.whole_llm(course.first_weights.config())
        if course.first_weights
        else config.base_model
    )
    lora = adapter and {
        "rank": adapter.r,
        "alpha": adapter.alpha,
        "dropout": adapter.dropout,
        "targets": adapter.target_modules or [],
    }
    sources = {
        split: {"path" if split == "training" else "validation": _examples(course, split)}
        for split in splits
        if len(splits[split])
    }
    scoring = {"eval_rows": max(map(len, splits.values())), "keep_checkpoints": "all"}
    return load_recipe(
        {
            "name": LLM_RUN,
            "storage": course.folder.checkpoints.folder,
            "seed": course.seed,
            "model": {"pretrained": base, "lora": lora},
            "data": {
                "sources": sources,
                "split": "1,0,0",
                "packing": False,
                "sequence_length": _length(course, base),
            },
            "train": config.trainer.as_train_section(course.rows) | scoring | {"objective": "sft"},
            "cluster": {"gpu_memory_limit": course.gpu_memory_limit},
        }
    )


def _examples(course: Course, split: str) -> str:
    return storage.join(course.folder.checkpoints.folder, f"{split}.jsonl")


def _length(course: Course, base: str) -> int:
    with quick_imports():
        from rayapp.models.config import context_length, from_pretrained
    longest = sum(facts["max_sequence_length"] for facts in course.data.metadata.values()) + _MARKER_TOKENS
    context = context_length(from_pretrained(Model(pretrained=base)))[1]
    return min(filter(None, [longest, context, course.config.preprocessing.global_max_sequence_length]))


class _Either(threading.Event):
    """Set by itself or by another event, which it leaves as it is."""

    def __init__(self, other: threading.Event) -> None:
        super().__init__()
        self._other = other

    def is_set(self) -> bool:
        return super().is_set() or self._other.is_set()


class _History:
    def __init__(
        self, course: Course, batches: str, run: RunFolder, tell: Callable[[Any], None], halt: threading.Event
    ) -> None:
        self._course, self._batches, self._run, self._tell, self._halt = course, batches, run, tell, halt
        self._trainer = course.config.trainer
        self._steps, self._each = self._trainer.steps(course.rows), self._trainer.steps_per_epoch(course.rows)
        self._losses: dict[int, float] = {}
        self.rounds: list[RoundDone] = []

    @property
    def finished(self) -> bool:
        return bool(self.rounds) and (
            self.rounds[-1].step >= self._steps or has_converged(self.rounds, self._trainer)
        )

    def resume(self, taken: int) -> None:
        self.rounds = [one for one in self._course.rounds() if one.step <= taken]
        self._losses = {record["step"]: record["loss"] for record in read_metrics(self._run)} if taken else {}

    def hear(self, event: Any) -> None:
        if isinstance(event, Saved) and not self.rounds:
            self._course.folder.record(self._batches, [])
        if isinstance(event, Saved) and (rounds := list(self.rounds)):
            best = best_round(rounds, self._trainer).step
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
        if self._course.logs:
            board = TensorBoard(self._course.folder.path("logs"), 0)
            for one in self.rounds:
                board.add_figures(one.step, one.scalars)
            board.flush()
            board.close()

    def _end_round(self, done: StepDone) -> None:
        outputs, first = self._course.config.output_features, self.rounds[-1].step + 1 if self.rounds else 1
        heard = [self._losses[step] for step in range(first, done.step + 1) if step in self._losses]
        losses = {"training": fmean(heard)} | (done.validation_loss_by_source or {})
        figures = {
            split: with_combined(outputs, {outputs[0].name: of_llm_loss(loss)})
            for split, loss in losses.items()
        }
        self.rounds.append(RoundDone(len(self.rounds) + 1, done.step, figures))
        self._course.folder.record(self._batches, self.rounds)
        if has_converged(self.rounds, self._trainer):
            self._halt.set()
        self._tell(self.rounds[-1])


def _export(course: Course, run: RunFolder, step: int) -> None:
    from rayapp.models.export import export_trained, staged
    from rayapp.models.merging import Merger
    from rayapp.training.parallel import whole_weights
    from rayapp.training.restoring import model_at

    recipe, corpus = run.frozen()
    if not (checkpoint := run.checkpoints().at(step)):
        raise UserError(f"{run.uri} has lost the checkpoint of its best step, {step:,}.")
    recipe, target = with_located_model(recipe), course.folder.llm_weights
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


def _score_base_model(course: Course, worker: Worker) -> RoundDone | bool:
    if worker.rank:
        return True
    with quick_imports():
        from rayapp.tabular.evaluation.predictors import LlmPredictor
    predictor, outputs = LlmPredictor(course.folder, worker.device, 1, None), course.config.output_features
    splits = {split: rows for split, rows in course.data.splits.items() if len(rows)}
    worker.post(
        done := RoundDone(
            1, 0, {split: figures_of(outputs, predictor.losses(rows)) for split, rows in splits.items()}
        )
    )
    return done

"""Fine-tune a `model_type: llm` config by translating it into a recipe for SFT."""

import functools
import io
import json
import threading
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import Any

from rayapp import storage
from rayapp.cluster import Fitter, Worker
from rayapp.cluster.local import LocalCluster
from rayapp.data.chat.turns import RawText
from rayapp.data.shards.corpus import Corpus
from rayapp.data.shards.example_notes import describe_losses
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.pipeline.fitting import create_job, fit
from rayapp.pipeline.inputs import Inputs
from rayapp.pipeline.locating import with_located_model
from rayapp.recipe import Model, Recipe, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.events import EpochDone, Event, EventHandler, Saved, StepDone
from rayapp.runs.lease import Lease
from rayapp.runs.metrics import read_metrics
from rayapp.runs.start import Start
from rayapp.runs.tensorboard import TensorBoard
from rayapp.tabular.data.tokens import pretrained_tokenizer, sft_example
from rayapp.tabular.evaluation.metrics import compute_metrics, llm_loss_metrics, with_combined_loss
from rayapp.tabular.model_folder import LLM_RUN
from rayapp.tabular.training.history import EpochHistory
from rayapp.tabular.training.job import TableJob

_MARKER_TOKENS = 8


def fine_tune(job: TableJob, fitter: Fitter, on_event: EventHandler, stop: threading.Event) -> bool:
    if job.config.trainer.type == "none":
        return _evaluate_only(job, fitter, on_event, stop)
    recipe, run = _sft_recipe(job), job.folder.llm_run
    with Lease(run, on_event) as lease:
        start = Start.of(recipe)
        if start.frozen:  # It may have begun from another run's weights.
            recipe = recipe.model_copy(update={"model": start.frozen.recipe.model})
        monitor = _EpochMonitor(job, start.taken, on_event, stop)
        history = monitor.history
        try:
            corpus = _tokenize(job, recipe, start, on_event)
            if not history.finished:
                fit(create_job(recipe, corpus, start, lease.claim), fitter, monitor.on_event, monitor.stop)
            if history.epochs:
                _export(job, history.best.step)
                _write_tensorboard(job, history)
        finally:  # Model folders are passed on, so the user's text does not stay in one.
            storage.remove_folder(run.tokens_folder)
            for split in job.data.splits:
                storage.remove(_examples(job, split))
    return history.finished


def _tokenize(job: TableJob, recipe: Recipe, start: Start, note: EventHandler) -> Corpus:
    config: Any = job.config
    note("Tokenizing the examples")
    tokenizer = pretrained_tokenizer(config.base_model)
    for split, rows in job.data.splits.items():
        with storage.atomic_writer(_examples(job, split)) as file:
            for example in map(sft_example, *(rows.columns[feature.name] for feature in config.features)):
                kept = _truncate(recipe.data.sequence_length, example, tokenizer)
                file.write(json.dumps(kept._asdict()).encode() + b"\n")
    # The notes of `Inputs` advise a recipe's keys, so ours are written from the same counts.
    corpus = Inputs(recipe, start, Progress(io.StringIO())).corpus(LocalCluster(recipe.cluster))
    for name, source in corpus.sources.items():
        if counts := source.rows:
            cut = [f"{counts.cut:,} cut to preprocessing.global_max_sequence_length"] if counts.cut else []
            # A config's prompt is meant to be raw text, without a chat template.
            left_out = {kind: count for kind, count in counts.left_out.items() if kind != "raw"}
            for line in describe_losses(counts.kept, cut, counts.dropped, left_out, remedies=False):
                note(f"{name}: {line}")
    return corpus


def _truncate(length: int, example: RawText, tokenizer: Any) -> RawText:
    """Cut the start of a long prompt, as prediction does. SFT would otherwise leave the row out."""
    budget = length - 1 - tokenizer.num_special_tokens_to_add()
    if len(f"{example.prompt}{example.completion}".encode()) < budget:
        return example
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    prompt, target = tokenizer(list(example), return_offsets_mapping=True, **options)["offset_mapping"]
    kept = max(budget - len(target), 1)
    return example if len(prompt) <= kept else example._replace(prompt=example.prompt[prompt[-kept][0] :])


def _sft_recipe(job: TableJob) -> Recipe:
    config: Any = job.config
    adapter, splits, loaded = config.adapter, job.data.splits, job.initial_weights
    if loaded and (adapter or getattr(loaded.config(), "adapter", True)):
        raise UserError("For an llm, --model_load_path works only from and to a model without an adapter.")
    base = loaded.llm_without_adapter(loaded.config()) if loaded else config.base_model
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
    length = _sequence_length(job, base)
    sections = {
        "model": {"pretrained": base, "lora": lora},
        "data": {"sources": sources, "split": "1,0,0", "packing": False, "sequence_length": length},
        "train": config.trainer.as_train_section(job.rows) | scoring | {"objective": "sft"},
        "cluster": {"gpu_memory_limit": job.gpu_memory_limit},
    }
    return load_recipe(dict(sections, name=LLM_RUN, storage=job.folder.checkpoints().folder, seed=job.seed))


def _examples(job: TableJob, split: str) -> str:
    return storage.join(job.folder.checkpoints().folder, f"{split}.jsonl")


def _sequence_length(job: TableJob, base: str) -> int:
    with quick_imports():
        from rayapp.models.config import context_length, from_pretrained
    longest = sum(one["max_sequence_length"] for one in job.data.metadata.values()) + _MARKER_TOKENS
    context = context_length(from_pretrained(Model(pretrained=base)))[1]
    return min(filter(None, [longest, context, job.config.preprocessing.global_max_sequence_length]))


class _StopEvent(threading.Event):
    """Is set when its parent is, but setting it leaves the parent as it is."""

    def __init__(self, parent: threading.Event) -> None:
        super().__init__()
        self._parent = parent

    def is_set(self) -> bool:
        return super().is_set() or self._parent.is_set()


class _EpochMonitor:
    """Turns the steps of SFT into epochs, stops early, and removes the checkpoints of all but the best epoch."""

    def __init__(self, job: TableJob, first_step: int, on_event: EventHandler, stop: threading.Event) -> None:
        self._job, self._run, self._forward = job, job.folder.llm_run, on_event
        self.history, self.stop = EpochHistory(job, first_step), _StopEvent(stop)
        self._losses = {one["step"]: one["loss"] for one in read_metrics(self._run)} if first_step else {}

    def on_event(self, event: Event) -> None:
        history, trainer, rows = self.history, self._job.config.trainer, self._job.rows
        if isinstance(event, Saved) and not history.epochs:
            history.save()
        elif isinstance(event, Saved):
            newest, best = min(event.step, history.last_step), history.best.step
            self._run.checkpoints().remove_all(but=lambda step: step == best or step >= newest)
        if not isinstance(event, StepDone):
            self._forward(event)
            return
        self._losses[event.step] = event.loss
        self._forward(replace(event, validation_loss_by_source=None))
        ends_epoch = event.step % trainer.steps_per_epoch(rows) == 0 or event.step == trainer.steps(rows)
        # A step may come twice after a failure, and a few more come before the workers learn of a stop.
        if ends_epoch and event.step > history.last_step and not history.finished:
            self._end_epoch(event)

    def _end_epoch(self, done: StepDone) -> None:
        outputs, steps = self._job.config.output_features, range(self.history.last_step + 1, done.step + 1)
        training = fmean(self._losses[step] for step in steps if step in self._losses)
        metrics = {
            split: with_combined_loss(outputs, {outputs[0].name: llm_loss_metrics(loss)})
            for split, loss in ({"training": training} | (done.validation_loss_by_source or {})).items()
        }
        epoch = self.history.add(done.step, metrics)
        self.history.save()
        if self.history.stops_early:
            self.stop.set()
        self._forward(epoch)


def _write_tensorboard(job: TableJob, history: EpochHistory) -> None:
    if job.saves_logs:
        with closing(TensorBoard(job.folder.path("logs"), 0)) as tensorboard:
            for one in history.epochs:
                tensorboard.add_scalars(one.step, one.scalars)
            tensorboard.flush()


def _export(job: TableJob, step: int) -> None:
    """Write the weights of that step's checkpoint, and remove SFT's own export of the last step."""
    from rayapp.models.export import export_trained, staged
    from rayapp.models.lora import LoraMerger
    from rayapp.training.parallel import whole_weights
    from rayapp.training.restoring import model_at

    run = job.folder.llm_run
    recipe, corpus = run.frozen()
    if not (checkpoint := run.checkpoints().at(step)):
        raise UserError(f"{run.uri} has lost the checkpoint of its best step, {step:,}.")
    recipe, target = with_located_model(recipe), job.folder.llm_weights
    model = model_at(checkpoint, recipe, corpus.tokenizer)
    if recipe.model.lora:
        merger = LoraMerger(model, {})
        for _ in merger.merged(whole_weights(model)):
            pass
        with staged(target) as folder:
            merger.write_adapter(str(recipe.model.pretrained), folder)
    else:
        export_trained(model, whole_weights(model), recipe.model, corpus.tokenizer, run.tokens_folder, target)
    for name in ("model", "adapter"):
        storage.remove_folder(run.path(name))


def _evaluate_only(job: TableJob, fitter: Fitter, on_event: EventHandler, stop: threading.Event) -> bool:
    """With `trainer.type: none`, the base model's scores are stored as the only epoch."""
    if job.initial_weights and job.initial_weights.has_weights():
        raise UserError("--model_load_path needs trainer.type finetune. To score that model, use `evaluate`.")
    scored = fitter.fit(functools.partial(_score_base_model, job), on_event, stop)
    if isinstance(scored, EpochDone):
        job.folder.write_epochs(job.batches_digest, [scored])
    return isinstance(scored, EpochDone)


def _score_base_model(job: TableJob, worker: Worker) -> EpochDone | bool:
    if worker.rank:
        return True
    with quick_imports():
        from rayapp.tabular.evaluation.llm import LlmPredictor
    llm, outputs = LlmPredictor(job.folder, worker.device), job.config.output_features
    splits = {split: rows for split, rows in job.data.splits.items() if len(rows)}
    done = EpochDone(1, 0, {name: compute_metrics(outputs, llm.score(rows)) for name, rows in splits.items()})
    worker.post(done)
    return done

"""Some of lm-eval's tasks as one evaluation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

from rayapp.errors import UserError, brief, first_few
from rayapp.evaluation.harness.checks import check_answers, checking_shots
from rayapp.evaluation.harness.metrics import right_answer, summarise
from rayapp.evaluation.harness.requests import (
    GENERATION_OPTIONS,
    Answer,
    Continuation,
    Likelihood,
    RequestEncoder,
    continuation_batches,
    likelihood_batches,
)
from rayapp.evaluation.task import ModelInfo, Predictor, Task, TaskResult
from rayapp.imports import quick_imports
from rayapp.recipe import Recipe
from rayapp.recipe.evaluation import ANSWER_BITS, Tasks
from rayapp.recipe.extras import require_extra
from rayapp.recipe.section import suggestion
from rayapp.runs.events import Scored

# lm-eval's, for a model whose config states no limit.
_DEFAULT_LENGTH = 2048


def load_tasks(settings: Tasks, note: Callable[[str], None]) -> dict[str, Any]:
    require_extra("lm_eval", "Benchmarks' tasks need lm-evaluation-harness")
    with quick_imports():
        from rayapp.evaluation.harness import catalog
    with catalog.running(settings):
        return catalog.load(settings, note)


class HarnessTask(Task):
    unit = "request"

    def __init__(self, settings: Tasks) -> None:
        super().__init__(settings)
        self._notes: list[str] = []
        self._loaded = load_tasks(settings, self._notes.append)
        self._tasks: dict[str, Any] = self._loaded["tasks"]
        self._numbers: dict[int, list[int]] = {}
        """The numbers of the requests for each of lm-eval's instances, by its id."""
        self._right: dict[str, list[tuple[int, int]]] = {}
        """For each task, the number of the request for each right answer, and that answer's bytes."""
        self._note: Callable[[str], None] = print
        self._noted = 0

    @classmethod
    def from_recipe(cls, settings: Tasks, recipe: Recipe, models: Sequence[ModelInfo]) -> Self:
        task = cls(settings)
        if recipe.best_task:
            task.require_metric("train.keep_best", recipe.best_task)
        return task

    def require_metric(self, key: str, name: str) -> None:
        """`name` is the `TASK/METRIC` that a recipe's `key` stands for."""
        task, _, metric = name.partition("/")
        if task not in (names := [*self._loaded["groups"], *self._tasks]):
            raise UserError(f"{key}: {task!r} is no source, and none of the tasks: {first_few(names, 10)}.")
        if metric not in (known := [*self._metrics(task), ANSWER_BITS]):
            raise UserError(
                f"{key}: {task} has no metric {metric!r}.{suggestion(metric, known)} It has: {'; '.join(known)}."
            )

    def scored(self, step: int, scores: dict[str, Any]) -> Scored:
        """Without counts and standard errors."""
        kept, lower = {}, []
        for task in sorted(scores, key=lambda name: (name not in self.settings.names, name)):
            higher = self._metrics(task) | {ANSWER_BITS: False}
            for metric, value in scores[task].items():
                if isinstance(value, float) and math.isfinite(value) and "_stderr" not in metric:
                    kept[f"{task}/{metric}"] = value
                    lower += [f"{task}/{metric}"] * (higher.get(metric) is False)
        return Scored(step, kept, lower)

    def _metrics(self, name: str) -> dict[str, bool]:
        """Whether higher values of each are better."""
        if name not in self._tasks:
            group = self._loaded["groups"][name]
            aggregated = {one.metric: one.filter_list for one in group.aggregate_metric_list or ()}
            return {
                key: higher
                for task in group.get_all_tasks()
                for key, higher in self._metrics(task.task_name).items()
                for metric, filter_name, *_ in [f"{key},none".split(",")]
                if metric in aggregated and filter_name in (aggregated[metric] or [filter_name])
            }
        task = self._tasks[name]
        filters = [one.name for one in getattr(task, "_filters", ())] or ["none"]
        return {
            f"{key},{one}".removesuffix(",none"): higher
            for key, higher in task.higher_is_better().items()
            for one in filters
        }

    def batches(self, info: ModelInfo, tokenizer: Any, note: Callable[[str], None]) -> list[list[Any]]:
        from rayapp.evaluation.harness.catalog import running

        if self.settings.chat and not tokenizer.chat_template:
            raise UserError(f"{info.name} has no chat template. Leave out --chat, or `chat` in a recipe.")
        if (self.settings.sequence_length or 0) > (info.context_length or math.inf):
            raise UserError(
                f"A sequence length of {self.settings.sequence_length:,} exceeds the context of {info.name}."
            )
        self._note = note
        encoder, requests, self._numbers = RequestEncoder(tokenizer), list[Any](), {}
        with running(self.settings):
            for name, task in self._tasks.items():
                with checking_shots(name, task, self._notes.append):
                    self._build(name, task, encoder)
                items = [list(item) for _, item in itertools.groupby(task.instances, lambda one: one.doc_id)]
                self._right[name], without_answer = [], []
                for number, item in enumerate(items):
                    answered = len(self._right[name])
                    requests += self._requests(name, item, encoder, itertools.count(len(requests)))
                    without_answer += [number] * (len(self._right[name]) == answered)
                check_answers(name, task, items, without_answer, self._notes.append)
        notes = list(dict.fromkeys(self._notes))  # Each model would repeat them.
        for text in notes[self._noted :]:
            note(text)
        self._noted = len(notes)
        likelihoods = [one for one in requests if isinstance(one, Likelihood)]
        continuations = [one for one in requests if isinstance(one, Continuation)]
        return [*continuation_batches(continuations), *likelihood_batches(likelihoods)]

    def _build(self, name: str, task: Any, encoder: RequestEncoder) -> None:
        from lm_eval.defaults import DEFAULT_OTHER_SEED

        chat = self.settings.chat
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        try:
            type(task).build_all_requests(
                task,
                limit=self.settings.items,
                apply_chat_template=chat,
                fewshot_as_multiturn=chat,
                chat_template=encoder.chat_template if chat else None,
            )
        except UserError:
            raise
        except Exception as error:  # From the task's templates and code, or too few items for the shots.
            raise UserError(
                f"Cannot make the prompts of {name}: {type(error).__name__}: {brief(error)}"
            ) from None

    def _requests(
        self, name: str, item: list[Any], encoder: RequestEncoder, numbers: Iterator[int]
    ) -> list[Any]:
        from lm_eval.models.utils import normalize_gen_kwargs

        task, requests = self._tasks[name], list[Any]()
        for instance in item:
            arguments, kind = instance.args, instance.request_type
            own = self._numbers[id(instance)] = list(itertools.islice(numbers, instance.repeats or 1))
            if kind == "generate_until":
                options = dict(normalize_gen_kwargs(arguments[1]))
                if unknown := [key for key in options if key not in GENERATION_OPTIONS]:
                    raise UserError(
                        f"The task {name} sets {', '.join(unknown)} in its generation_kwargs. "
                        f"rayapp takes only {', '.join(GENERATION_OPTIONS)}."
                    )
                requests += (encoder.continuation(n, arguments[0], options) for n in own)
            else:
                requests += (
                    (encoder.likelihood if kind == "loglikelihood" else encoder.rolling)(n, *arguments)
                    for n in own
                )
                if kind == "loglikelihood" and not requests[-1].scored:
                    raise UserError(
                        f"Item {instance.doc_id} of {name} has an empty answer, which any model would find certain."
                    )
        if (right := right_answer(task, item)) is not None:
            self._right[name].append((self._numbers[id(item[right])][0], len(item[right].args[-1].encode())))
        elif task.OUTPUT_TYPE == "generate_until" and isinstance(
            target := task.doc_to_target(item[0].doc), str
        ):
            answer = ("" if self.settings.chat else task.config.target_delimiter) + target
            requests.append(encoder.likelihood(next(numbers), item[0].args[0], answer)._replace(rolling=True))
            self._right[name].append((requests[-1].number, len(answer.encode())))
        return requests

    @staticmethod
    def predictor(settings: Tasks, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        from rayapp.data.tokenize.chat_setup import load_encoder
        from rayapp.evaluation.harness.answering import Answering

        length = settings.sequence_length or info.context_length or _DEFAULT_LENGTH

        def turn_ends() -> Sequence[int]:
            return load_encoder(info.tokenizer, info.trust_remote_code).tokenizer.stop_ids

        return Answering(model, tokenizer, length, turn_ends if settings.chat else tuple)

    def score(self, outputs: list[Answer]) -> TaskResult:
        from lm_eval.evaluator import evaluate

        from rayapp.evaluation.harness.catalog import running

        values = {one.number: one.value for one in outputs}

        def log_prob(number: int) -> float:
            return values[number][0] if isinstance(values[number], tuple) else values[number]

        if broken := sum(isinstance(one, float) and math.isnan(one) for one in map(log_prob, values)):
            raise UserError(
                f"The model gives NaN for {broken:,} of {len(outputs):,} requests, so it has no scores. "
                "Its weights may be damaged."
            )
        if truncated := sum(one.truncated for one in outputs):
            self._note(
                f"{truncated:,} of {len(outputs):,} requests lose their beginning, to fit the model's context."
            )

        def replay(instances: list[Any]) -> list[Any]:
            numbers = {key: iter(own) for key, own in self._numbers.items()}
            return [values[next(numbers[id(one)])] for one in instances]

        model = SimpleNamespace(
            rank=0, world_size=1, loglikelihood=replay, loglikelihood_rolling=replay, generate_until=replay
        )
        for task in self._tasks.values():  # `batches` has built them.
            task.build_all_requests = lambda **_: None
        with running(self.settings):
            try:
                results = evaluate(
                    model,
                    self._loaded,
                    self.settings.items,
                    bootstrap_iters=0,
                    confirm_run_unsafe_code=self.settings.allow_code,
                )
            except Exception as error:  # From a task's own code.
                raise UserError(
                    f"lm-eval cannot score the answers: {type(error).__name__}: {brief(error)}"
                ) from None
        answers = {
            name: [(log_prob(number), size) for number, size in own] for name, own in self._right.items()
        }
        return summarise(results, self._loaded["groups"], answers)

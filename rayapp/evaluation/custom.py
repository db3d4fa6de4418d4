"""A user's own evaluation: the records of some files, scored by a function that the recipe names."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.read.files import find_files
from rayapp.data.read.reader import ReadOptions
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError, brief
from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.reading import read_records
from rayapp.evaluation.task import ModelInfo, Predictor, Task, TaskResult
from rayapp.recipe.evaluation import CustomEvaluation
from rayapp.recipe.functions import load_object, raised_where, require_arguments, source_digest
from rayapp.recipe.loading import checked
from rayapp.recipe.section import Section

ScoreFunction = Callable[[Any, list[Any], Any], Sequence[Mapping[str, Any]]]

# scores.json and the table of scores give these keys another meaning.
_RESERVED = "checksum differences files folder format model models sequence_length stride total".split()  # noqa: SIM905


class Evaluator:
    """What `@rayapp.evaluator` makes of a function."""

    def __init__(self, function: ScoreFunction, settings: type[Section]) -> None:
        require_arguments(function, "model", "examples", "settings")
        self.function, self.settings, self.source = function, settings, ""
        # Read as it is imported, since the file may be edited while this code is in use.
        with suppress(OSError, TypeError):
            self.source = inspect.getsource(inspect.getmodule(function) or function)


class _Example(NamedTuple):
    number: int
    place: str
    record: Any


class _Scored(NamedTuple):
    number: int
    scores: dict[str, float]
    prediction: str | None


class CustomTask(Task):
    unit = "example"

    def __init__(self, settings: CustomEvaluation) -> None:
        super().__init__(settings)
        _load(settings)
        reading = ReadOptions(documents="line", fields=True, transform=_transform(settings))
        records = read_records(find_files(settings.path), reading)
        self._examples = [
            _Example(number, f"{file.name}:{line}", {"text": record} if isinstance(record, str) else record)
            for number, (file, line, record) in enumerate(records)
        ]

    @classmethod
    def fingerprint(cls, settings: CustomEvaluation) -> dict[str, Any]:
        transform = _transform(settings)
        code = (
            _load(settings)[0].source,
            source_digest(settings.function),
            transform.digest if transform else None,
        )
        return settings.model_dump() | {"source": storage.digest(*code)}

    def batches(self, info: ModelInfo, tokenizer: Any, note: Callable[[str], None]) -> list[list[_Example]]:
        size = self.settings.batch_size
        return [self._examples[start : start + size] for start in range(0, len(self._examples), size)]

    @staticmethod
    def predictor(settings: CustomEvaluation, info: ModelInfo, model: Any, tokenizer: Any) -> Predictor:
        from transformers import set_seed

        from rayapp.evaluation.language_model import LanguageModel

        evaluator, own_settings = _load(settings)
        wrapped, name = LanguageModel(model, tokenizer, info, settings.batch_size), settings.function

        def predict(batch: list[_Example]) -> list[_Scored]:
            set_seed(batch[0].number)  # So its random numbers do not depend on the worker's earlier batches.
            records = copy.deepcopy([one.record for one in batch])  # The next model gets them unchanged.
            try:
                results = evaluator.function(wrapped, records, own_settings)
            except (Exception, SystemExit) as error:  # The user's code.
                raise UserError(
                    f"The evaluator {name} raised {raised_where(error)}, "
                    f"on the batch that begins at {batch[0].place}: {brief(error)}"
                ) from None
            if not (isinstance(results, list | tuple) and len(results) == len(batch)):
                found = (
                    f"{len(results):,} results" if isinstance(results, list | tuple) else f"{results!r:.80}"
                )
                raise UserError(
                    f"The evaluator {name} returned {found} for {len(batch):,} examples. "
                    "It should return a list with a dict of scores for each. To leave examples out, use a 'transform'."
                )
            return [_checked_scores(name, *pair) for pair in zip(batch, results, strict=True)]

        return predict

    def score(self, outputs: list[_Scored]) -> TaskResult:
        outputs = sorted(outputs, key=lambda one: one.number)
        names, ones = list(outputs[0].scores), np.ones(len(outputs))
        if odd := next((one for one in outputs if one.scores.keys() != set(names)), None):
            raise UserError(
                f"{self._examples[odd.number].place}: the evaluator {self.settings.function} returned the scores "
                f"{list(odd.scores)} for this example, and {names} for the first. Return the same for each."
            )
        ratios = {name: Ratio(np.array([one.scores[name] for one in outputs]), ones) for name in names}
        scores = {name: ratio.value() for name, ratio in ratios.items()} | {"total": len(outputs)}
        predictions = {str(one.number + 1): one.prediction for one in outputs if one.prediction is not None}
        return TaskResult(scores, ratios, predictions)


def _load(settings: CustomEvaluation) -> tuple[Evaluator, Section]:
    """Import the user's evaluator, and check its own settings."""
    if not isinstance(evaluator := load_object(name := settings.function, "evaluator"), Evaluator):
        raise UserError(f"evaluate.custom: {name} is no evaluator. Decorate it with @rayapp.evaluator.")
    return evaluator, checked(evaluator.settings, settings.settings, f"evaluate.custom: settings of {name}")


def _transform(settings: CustomEvaluation) -> Transform | None:
    return Transform.named(settings.transform) if settings.transform else None


def _checked_scores(evaluator: str, example: _Example, result: Any) -> _Scored:
    def refusal(rule: str) -> UserError:
        return UserError(f"{example.place}: the evaluator {evaluator} returned {result!r:.80}. {rule}")

    if not (isinstance(result, Mapping) and result.keys() - {"prediction"}):
        raise refusal("It should return a dict of scores for each example, such as {'accuracy': 1.0}.")
    scores = dict(result)
    if not isinstance(prediction := scores.pop("prediction", None), str | None):
        raise refusal("A 'prediction' is a string.")
    for name, value in scores.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise refusal(f"A score's name is a string, and none of: {', '.join(_RESERVED)}.")
        if not _is_finite_number(value):
            raise refusal(f"The score {name!r} should be a finite number.")
    return _Scored(example.number, {name: float(value) for name, value in scores.items()}, prediction)


def _is_finite_number(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):  # numpy's and torch's scalars pass too.
        return math.isfinite(value)
    return False

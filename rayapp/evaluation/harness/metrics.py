"""lm-eval's results as rayapp's scores, with what the bootstrap needs to compare two models."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.task import TaskResult
from rayapp.recipe.evaluation import ANSWER_BITS


def right_answer(task: Any, item: list[Any]) -> int | None:
    """Which of an item's requests is for the likelihood of its right answer, if one is."""
    if task.OUTPUT_TYPE != "multiple_choice":
        return 0 if len(item) == 1 and item[0].request_type != "generate_until" else None
    doc = item[0].doc
    gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    gold = gold[0] if isinstance(gold, list) and gold else gold
    if isinstance(gold, str):
        choices = task.doc_to_choice(doc)
        return choices.index(gold) if gold in choices else None
    return gold if isinstance(gold, int) and 0 <= gold < len(item) else None


def summarise(
    results: dict[str, Any], groups: dict[str, Any], answers: dict[str, list[tuple[float, int]]]
) -> TaskResult:
    """`answers` has the log-likelihood and the bytes of each task's right answers."""
    scores: dict[str, Any] = {}
    ratios, predictions = {}, dict[str, Any]()
    for name, reported in results["results"].items():
        members = [task.task_name for task in groups[name].get_all_tasks()] if name in groups else [name]
        samples = [one for member in members for one in results["samples"][member]]
        own = scores[name] = {}
        for key, value in reported.items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(value, int | float | np.number):
                own[key := key.removesuffix(",none")] = float(value)
                terms = [
                    one[metric]
                    for one in samples
                    if one["filter"] == filter_name and metric in one["metrics"]
                ]
                if ratio := next(
                    (one for one in _ratios(terms) if math.isclose(one.value(), value, abs_tol=1e-9)), None
                ):
                    ratios[f"{name}/{key}"] = ratio
                    if len(terms) > 1 and ratio.transform is np.asarray and (ratio.denominators == 1).all():
                        own[key.replace(metric, f"{metric}_stderr", 1)] = float(
                            ratio.numerators.std(ddof=1) / len(terms) ** 0.5
                        )
        if right := [pair for member in members for pair in answers[member] if pair[1]]:
            log_probs, sizes = np.array(right).T
            ratios[f"{name}/{ANSWER_BITS}"] = bits = Ratio(-log_probs / math.log(2), sizes)
            own[ANSWER_BITS] = bits.value()
        own["items"] = len(
            {(member, one["doc_id"]) for member in members for one in results["samples"][member]}
        )
        if name not in groups:
            own["shots"] = int(results["n-shot"][name] or 0)
            predictions |= {
                f"{name}/{one['doc_id']}": [_plain(each[0]) for each in one["resps"]] for one in samples
            }
    return TaskResult(dict(sorted(scores.items())), ratios, predictions)


def _plain(response: Any) -> Any:
    return response[0] if isinstance(response, tuple) else response


def _ratios(terms: list[Any]) -> Iterator[Ratio]:
    """The usual ways to aggregate. A metric that none of them gives has no interval."""
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        values = np.array(terms, float)
        if values.ndim == 1 and len(values):
            yield Ratio(values, np.ones(len(values)))
            yield Ratio(-values, np.ones(len(values)), np.exp)
        elif values.shape[1:] == (2,):
            yield Ratio(-values[:, 0], values[:, 1], np.exp)
            yield Ratio(-values[:, 0] / math.log(2), values[:, 1])

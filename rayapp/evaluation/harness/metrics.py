"""lm-eval's results as rayapp's scores, with what the bootstrap needs to compare two models."""

import math
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.task import TaskResult
from rayapp.recipe.evaluation import ANSWER_BITS


def gold_of(task: Any, doc: Any) -> Any:
    """The right choice, as the task gives it."""
    return task.doc_to_text(doc) if getattr(task, "multiple_input", 0) else task.doc_to_target(doc)


def right_answer(task: Any, item: list[Any]) -> int | None:
    """Which of an item's requests is for the likelihood of its right answer, if one is."""
    if task.OUTPUT_TYPE != "multiple_choice":
        return 0 if len(item) == 1 and item[0].request_type != "generate_until" else None
    doc = item[0].doc
    gold = gold_of(task, doc)
    gold = gold[0] if isinstance(gold, list) and gold else gold
    if isinstance(gold, str):
        choices = task.doc_to_choice(doc)
        return choices.index(gold) if gold in choices else None
    return int(gold) if isinstance(gold, int | np.integer) and 0 <= gold < len(item) else None


def summarise(
    results: dict[str, Any], groups: dict[str, Any], answers: dict[str, list[tuple[float, int]]]
) -> TaskResult:
    """`answers` has the log-likelihood and the bytes of each task's right answers."""
    scores: dict[str, Any] = {}
    ratios, predictions = {}, dict[str, Any]()
    for name, reported in results["results"].items():
        members = [task.task_name for task in groups[name].get_all_tasks()] if name in groups else [name]
        samples = [results["samples"][member] for member in members]
        aggregates = groups[name].aggregate_metric_list or () if name in groups else ()
        unweighted = {one.metric for one in aggregates if not one.weight_by_size}
        own = scores[name] = {}
        for key, value in reported.items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(value, int | float | np.number):
                own[key := key.removesuffix(",none")] = float(value)
                terms = [
                    [one[metric] for one in some if one["filter"] == filter_name and metric in one["metrics"]]
                    for some in samples
                ]
                parts = list(filter(None, terms)) if metric in unweighted else [list(chain(*terms))]
                for ratio, error in _ratios(parts):
                    with np.errstate(all="ignore"):
                        matches = math.isclose(ratio.value(), value, abs_tol=1e-9)
                    if matches:
                        ratios[f"{name}/{key}"] = ratio
                        own |= {} if error is None else {key.replace(metric, f"{metric}_stderr", 1): error}
                        break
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
                f"{name}/{one['doc_id']}": [_plain(each[0]) for each in one["resps"]] for one in samples[0]
            }
    return TaskResult(dict(sorted(scores.items())), ratios, predictions)


def _plain(response: Any) -> Any:
    return response[0] if isinstance(response, tuple) else response


def _ratios(parts: list[list[Any]]) -> list[tuple[Ratio, float | None]]:
    """The usual ways to aggregate, and a mean's standard error. A metric that none of them gives has no interval.

    In a mean, each part weighs the same.
    """
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        values, sizes = np.array(list(chain(*parts)), float), np.array(list(map(len, parts)))
        if values.ndim == 1 and len(values):
            weights, error = np.repeat(sizes.max() / sizes, sizes), None
            if sizes.min() > 1:
                error = math.sqrt(sum(np.var(one, ddof=1) / len(one) for one in parts)) / len(parts)
            return [
                (Ratio(values * weights, weights), error),
                (Ratio(-values * weights, weights, np.exp), None),
            ]
        if values.shape[1:] == (2,):
            nats, units = -values[:, 0], values[:, 1]
            return [(Ratio(nats, units, np.exp), None), (Ratio(nats / math.log(2), units), None)]
    return []

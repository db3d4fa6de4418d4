"""Mistakes in a task or its data with which lm-eval would still give a score."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rayapp.errors import UserError, first_few
from rayapp.evaluation.harness.metrics import gold_of


def check_answers(
    name: str, task: Any, items: list[list[Any]], without_answer: list[int], note: Callable[[str], None]
) -> None:
    """`items` has each item's instances, and `without_answer` the numbers of those with no right choice."""
    from lm_eval.api.task import ConfigurableTask

    if task.OUTPUT_TYPE != "multiple_choice" or type(task) is not ConfigurableTask:
        return
    if isinstance(choices := task.doc_to_choice(items[0][0].doc), str):
        raise UserError(f"The choices of item 0 of {name} are no list, but {choices!r:.80}.")
    if not without_answer or task.config.process_results:  # Its own code may judge by anything.
        return
    doc = items[without_answer[0]][0].doc
    cause = (
        f"The right answer of item {without_answer[0]} is {gold_of(task, doc)!r:.80}, which is neither one of its "
        f"{len(task.doc_to_choice(doc))} choices nor the number of one, counted from 0."
    )
    if len(without_answer) == len(items):
        raise UserError(
            f"No item of {name} can be answered rightly. {cause} In a CSV file, a number is read as text."
        )
    note(
        f"Warning: {len(without_answer):,} of {len(items):,} items of {name} count as wrong for any model. {cause}"
    )


@contextmanager
def checking_shots(name: str, task: Any, note: Callable[[str], None]) -> Iterator[None]:
    """Around the making of prompts. If a task has only a test split, lm-eval may draw an item as its own shot."""
    if not (sampler := getattr(task, "sampler", None)):
        yield
        return
    sample, draws = sampler.sample, list[Any]()

    def recording(*arguments: Any, **options: Any) -> Any:
        draws.append(sample(*arguments, **options))
        return draws[-1]

    sampler.sample = recording
    try:
        yield
    finally:
        del sampler.sample
    docs = {one.doc_id: one.doc for one in task.instances}.values()
    if shown := sum(doc in shots for doc, shots in zip(docs, draws, strict=False)):
        note(
            f"Warning: {shown:,} of {len(docs):,} items of {name} have their own answer among their shots, as in "
            "lm-eval. Give the task another split for its shots."
        )


def check_group(group: Any, note: Callable[[str], None]) -> None:
    counts = Counter(task.task_name for task in group.get_all_tasks())
    if repeated := [name for name, count in counts.items() if count > 1]:
        note(
            f"Warning: {group.name} has {first_few(repeated, 2)} more than once, and lm-eval counts each time."
        )

"""Exact match and F1 by the rules of SQuAD's official scripts."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from rayapp.data.read.squad import Question
from rayapp.evaluation.bootstrap import Ratio
from rayapp.evaluation.task import TaskResult

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def normalized_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def score_answer(prediction: str, answers: Sequence[str], version_2: bool) -> tuple[float, float]:
    """Exact match and F1, each against the answer that suits it best."""
    predicted, golds = normalized_words(prediction), list(map(normalized_words, answers))
    if version_2:
        golds = list(filter(None, golds)) or [[]]

    def f1(gold: list[str]) -> float:
        if not (predicted and gold):
            return float(version_2 and predicted == gold)
        return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))

    return float(predicted in golds), max(map(f1, golds))


def score_answers(
    questions: Sequence[Question], predictions: Mapping[str, str], version_2: bool
) -> TaskResult:
    pairs = [score_answer(predictions[one.id], one.answers, version_2) for one in questions]
    exact, f1 = 100 * np.array(pairs).T
    name, ones = "exact" if version_2 else "exact_match", np.ones(len(questions))
    ratios = {name: Ratio(exact, ones), "f1": Ratio(f1, ones)}
    answerable = np.array([bool(one.answers) for one in questions])
    parts = {"": ones > 0} | ({"HasAns_": answerable, "NoAns_": ~answerable} if version_2 else {})
    scores: dict[str, float] = {}
    for prefix, chosen in parts.items():
        if chosen.any():
            scores |= {prefix + key: ratio.value(chosen) for key, ratio in ratios.items()}
            scores[f"{prefix}total"] = int(chosen.sum())
    return TaskResult(scores, ratios, {one.id: predictions[one.id] for one in questions})

import numpy as np
import pytest

from rayapp.data.read.squad import Question
from rayapp.evaluation.bootstrap import Ratio, paired_difference
from rayapp.evaluation.squad_scores import score_answer, score_answers

CASES = [
    ("The Blue Nile.", ["blue nile"], 1, 1),
    ("in 1907", ["1907"], 0, 2 / 3),
    ("copper and tin", ["tin", "tin and copper"], 0, 1),
    ("a red kite", ["kite", "red kite", "the kite"], 1, 1),
    ("well-known", ["well known"], 0, 0),
    ("3,500", ["3500"], 1, 1),
    ("go go go", ["go go stop"], 0, 2 / 3),
    ("Zoë’s hat", ["Zoë's hat"], 0, 0.5),
    ("north gate of York", ["south gate", "the gate of old York"], 0, 0.75),
    ("", ["harbour"], 0, 0),
    ("The.", [], 1, 1),
    ("harbour", [], 0, 0),
]


@pytest.mark.parametrize(("prediction", "answers", "exact", "f1"), CASES)
def test_one_answer(prediction, answers, exact, f1):
    assert score_answer(prediction, answers, version_2=True) == pytest.approx((exact, f1))


def test_the_versions_differ_on_a_gold_of_no_words():
    assert score_answer("", ["."], version_2=False) == (1, 0)
    assert score_answer("", [".", "x"], version_2=True) == (0, 0)


def test_the_averages_and_their_names():
    questions = [Question(str(number), "", "", "", case[1], True) for number, case in enumerate(CASES)]
    said = {str(number): case[0] for number, case in enumerate(CASES)}
    expected = {"exact": 33.33, "f1": 63.19, "total": 12, "HasAns_exact": 30, "HasAns_f1": 65.83}
    expected |= {"HasAns_total": 10, "NoAns_exact": 50, "NoAns_f1": 50, "NoAns_total": 2}
    assert score_answers(questions, said, True).scores == pytest.approx(expected, abs=0.005)
    expected = {"exact_match": 30, "f1": 65.83, "total": 10}
    assert score_answers(questions[:10], said, False).scores == pytest.approx(expected, abs=0.005)


def test_the_interval_is_that_of_the_paired_differences():
    rng, ones = np.random.default_rng(1), np.ones(400)
    first, change = rng.normal(0, 50, 400), rng.normal(1, 2, 400)
    found = paired_difference(Ratio(first, ones), Ratio(first + change, ones))
    reach = 1.96 * change.std() / 20
    expected = {"difference": change.mean(), "low": change.mean() - reach, "high": change.mean() + reach}
    assert found == pytest.approx(expected, abs=0.02)
    of_one = paired_difference(Ratio(ones[:1], ones[:1]), Ratio(3 * ones[:1], ones[:1]))
    assert of_one == {"difference": 2, "low": None, "high": None}

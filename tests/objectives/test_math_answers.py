from concurrent.futures import ThreadPoolExecutor

import pytest

import rayapp
from rayapp.data.answers import expected_answer
from rayapp.data.read.formats import Unreadable
from rayapp.objectives.math_answers import gives_answer
from tests.chats import chat_recipe
from tests.helpers import metrics

# The field, replies that give it, and replies that do not.
CASES = [
    (r"12,\!500", [r"\boxed{12500}", "12,500", "It is $12,500.", "12 500"], ["500", "12"]),
    (12500, [r"\boxed{12{,}500}", r"So $12\,500$ in all.", r"1.25 \times 10^4"], ["12.5"]),
    ("12 500", ["12500"], ["500"]),
    (r"2\sqrt{500}", [r"$20\sqrt5$", "It is 2*sqrt(500).", "20√5", r"so 2\sqrt{500} it is"], ["500", "2"]),
    (
        500,
        ["500.0", "x = 500", "x = 1,000 / 2", "**500**"],
        [r"2\sqrt{500}", r"It is 12,\!500", "It is 2^500", "-500", "1/500"],
    ),
    (
        "So 3 + 4.\n#### 1,200",
        ["It is $1200.00.", "#### 1200 in 3 days", r"\boxed{1200} in 3 days"],
        ["4", ""],
    ),
    (
        18,
        ["9 * 2 = $<<9*2=18>>18", "$5 and $18", "It is 18!", "18km", "the 18th", "$18/day"],
        ["18x", "none"],
    ),
    (
        18,
        ["an 18-year-old", "pages 3-18", "18.0 ####", "答案是18。", "18 m", "- 18 eggs", "(or 18)"],
        ["17, 18"],
    ),
    (18, ["#### Step 1\nSo \\boxed{18}", r"\boxed{\$18}", r"\boxed{18 \text{ cm}^2}", "It's 18 for $x$"], []),
    (18, [r"\[ 3 \cdot 6 = 18 \]", "18%", r"18^\circ", "Total = 18"], [r"\boxed{17} or \boxed{18}"]),
    (-0.75, [r"$-\frac{3}{4}$", "\N{MINUS SIGN}3/4", "so x = -.75", r"-\dfrac34", "-$0.75"], ["0.75", "4"]),
    (0.00005, ["5e-5", "0.00005", r"5 \times 10^{-5}"], ["0.0000501", "0"]),
    (r"10^{-7}", ["0.0000001"], ["0.0000002", "7", "-7"]),
    (r"2^{-99}", [r"\frac{1}{2^{99}}"], [r"2^{-98}"]),
    (r"\frac{1}{3}", ["1/3", "2/6"], ["0.33", "3"]),
    (r"1\frac{1}{2}", ["1.5", "It is 1 1/2 cups"], ["1/2", "11/2"]),
    (r"50\%", ["50", "0.5", "50%"], ["5"]),
    ("2^{10}", ["1024", "2^10", "2**10"], ["10"]),
    ("5!", ["120"], ["5"]),
    (r"\frac{\pi}{2}", ["pi/2", "π/2", r"The answer is $0.5\pi$."], ["2"]),
    ("x^2 + 2xy + y^2", ["(x+y)^2", r"We get \((y + x)^2\)."], ["2", "y^2"]),
    ("2c", ["c + c"], ["2d", "2"]),
    ("3ab", ["$3ba$"], ["3"]),
    ("3 + 4i", ["4i + 3"], ["4", "3 - 4i"]),
    ("(1, 2)", ["The point is (1,2)."], ["2", "(2, 1)", "[1, 2]"]),
    ("-2, 3", ["3, -2", r"$\boxed{3}$ and $\boxed{-2}$"], ["3"]),
    (["7"], ["7"], ["8"]),
    (r"(-\infty, 3]", [r"$x \le 3$", "(-∞, 3]"], ["3", r"(-\infty, 3)"]),
    ("y = 2x + 1", ["$y = 1 + 2x$"], ["1"]),
    ("3:4", ["It is 3:4.", "3/4"], ["4"]),
    (r"\text{Evelyn}", [r"\boxed{Evelyn}", r"\boxed{\text{Evelyn}}"], [r"\boxed{Carla}"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"$\begin{pmatrix}1\\4/2\end{pmatrix}$"], ["2"]),
    (r"We halve 6, and get $\boxed{\frac{6}{2}}$ after 2 steps.", ["3"], ["2"]),
    (-5, ["It is \N{EN DASH}5", "It is negative 5", "So x = - 5", "是负5", r"$\boxed -5$"], ["It is 5"]),
    (5, ["Answer - 5"], ["It is \N{EN DASH}5", "It is negative 5", "So x ≠ 5", "It is 2,5", "It is 1.2.5"]),
    (2500000, ["It is 2.5 million dollars", r"\boxed{2.5 \text{ million}}"], ["2.5"]),
    (3, ["3"], ["It is 3 million", "It is 3½", "It is 3⁵"]),
    (500, ["In 2019 500 came"], ["It is 12 500 dollars", "It is 12'500 dollars"]),
    ("3.5", ["It is 3½.", "3 ½"], ["½"]),
    (
        20,
        [
            r"<think>\boxed{18}? No.</think> It is 20.",
            "<answer>20</answer> in 3 steps",
            "So 20.</think> Done.",
        ],
        [r"<think>\boxed{20}? No.</think> It is 18.", "20 <answer>18</answer> 20"],
    ),
    (
        2,
        ["#### 1. Add\n1 and 1 make 2", "#### Final answer\n2 in 3 steps"],
        ["#### Step 2: add\nSo it is 20"],
    ),
    ("x = 2 or x = 3", [r"\boxed{3, 2}", "2 and 3"], ["3"]),
    (r"\log_2 8", [r"\boxed{3}"], ["8"]),
    (r"\frac 1 2", ["0.5"], ["2"]),
    (r"0.1\overline{6}", ["1/6"], ["0.16"]),
    ("52_8", ["52_{8}", "52"], ["52_7"]),
    (r"\frac{1}{500!}", [r"\frac{1}{500 \cdot 499!}"], [r"\frac{1}{502!}", "0"]),
]


@pytest.mark.parametrize(("field", "right", "wrong"), CASES, ids=range(len(CASES)))
def test_answers_are_compared_as_mathematics(field, right, wrong):
    expected = expected_answer({"answer": field}, "answer", numeric=True)
    assert [reply for reply in right + wrong if gives_answer(reply, expected)] == right


@pytest.mark.parametrize("field", ["none", "a note", "", r"\boxed{}", "?"])
def test_a_field_without_mathematics_is_refused(field):
    with pytest.raises(Unreadable, match="no number or formula"):
        expected_answer({"answer": field}, "answer", numeric=True)


def test_an_endless_computation_earns_nothing_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(gives_answer, ["9^{9^{9^9}}", "3^2"], ["9", "9"])) == [False, True]


def test_no_text_is_run_as_python(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    for formula in (code, rf"\text{{{code}}}", rf"\begin{{pmatrix}}{code}\end{{pmatrix}}", f"f({code})"):
        assert not gives_answer(rf"\boxed{{{formula}}}", "x+1")
        assert not gives_answer("x+1", formula)
    assert not list(tmp_path.iterdir())


def test_grpo_gives_500_nothing_for_12500(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr("rayapp.objectives.grpo.Grpo._text", lambda *_: "500")
    answers = {"part": r"12,\!500", "root": r"2\sqrt{500}", "whole": r"\sqrt{250000}"}
    records = [{"prompt": f"w{number}", "key": answers} for number in range(4)]
    rewards = {name: {"numeric_answer": f"key.{name}"} for name in answers}
    grpo = {"group_size": 2, "max_new_tokens": 1, "rewards": rewards}
    overrides = {"train.objective": "grpo", "train.steps": 1, "train.grpo": grpo, "data.split": "1"}
    run = rayapp.train(chat_recipe(tmp_path, chat_model, records), overrides, local=True)
    assert list(metrics(run.folder, *(f"reward/{name}" for name in answers))[0]) == [0, 0, 1]

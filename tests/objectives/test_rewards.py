"""Users' reward functions: their signatures, their failures, and what a run does after one."""

import asyncio
import json
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

import rayapp
from rayapp.objectives.group_scores import advantages_of
from rayapp.objectives.reward_functions import Completion, Rewards
from rayapp.recipe.objective_settings import Reward
from rayapp.runs.folder import RunFolder
from tests.chats import assistant, chat_recipe, pairs, refused, user
from tests.helpers import metrics

ASKED = [{"record": {"prompt": "p", "answer": n}, "prompt": [user(f"q{n}")], "tools": None} for n in (1, 2)]
COMPLETIONS = [Completion(text, ASKED[n // 2], [n]) for n, text in enumerate(["a", "bb", "ccc", "dddd"])]


@pytest.fixture
def named(monkeypatch):
    """Gives a function a name that a recipe can use."""
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))

    def name(function, attribute="reward"):
        setattr(module, attribute, function)
        return f"mine:{attribute}"

    return name


@pytest.fixture
def score(named):
    def scores(function, completions=COMPLETIONS, others=(), **settings):
        rewards = {"own": Reward(function=named(function), **settings)} | dict(others)
        return Rewards(rewards, torch.device("cpu"), torch.float32, False).score(completions)

    return scores


def test_a_function_of_lists_gets_what_trl_gives(score):
    calls = []

    def reward(prompts, completions, completion_ids, **columns):
        calls.append((prompts, completions, completion_ids, columns))
        return torch.tensor([len(turns[0]["content"]) for turns in completions])

    assert score(reward).total.tolist() == [1, 2, 3, 4]
    replies = [[assistant("ccc")], [assistant("dddd")]]
    assert calls[1:] == [
        ([[user("q2")]] * 2, replies, [[2], [3]], {"answer": [2, 2], "trainer_state": (0, 0)})
    ]
    score(reward, groups_per_call=None)
    assert calls[2][3]["answer"] == [1, 1, 2, 2]
    raw = [Completion("x", {"record": {"answer": 5, "other": 1}, "prompt": "p"})]
    assert score(lambda completions, answer: [answer[0] + (completions == ["x"])], raw).total == [6]


def test_trls_own_rewards_run_as_they_are(score):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    completions = [Completion("<think>a</think>b", ASKED[0], [1] * 3), Completion("b", ASKED[0], [1] * 9)]
    assert score(think_format_reward, completions).total.tolist() == [1, 0]
    assert score(get_soft_overlong_punishment(10, 2), completions).total.tolist() == [0, -0.5]


def test_none_does_not_apply_and_a_failure_leaves_the_completion_out(score):
    def reward(completions, answer):
        return [None if one == 1 else 2.0 for one in answer]

    other = {"any": Reward(pattern=".", weight=0.5)}
    assert score(reward, others=other).total.tolist() == [0.5, 0.5, 2.5, 2.5]
    np.testing.assert_equal(score(reward).total, [np.nan, np.nan, 2, 2])
    skipped = score(lambda text, record: 1 / (len(text) - 2), others=other, on_error="skip")
    np.testing.assert_equal(skipped.total, [-0.5, np.nan, 1.5, 1])
    assert len(skipped.failures) == 1 and "ZeroDivisionError" in skipped.failures[0]


def test_advantages_leave_out_what_has_no_reward():
    advantages, std = advantages_of(np.array([[np.nan, 1, 3], [0.1] * 3, [np.nan] * 3, [np.nan, np.nan, 7]]))
    assert advantages[0] == pytest.approx([0, -(0.5**0.5), 0.5**0.5], abs=1e-4)
    assert not advantages[1:].any() and std.tolist() == [2**0.5, 0, 0, 0]


def test_calls_overlap_up_to_the_concurrency_and_keep_their_order(score):
    meeting, active, most = threading.Barrier(2, timeout=20), set(), []

    def reward(text, record):
        active.add(text)
        meeting.wait()
        most.append(len(active))
        time.sleep(0.02 * (len(text) % 2))
        active.remove(text)
        return len(text)

    assert score(reward, concurrency=2).total.tolist() == [1, 2, 3, 4] and max(most) == 2
    assert score(lambda *_: threading.current_thread() is threading.main_thread()).total.all()


def test_async_functions_overlap_and_keep_one_loop(score):
    meeting = asyncio.Barrier(4)  # Like a client, it belongs to the first loop that uses it.

    class Judge:
        async def __call__(self, text, record):
            await meeting.wait()
            return len(text)

    async def of_lists(completions, **_):
        return [1] * len(completions)

    async def inside_a_notebook():
        return score(Judge(), timeout=20)

    assert score(Judge(), timeout=20).total.tolist() == [1, 2, 3, 4]
    assert asyncio.run(inside_a_notebook()).total.tolist() == [1, 2, 3, 4]
    assert score(of_lists).total.sum() == score(lambda completions: of_lists(completions)).total.sum() == 4


def test_a_call_that_hangs_times_out_and_holds_up_no_other(score):
    released, cancelled = threading.Event(), threading.Event()

    def plain(text, record):
        return text != "a" or released.wait()

    async def waiting(text, record):
        try:
            await asyncio.sleep(1000 * (text == "a"))
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return 1

    for reward in (plain, waiting):
        scores = score(reward, timeout=0.5, on_error="skip", concurrency=1)
        np.testing.assert_equal(scores.total, [np.nan, 1, 1, 1])
        assert scores.failures == [
            "The reward mine:reward gave no answer within 0.5 s for the completion 'a'."
        ]
    released.set()
    assert cancelled.wait(20)


async def _raises(text, record):
    raise TimeoutError("the judge is busy")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1], "a list of 2, one for each completion"),
        (lambda completions: 1.0, "a list of 2"),
        (lambda completions: [1, float("nan")], "finite numbers or None, not nan"),
        (lambda completions: [[1], [2]], r"finite numbers or None, not \[1\]"),
        (lambda completions, solution: [1, 1], "TypeError.*'solution'"),
        (lambda text, record: None, "a finite number, not None"),
        (lambda text, record: sys.exit(0), "raised SystemExit"),
        (_raises, r"raised TimeoutError at .*test_rewards.py:\d+ .*the judge is busy"),
    ],
)
def test_a_wrong_answer_is_explained(score, reward, message):
    with refused(message):
        score(reward)


def test_a_function_cannot_change_the_records(score):
    assert score(lambda text, record: record.pop("answer")).total.tolist() == [1, 1, 2, 2]


def failing_at(calls, failing):
    def reward(text, record):
        calls.append(text)
        if len(calls) in failing:
            raise ConnectionError("no judge")
        return len(text)

    return reward


@pytest.mark.parametrize(("call", "saved"), [(2 + 2 * 16 + 2 + 3, 2), (2 + 2 * 16 + 1, 2), (3, 0)])
def test_a_run_is_saved_before_a_failure_stops_it(tmp_path, chat_model, named, call, saved):
    """Two calls validate, and 16 make a step. So it fails in step 3, in step 2's validation, and in step 1."""
    recipe, calls = chat_recipe(tmp_path, chat_model, pairs(30), "grpo"), []
    recipe["train"]["grpo"]["rewards"] = {"own": {"function": named(failing_at(calls, [call]))}}
    settings = {"train.steps": 3, "train.eval_every": 2, "train.eval_rows": 2, "data.split": "70,30"}
    with refused("no judge" + (f"\nStep {saved} is saved" if saved else "$")):
        rayapp.train(recipe, settings, local=True)
    assert RunFolder.at(str(tmp_path / "runs/run")).checkpoints().steps() == [saved] * bool(saved)
    mended = {"train.grpo.rewards.own.timeout": 60, "train.grpo.rewards.own.on_error": "skip"}
    runs = [rayapp.train(recipe, settings | one, local=True).folder for one in (mended, {"name": "whole"})]
    assert metrics(runs[0], "step", "loss", "grad_norm") == metrics(runs[1], "step", "loss", "grad_norm")
    assert len({Path(run, "model/model.safetensors").read_bytes() for run in runs}) == 1


def test_skipped_completions_are_counted_and_a_dead_judge_stops_the_run(tmp_path, chat_model, named, capsys):
    recipe = chat_recipe(tmp_path, chat_model, pairs(30), "grpo")
    own = {"function": named(failing_at([], [1, 2, 3, *range(19, 999)])), "on_error": "skip"}
    recipe["train"]["grpo"]["rewards"] = {"own": own}
    with refused("No completion of 5 steps in a row.*no judge"):
        rayapp.train(
            recipe,
            {"train.steps": 9, "train.eval_every": 1, "train.eval_rows": 2, "data.split": "70,30"},
            local=True,
        )
    run = tmp_path / "runs/run"
    assert metrics(run, "unscored") == [(1 / 16,), *[(1,)] * 4]
    assert not any("validation_loss" in line for line in metrics(run))
    assert "reward" not in json.loads(next(run.glob("samples/*")).read_bytes().splitlines()[0])
    said = capsys.readouterr().out
    assert "leaves out 2 of its completions" in said and "no validation loss" in said
    assert "<html" in Path(rayapp.report(str(run))).read_text().lower()


def test_groups_without_spread_are_warned_of(tmp_path, chat_model, capsys):
    never = {"train.grpo.rewards": {"never": {"pattern": "^never$"}}, "train.steps": 10}
    run = rayapp.train(chat_recipe(tmp_path, chat_model, pairs(4), "grpo"), never, local=True)
    said = capsys.readouterr().out
    assert said.count("nothing is learnt") == 2 and "in steps 1 to 10" in said
    assert set(metrics(run.folder, "no_spread")) == {(1,)}


def test_a_trial_whose_validation_got_no_reward_has_no_score(tmp_path, chat_model, named):
    recipe = chat_recipe(tmp_path, chat_model, pairs(16), "grpo")
    recipe["train"]["grpo"]["rewards"] = {
        "own": {"function": named(failing_at([], range(99))), "on_error": "skip"}
    }
    with refused("No completion of its last validation got a reward"):
        rayapp.sweep(
            recipe,
            ["data.split=1,1", "train.steps=1", "sweep.parameters.train.learning_rate={grid: [0.1]}"],
            local=True,
        )

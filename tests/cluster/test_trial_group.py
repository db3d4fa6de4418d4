import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from rayapp.cluster import trial_group
from rayapp.cluster.mailbox import WorkerReturned
from rayapp.cluster.placement import Placement


@pytest.mark.parametrize("of_other_rank", [None, "of rank 1"])
def test_a_trial_has_rank_zeros_result_though_it_comes_last(monkeypatch, of_other_rank):
    mailbox = Mock()
    mailbox.collect.remote.side_effect = [
        [WorkerReturned(1, "b", of_other_rank), "a note"],
        [WorkerReturned(0, "a", "of rank 0")],
    ]
    mailbox.beats.remote.return_value = [{}]
    monkeypatch.setattr("ray.get", lambda answer: answer)
    monkeypatch.setattr("rayapp.cluster.ray_train.POLL_SECONDS", 0)
    monkeypatch.setattr(trial_group, "start_mailbox", lambda: mailbox)
    monkeypatch.setattr(trial_group, "group_trainer", Mock())
    monkeypatch.setattr(trial_group, "in_background", lambda *_: Future())
    group, events = trial_group.PersistentGroup(Placement(("a", "b"), "CPU", 1), "unused"), []
    assert group.run_once(events.append, lambda *_: None, threading.Event(), print) == "of rank 0"
    assert events == ["a note"]

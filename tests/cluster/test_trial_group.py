import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from rayapp.cluster import trial_group
from rayapp.cluster.mailbox import Returned
from rayapp.cluster.placement import Placement


@pytest.mark.parametrize("of_other_rank", [None, "of rank 1"])
def test_a_trial_has_rank_zeros_result_though_it_comes_last(monkeypatch, of_other_rank):
    mailbox = Mock()
    mailbox.collect.remote.side_effect = [[Returned(1, of_other_rank), "a note"], [Returned(0, "of rank 0")]]
    monkeypatch.setattr("ray.get", lambda answer: answer)
    monkeypatch.setattr("rayapp.cluster.trainer.POLL_SECONDS", 0)
    monkeypatch.setattr(trial_group, "start_mailbox", lambda: mailbox)
    monkeypatch.setattr(trial_group, "start_group", lambda *_: Future())
    group, events = trial_group.StandingGroup(Placement(("a", "b"), "CPU", 1), "unused"), []
    assert group.fit(print, events.append, threading.Event()) == ("of rank 0", None)
    assert events == ["a note"]

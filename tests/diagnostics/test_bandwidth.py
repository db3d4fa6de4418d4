"""All-reduce within and between nodes, on a real process group."""

import json

from tests.helpers import python
from tests.processes import FORKED

PROGRAM = """
import json, multiprocessing, torch
from rayapp.diagnostics import bandwidth
from rayapp.training.group import join

ON_NODE, fork = [2, 2, 1, 1], multiprocessing.get_context("fork")
addresses, answers = fork.Queue(), fork.Queue()
bandwidth._CPU_BYTES = 1 << 16

def work(rank):
    def broadcast(value):
        for _ in ON_NODE if rank == 0 else ():
            addresses.put(value)
        return addresses.get()

    with join(rank, len(ON_NODE), torch.device("cpu"), "127.0.0.1", broadcast, False) as group:
        answers.put((rank, bandwidth.measure(group, ON_NODE[rank])))

for rank in range(len(ON_NODE)):
    fork.Process(target=work, args=(rank,), daemon=True).start()
print(json.dumps([rates for _, rates in sorted(answers.get(timeout=120) for _ in ON_NODE)]))
"""


def test_every_node_has_a_link_and_only_one_with_two_workers_a_rate_within(forking):
    done = python("-c", PROGRAM, GLOO_SOCKET_IFNAME="lo", **forking | FORKED)
    assert done.returncode == 0, done.stderr
    overall, within, links = zip(*json.loads(done.stdout), strict=True)
    assert min(overall + links) > 0
    assert [rate is not None for rate in within] == [True, True, False, False]

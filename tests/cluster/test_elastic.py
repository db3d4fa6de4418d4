"""Runs on several real Ray nodes, which come and go."""

import itertools
import json
import re
import signal
import sys
from pathlib import Path

import pytest

import rayapp
from benchmarks.nodes import Nodes
from benchmarks.paced import Pace
from rayapp import storage
from tests import crawls
from tests.helpers import (
    MIXTRAL,
    assert_same_steps,
    cli,
    jsonl,
    make_project,
    metrics,
    python,
    rates,
    sentences,
    trial_rows,
    wait_for,
)
from tests.processes import UNFORKED, started

pytestmark = pytest.mark.ray
LONG = [
    "train.steps=200",
    "train.checkpoint_every=10",
    "train.learning_rate=1e-3",
    "train.keep_checkpoints=all",
]
# Seconds for each step. A slow run can still be asked to stop, and has minutes left for what the test does to it.
SLOW, HELD = 1, 3600


@pytest.fixture(scope="module")
def cluster(forking):
    # A killed node is declared dead after five refused checks. One that is only slow still has 10 s for each.
    with Nodes(**forking, RAY_health_check_period_ms="1000") as nodes:
        yield nodes


@pytest.fixture
def nodes(cluster):
    """Two, with one CPU each."""
    while len(cluster.workers) > 2:
        cluster.kill(cluster.workers[-1])
    while len(cluster.workers) < 2:
        cluster.add()
    return cluster


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return rayapp.train(make_project(tmp_path_factory.mktemp("reference")), LONG, local=True).folder


@pytest.fixture
def pace(tmp_path):
    return Pace(tmp_path / "pace")


def paced(pace, *arguments, verb="train", **variables):
    return started(sys.executable, "-m", "benchmarks.paced", pace.path, verb, *arguments, **variables)


def starts(process):
    """The workers and the first step of each attempt."""
    found = re.findall(r"(\d) CPU workers?,.*?(?:from step (\d+))?$", process.output(), re.MULTILINE)
    return [(int(workers), int(step or 0)) for workers, step in found]


def test_three_workers_then_two_then_three_then_a_preemption(nodes, reference, recipe, tmp_path, pace):
    run = tmp_path / "runs/tiny"
    nodes.add()
    pace.set(SLOW, after=14)
    with paced(pace, recipe, *LONG, "cluster.workers=[2, 3]", **nodes.variables) as job:
        job.wait_for("step 1/")
        wait_for(lambda: len(metrics(run)) > 14)
        nodes.kill(nodes.workers[0])
        job.wait_for("2 CPU workers")
        nodes.add()
        job.wait_for("3 CPU workers", 2)
        wait_for(lambda: metrics(run)[-1]["workers"] == 3)
        nodes.give_notice(nodes.workers[0])
        job.wait_for("2 CPU workers", 2)
        nodes.kill(nodes.workers[0])
        pace.set(0)
        assert job.wait(180) == 0, job.output()
        shown, attempts = job.output(), starts(job)

    assert_same_steps(run, reference)
    assert [count for (count,), _ in itertools.groupby(metrics(run, "workers"))] == [3, 2, 3, 2]
    assert (shown.count("Lost the node"), shown.count("The workers failed")) == (1, 0), shown
    assert re.search(r"rank 0 on 1 core, rank 1 on 1 core, rank 2 on 1 core", shown)
    # Growth and the notice each saved the very step at which they stopped, so none was taken twice.
    assert attempts[1][1] % 10 == 0
    logged = b"".join(file.read_bytes() for file in run.glob("tensorboard/*") if not file.name.endswith(".0"))
    assert logged.count(b"train/loss") == 200 - attempts[1][1]


def test_divided_layers_go_on_in_whole_groups_after_a_node_is_killed(nodes, recipe, tmp_path, pace):
    model = MIXTRAL | {"num_key_value_heads": 2}
    same = ["train.steps=50", "train.learning_rate=1e-3", f"model.architecture={json.dumps(model)}"]
    layout = [
        "cluster.workers=[2, 4]",
        "cluster.parallelism=fsdp",
        "cluster.tensor_parallel=2",
        "cluster.expert_parallel=2",
    ]
    run, doomed = tmp_path / "runs/tiny", nodes.add(num_cpus=2)
    nodes.add(num_cpus=2)
    pace.set(SLOW, after=14)
    with paced(pace, recipe, *same, *layout, **nodes.variables) as job:
        job.wait_for("step 1/")
        wait_for(lambda: len(metrics(run)) > 14)
        nodes.kill(doomed)
        job.wait_for("2 CPU workers")
        pace.set(0)
        assert job.wait(180) == 0, job.output()
    # The two nodes of one CPU each could not hold a tensor group.
    assert [count for (count,), _ in itertools.groupby(metrics(run, "workers"))] == [4, 2]
    assert_same_steps(run, rayapp.train(recipe, [*same, "name=alone"], local=True).folder)


def test_a_worker_that_holds_the_gil_and_a_frozen_one_are_replaced(nodes, unbroken, recipe, tmp_path, pace):
    pace.set(HELD)
    arguments = [recipe, f"tokenizer={unbroken.folder}", "cluster.workers=2", "cluster.hang_seconds=5"]
    with paced(pace, *arguments, **nodes.variables) as job:
        job.wait_for("step 1/")
        pace.set(HELD, after=5)
        wait_for(lambda: pace.has_paused_at(6))
        pace.hang((stuck := nodes.trainer(nodes.workers[0])).pid, holding_gil=True)
        pace.set(HELD, after=9)
        wait_for(lambda: pace.has_paused_at(10))
        (frozen := nodes.trainer(nodes.workers[1])).suspend()
        pace.set(0)
        assert job.wait(180) == 0, job.output()
        shown = job.output()
    assert re.search(r"Worker \d on .* hangs .* native code .* in hang_if_told \(paced.py", shown), shown
    assert f"a signal has stopped its process {frozen.pid} in " in shown
    assert not (stuck.is_running() or frozen.is_running())
    assert_same_steps(tmp_path / "runs/tiny", unbroken.folder)


def test_a_node_killed_while_it_tokenizes(nodes, reference, recipe, tmp_path):
    overrides = [f"tokenizer={reference}"]
    for number in range(40):
        (tmp_path / f"{number}.jsonl").write_text(jsonl(sentences(4000, seed=10 + number)), "utf-8")
        overrides.append(f"data.sources.extra{number}={tmp_path}/{number}.jsonl")
    tokens = tmp_path / "runs/tokens"
    with started(sys.executable, "-m", "rayapp", "prepare", recipe, *overrides, **nodes.variables) as job:
        wait_for(lambda: len(list(tokens.glob("*.shard"))) > 4 or job.poll() is not None)
        nodes.kill(nodes.workers[0])
        assert len(list(tokens.glob("*.shard"))) < 42
        assert job.wait(180) == 0, job.output()
    rayapp.prepare(recipe, [*overrides, f"storage={tmp_path}/calm"], local=True)
    shards = [
        {one.name: one.read_bytes() for one in tmp_path.glob(f"{name}/tokens/*.shard")}
        for name in ("runs", "calm")
    ]
    assert shards[0] == shards[1]


def test_fsdp_on_s3_through_an_outage_a_signal_and_a_kill(nodes, s3, reference, recipe, tmp_path, pace):
    bucket = s3.new_bucket()
    for name in ("a.jsonl", "b.txt"):
        storage.write_bytes(f"{bucket}/input/{name}", (tmp_path / name).read_bytes())
    recipe.write_text(
        recipe.read_text()
        .replace(f"{tmp_path}/runs", f"{bucket}/runs")
        .replace(str(tmp_path), f"{bucket}/input")
    )
    arguments = [recipe, *LONG, "train.keep_checkpoints=2", "cluster.parallelism=fsdp", "cluster.workers=2"]
    run, variables = f"{bucket}/runs/tiny", nodes.variables | s3.variables | {"HF_TOKEN": "hf_not-to-be-seen"}

    def saved(step):
        names = storage.list_names(f"{run}/checkpoints")
        return any(
            int(name.split("-")[1]) >= step and storage.exists(f"{run}/checkpoints/{name}/checkpoint.json")
            for name in names
        )

    pace.set(HELD)
    with paced(pace, *arguments, **variables) as job:
        job.wait_for("step 1/")
        with s3.down():
            pace.set(HELD, after=10)
            wait_for(lambda: pace.has_paused_at(11))  # The checkpoint of step 10 is being written.
        pace.set(SLOW, after=20)
        wait_for(lambda: saved(20) or job.poll() is not None)
        assert len(starts(job)) == 1, job.output()
        nodes.trainer(nodes.workers[1]).send_signal(signal.SIGTERM)
        job.wait_for("got SIGTERM")
        job.wait_for("2 CPU workers", 2)
        job.kill()
        shown, (_, (_, stopped_at)) = job.output(), starts(job)
    assert "failed" not in shown
    assert stopped_at >= 20

    pace.set(0)
    with paced(pace, *arguments, "cluster.workers=1", "cluster.parallelism=ddp", **variables) as job:
        assert job.wait(240) == 0, job.output()
        assert starts(job)[0][1] >= stopped_at
        shown += job.output()
    fs, path = storage.filesystem(run)
    fs.get(path, str(tmp_path / "copy"), recursive=True)
    assert_same_steps(tmp_path / "copy", reference)
    assert [name[:13] for name in storage.list_names(f"{run}/checkpoints")] == [
        "step-00000190",
        "step-00000200",
    ]
    assert (tmp_path / "copy/model/model.safetensors").exists()

    files = [
        file
        for folder in (tmp_path / "copy", Path(nodes.logs))
        for file in folder.rglob("*")
        if file.is_file()
    ]
    for secret in (variables["AWS_SECRET_ACCESS_KEY"], variables["HF_TOKEN"]):
        assert secret not in shown
        assert not [file for file in files if secret.encode() in file.read_bytes()]


def test_two_worker_trials_across_nodes(nodes, reference, recipe, tmp_path, pace):
    pace.set(SLOW, after=31, exempt="trial-001")  # The first rung.
    arguments = [
        recipe,
        *LONG,
        f"tokenizer={reference}",
        "cluster.workers=2",
        rates(1e-7, 1e-6, 1e-3, 1e20, 1e30),
    ]
    with paced(pace, *arguments, verb="sweep", **nodes.variables) as job:
        assert job.wait(300) == 0, job.output()
    folder = tmp_path / "runs/tiny"
    # Each needs both nodes: the second has the first's processes, and the fourth a new group.
    rows = trial_rows(folder)
    assert [row["status"] for row in rows] == ["completed", "stopped", "diverged", "stopped", "diverged"]
    assert 30 < int(rows[1]["steps"]) < 200
    firsts = [metrics(folder / "trials" / row["trial"], "loss", "batch_hash")[0] for row in rows]
    assert len(set(firsts)) == 1
    assert_same_steps(folder / "trials/trial-001", reference)
    assert set(metrics(folder / "trials/trial-001", "workers")) == {(2,)}


def test_a_sweep_outlives_sigkill_a_notice_and_a_lost_node(nodes, reference, recipe, tmp_path, pace):
    folder = tmp_path / "runs/tiny"
    arguments = [recipe, *LONG, f"tokenizer={reference}", rates(1e-8, 1e-7, 1e-3, 1e20, 1e30)]
    variables = nodes.variables | {"AWS_SECRET_ACCESS_KEY": "not-to-be-seen"}
    pace.set(SLOW, after=50)

    def saved(step):
        return any(folder.glob(f"trials/trial-001/checkpoints/step-{step:08d}-*/checkpoint.json"))

    with paced(pace, *arguments, "sweep.concurrency=1", verb="sweep", **variables) as job:
        wait_for(lambda: saved(50) or job.poll() is not None)  # Past the first rung.
        job.kill()
    pace.set(SLOW)
    with paced(pace, *arguments, verb="sweep", **variables) as job:
        job.wait_for("trial-001 started")
        job.wait_for("trial-002 started")
        nodes.add()
        nodes.give_notice(nodes.workers[0])
        job.wait_for("paused")
        nodes.kill(nodes.workers[1])
        nodes.kill(nodes.workers[0])  # As the notice said.
        pace.set(0)
        assert job.wait(240) == 0, job.output()
        shown = job.output()

    assert int(re.search(r"trial-001 started.*from step (\d+)", shown)[1]) >= 50
    assert shown.count("paused") == 2, shown
    ended = {float(row["train.learning_rate"]): (row["status"], row["steps"]) for row in trial_rows(folder)}
    # Only the rung that the killed job recorded can have stopped the first of these.
    assert [ended[rate] for rate in (1e-8, 1e-7, 1e-3)] == [
        ("stopped", "31"),
        ("stopped", "31"),
        ("completed", "200"),
    ]
    assert_same_steps(folder / "trials/trial-001", reference)
    logs = [file for file in Path(nodes.logs).rglob("*") if file.is_file()]
    assert not [file for file in logs if b"not-to-be-seen" in file.read_bytes()]


ONE_UNFIT_NODE = """
import sys
from rayapp.pipeline import fitting, trials
from rayapp.cli import main
from rayapp.errors import UnfitNode

def fit(*arguments, unfit=sys.argv.pop(1)):
    import ray
    if ray.get_runtime_context().get_node_id() == unfit:
        raise UnfitNode("It has no mount.")
    return fitting.fit(*arguments)

trials.fit = fit
main()
"""


def test_a_sweep_leaves_out_an_unfit_node(nodes, reference, recipe, tmp_path):
    arguments = [
        recipe,
        f"tokenizer={reference}",
        "cluster.max_failures=1",
        "sweep.scheduler=none",
        rates(1e-3, 1e-2),
    ]
    done = python("-c", ONE_UNFIT_NODE, nodes.workers[0].node_id, "sweep", *arguments, **nodes.variables)
    assert (done.stdout.count("Leaving out the node"), done.stderr) == (1, ""), done.stdout
    assert [row["status"] for row in trial_rows(tmp_path / "runs/tiny")] == ["completed"] * 2


def test_a_storage_that_other_nodes_do_not_see(nodes, recipe):
    done = cli("train", recipe, "storage=memory://runs", **nodes.variables | UNFORKED)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "the storage is not shared" in done.stderr


ON_TWO_GPUS = """
import json, os, sys, threading
from rayapp.cluster import connect
from rayapp.recipe.cluster import Cluster

def tell(worker):
    index = int(worker.device.removeprefix("cuda:"))
    worker.post([os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index], os.environ.get("HF_TOKEN")])
    worker.broadcast(None)
    return True

events = []
with connect(sys.argv[1], False, print, Cluster(workers=2), runs=1) as cluster:
    cluster.fit(tell, events.append, threading.Event())
print(json.dumps(events))
"""
MOCK_NVML = """
import types, pynvml
used = [70 << 30, 5 << 20, 30 << 30, 1 << 20, 0]
pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
pynvml.nvmlDeviceGetCount = lambda: len(used)
pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
pynvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
pynvml.nvmlDeviceGetMemoryInfo = lambda index: types.SimpleNamespace(used=used[index])
"""


def devices_and_tokens(done):
    assert done.returncode == 0, done.stderr
    events = json.loads(done.stdout)
    (mapping,) = (event for event in events if isinstance(event, str))
    told = sorted(event for event in events if isinstance(event, list))
    assert sorted(re.findall(r"rank \d on GPU (\d)", mapping)) == [device for device, _ in told]
    return told


def test_each_worker_gets_a_gpu_of_its_own_and_the_drivers_token(nodes, tmp_path):
    gpu_node = nodes.add(num_gpus=2, num_cpus=0)
    done = python("-c", ON_TWO_GPUS, tmp_path / "logs", HF_TOKEN="hf_x", **nodes.variables)
    nodes.kill(gpu_node)
    assert devices_and_tokens(done) == [["0", "hf_x"], ["1", "hf_x"]]


def test_an_embedded_ray_takes_the_least_used_visible_gpus(tmp_path):
    """Its workers are not forked, as Ray reads CUDA_VISIBLE_DEVICES when it is imported."""
    done = python("-c", MOCK_NVML + ON_TWO_GPUS, tmp_path / "logs", CUDA_VISIBLE_DEVICES="0,1,2,3")
    assert [device for device, _ in devices_and_tokens(done)] == ["1", "3"]


CURATING = """
import os, sys, time
from pathlib import Path
import rayapp
from rayapp.data.curate import duplicates, groups
from rayapp.data.read import pieces

recipe, folder = sys.argv[1], Path(sys.argv[2])
pieces.PIECE_BYTES, groups._KEYS_IN_A_GROUP = 40_000, 1500

def held(task):
    (folder / f"comparing-{os.getpid()}").touch()
    while not (folder / "go").exists():
        time.sleep(0.05)
    import rayapp.data.curate.duplicates as own
    own.compare_partition(task)

duplicates.compare_partition = held
rayapp.curate(recipe, output=folder / "on-ray")
"""


def test_a_node_killed_during_deduplication_changes_nothing(nodes, tmp_path):
    texts = [crawls.page(number % 130) + " More." * (number // 130) for number in range(300)]
    recipe = crawls.recipe_of(tmp_path, texts, {"deduplicate": "near"}, filters=["gopher"])
    (tmp_path / "crawl.yaml").write_text(json.dumps(recipe))
    with started(sys.executable, "-c", CURATING, tmp_path / "crawl.yaml", tmp_path, **nodes.variables) as job:
        wait_for(lambda: len(list(tmp_path.glob("comparing-*"))) == 2)
        nodes.kill(nodes.workers[0])
        (tmp_path / "go").touch()
        assert job.wait(180) == 0, job.output()
    kept, dropped = crawls.curated(tmp_path, recipe, {"storage": str(tmp_path / "alone")})
    assert 130 <= len(kept) < 135
    assert [crawls.written(tmp_path / "on-ray" / one / "web") for one in ("kept", "dropped")] == [
        kept,
        dropped,
    ]

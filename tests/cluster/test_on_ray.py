"""Whole commands on real Ray: one shared `ray start` cluster, and an embedded one."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import yaml

import rayapp
from rayapp import languages
from rayapp.cli.commands import app
from rayapp.runs.folder import RunFolder
from rayapp.runs.step_scores import latest_scores
from tests import tables
from tests.chats import chat_recipe, pairs, write_records
from tests.helpers import (
    LLAMA,
    ROOT,
    assert_same_steps,
    cli,
    curve,
    environment,
    jsonl,
    make_project,
    metrics,
    python,
    rates,
    sentences,
    trial_rows,
    wait_for,
)
from tests.languages.corpora import study_recipe
from tests.megatrons import random_documents, write_corpus
from tests.processes import FORKED, UNFORKED, ray_head, started
from tests.squads import paragraphs, write_squad
from tests.tasks import write_tasks

pytestmark = pytest.mark.ray
FIFTY_STEPS = ["train.steps=50", "train.checkpoint_every=25", "train.learning_rate=1e-3"]


@pytest.fixture(scope="module")
def head(forking):
    # `check` would compile on each worker, for a minute. tests/diagnostics covers that.
    with ray_head("--num-cpus=3", "--num-gpus=0", TORCHDYNAMO_DISABLE="1", **forking) as variables:
        yield variables


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return rayapp.train(make_project(tmp_path_factory.mktemp("reference")), FIFTY_STEPS, local=True).folder


def assert_same_run(folder, reference, workers):
    assert_same_steps(folder, reference)
    assert set(metrics(folder, "workers")) == {(workers,)}


def submit(head, folder, *arguments):
    command = ["ray", "job", "submit", "--working-dir", ".", "--", "python"]
    variables = environment(**head | {"RAY_ADDRESS": head["DASHBOARD"]})
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_submitted_job_matches_a_local_run_and_outlives_its_folder(head, reference, tmp_path):
    recipe = make_project(tmp_path)
    recipe.write_text(recipe.read_text().replace(f"{tmp_path}/", ""))
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    done = submit(head, tmp_path, "jobs/pretrain.py", "tiny.yaml", "cluster.workers=3", *FIFTY_STEPS)
    run = Path(head["HOME"], "rayapp-jobs/runs", "tiny")
    assert f"Run folder: {run}" in done.stdout
    assert "step 50/50  loss" in done.stdout
    assert_same_run(run, reference, 3)
    assert (run / "model/model.safetensors").exists()


def test_a_submitted_check_tries_the_workers_and_their_network(head, tmp_path):
    done = submit(head, tmp_path, "-m", "rayapp", "check", "cluster.workers=2")
    assert "All-reduce over 2 workers" in done.stdout and "No node is slow or wrong." in done.stdout


def test_a_submitted_sweep_trains_its_winner(head, reference, tmp_path):
    recipe = make_project(tmp_path)
    recipe.write_text(recipe.read_text().replace(f"{tmp_path}/", ""))
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    sweep = [
        "name=swept",
        "train.steps=50",
        "sweep.steps=20",
        "sweep.concurrency=2",
        rates(1e-6, 1e-3, 1e20, 1e30),
    ]
    done = submit(head, tmp_path, "jobs/sweep_lr.py", "tiny.yaml", *sweep)
    assert "Up to 2 trials at a time, on one worker with 1 core." in done.stdout
    runs = Path(head["HOME"], "rayapp-jobs/runs")
    statuses = {float(row["train.learning_rate"]): row["status"] for row in trial_rows(runs / "swept")}
    assert [statuses[rate] for rate in (1e-3, 1e20, 1e30)] == ["completed", "diverged", "diverged"]
    assert_same_steps(runs / "swept-best", reference)
    assert "trial-001" in (runs / "swept-best/report.html").read_text("utf-8")


def test_a_submitted_job_aligns_on_two_workers_as_on_one(head, chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "jobs", "jobs")
    for objective in ("sft", "dpo"):
        recipe = chat_recipe(tmp_path, chat_model, write_records("pairs.jsonl", pairs(40)), objective)
        recipe["data"]["split"], recipe["model"]["lora"] = "8,2", True
        del recipe["storage"]
        Path(f"{objective}.yaml").write_text(yaml.safe_dump(recipe))
    done = submit(head, tmp_path, "jobs/align.py", "sft.yaml", "dpo.yaml", "cluster.workers=2")
    assert "of held-out pairs have moved" in done.stdout and "after DPO: " in done.stdout
    rayapp.train("sft.yaml", local=True)
    alone = rayapp.train("dpo.yaml", ["model.pretrained=runs/sft"], local=True).folder
    assert_same_run(Path(head["HOME"], "rayapp-jobs/runs/dpo"), alone, 2)


def test_a_submitted_job_scores_as_one_process_does(head, chat_model, tmp_path):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    squad = write_squad(tmp_path / "squad.json", paragraphs(20))
    done = submit(
        head, tmp_path, "jobs/quantize_and_score.py", chat_model, "--output=out", "--squad=squad.json"
    )
    assert "f1: float" in done.stdout
    output = Path(head["HOME"], "rayapp-jobs/out")
    (alone,) = rayapp.eval_squad(output / "model", squad, local=True)
    assert json.loads((output / "squad/2-model/predictions.json").read_text()) == alone.predictions


def test_three_workers_train_a_table_model_to_the_statistics_of_one(head, tmp_path):
    """Each epoch ends with a batch of two rows, which leaves one worker without any."""
    config = tables.EVERY_TYPE | {"trainer": {"epochs": 3, "batch_size": 41, "learning_rate": 0.01}}
    alone = tables.trained(tmp_path, config, "-sspi")
    config |= {"backend": {"type": "ray", "trainer": {"num_workers": 3}}}
    done = cli("ludwig", "experiment", "-cs", json.dumps(config), "--dataset=data.csv", cwd=tmp_path, **head)
    assert done.returncode == 0 and "3 CPU workers" in done.stdout, done.stderr
    run = tmp_path / "results/experiment_run"
    found, expected = (tables.numbers_in(list(tables.statistics(one))) for one in (run, alone))
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    pandas.testing.assert_frame_equal(tables.predictions(run), tables.predictions(alone), atol=1e-3)

    # One worker goes on from the checkpoint of three.
    config["trainer"] |= {"epochs": 4}
    tables.trained(tmp_path, config, "-b", "local", "-mrp", run)
    assert len(tables.statistics(run)[0]["test"]["combined"]["loss"]) == 4


def test_hyperopt_on_tune_finds_what_one_process_finds(head, tmp_path):
    search = {"parameters": {"trainer.learning_rate": {"space": "grid_search", "values": [1e-3, 0.03, 0.01]}}}
    config = tables.SIMPLE | {"hyperopt": search}
    alone = tables.trained(tmp_path, config, "-sspi", verb="hyperopt")
    done = cli(
        "ludwig",
        "hyperopt",
        "-cs",
        json.dumps(config),
        "--dataset=data.csv",
        "-b",
        "ray",
        cwd=tmp_path,
        **head,
    )
    assert done.returncode == 0 and "Up to 3 trials at a time" in done.stdout, done.stderr
    found, expected = (
        tables.numbers_in(tables.stored(one, "hyperopt_statistics"))
        for one in (tmp_path / "results/hyperopt", alone)
    )
    assert found == pytest.approx(expected, abs=1e-5)


def test_two_workers_measure_the_perplexity_of_one(head, chat_model, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(sentences(400)))
    flags = ["-s", tmp_path / "a.txt", "--sequence-length=32", "--workers=2", "--output", tmp_path]
    done = cli("eval", "perplexity", chat_model, *flags, **head)
    assert done.returncode == 0, done.stderr
    (alone,) = rayapp.eval_perplexity(chat_model, tmp_path / "a.txt", sequence_length=32, local=True)
    assert json.loads((tmp_path / "scores.json").read_text())["loss"] == pytest.approx(
        alone.scores["loss"], abs=1e-6
    )


def test_a_spare_core_scores_a_checkpoint_on_data_in_the_working_folder(head, recipe, tmp_path):
    data = write_tasks(tmp_path / "tasks")
    scoring = ["evaluate.tasks={names: mmlu_anatomy, data: tasks}", "evaluate.every=8"]
    done = cli("train", recipe, "cluster.workers=2", *scoring, cwd=tmp_path, **head)
    assert done.returncode == 0, done.stderr
    run = str(tmp_path / "runs/tiny")
    alone = rayapp.eval_tasks([f"{run}@8", run], "mmlu_anatomy", data=data, local=True)
    found = [one.scores["mmlu_anatomy/answer_bits_per_byte"] for one in latest_scores(RunFolder.at(run))]
    assert found == pytest.approx([one.scores["mmlu_anatomy"]["answer_bits_per_byte"] for one in alone])


def test_generate_resumes_after_sigkill_and_two_workers_write_what_one_process_does(
    head, chat_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge.py").write_text(
        "import os, time\n\n\ndef score(completion, record):\n"
        f"    while record['answer'] == '7' and not os.path.exists('{tmp_path}/go'):\n"
        "        time.sleep(0.05)\n    return len(completion)\n"
    )
    records = [
        one | {"meta": "-" * 650_000} for one in pairs(8)
    ]  # Two pieces, which are read on the cluster.
    common = ["generate", chat_model, "-i", write_records(tmp_path / "in.jsonl", records), "-n2"]
    common += ["--max-new-tokens=5", "--reward=judge:score"]
    on_ray, folder = [*common, "--batch-size=2", "--workers=2", "-o", "ray"], tmp_path / "ray"
    with started(sys.executable, "-m", "rayapp", *on_ray, **head) as process:
        wait_for(lambda: any(folder.glob("*.jsonl")) or process.poll() is not None)
        assert process.poll() is None, process.output()
        process.kill()
    (tmp_path / "go").touch()
    finished = {file: file.stat().st_mtime_ns for file in folder.glob("*.jsonl")}
    assert 0 < len(finished) < 8
    for arguments in on_ray, [*common, "--local", "-o", "local"]:
        done = cli(*arguments, cwd=tmp_path, **head)
        assert done.returncode == 0, done.stderr
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    found, alone = (
        b"".join(map(Path.read_bytes, sorted(tmp_path.glob(f"{one}/*.jsonl")))) for one in ("ray", "local")
    )
    assert found.count(b"\n") == 8 and found.splitlines() == alone.splitlines()


def test_workers_import_a_reward_from_the_working_folder(head, chat_model, tmp_path):
    (tmp_path / "own.py").write_text("def brevity(completion, record):\n    return -len(completion) / 10\n")
    recipe = chat_recipe(tmp_path, chat_model, pairs(8), "grpo")
    recipe["train"]["grpo"]["rewards"] = {"short": {"function": "own:brevity"}}
    (tmp_path / "grpo.yaml").write_text(yaml.safe_dump(recipe))
    done = cli("train", "grpo.yaml", "cluster.workers=1", cwd=tmp_path, **head)
    assert done.returncode == 0, done.stderr
    assert all(line["reward/short"] < 0 for line in metrics(tmp_path / "runs/grpo"))


def test_workers_import_a_loss_and_an_evaluator_from_the_working_folder(
    head, chat_model, tmp_path, monkeypatch
):
    evaluator = "ray_score = rayapp.evaluator(lambda m, e, _: [{'p': m.log_probs(['the'], [x['chosen']])[0]} for x in e])\n"
    (tmp_path / "ray_own.py").write_text((ROOT / "jobs/my_losses.py").read_text() + evaluator)
    write_records(tmp_path / "quiz.jsonl", [{"chosen": f" cat {n}"} for n in range(5)])
    recipe = chat_recipe(tmp_path, chat_model, pairs(8), "dpo") | {"name": "own"}
    recipe["train"] |= {"objective": "ray_own:simpo", "steps": 2}
    recipe["evaluate"] = {
        "custom": {"quiz": {"function": "ray_own:ray_score", "path": "quiz.jsonl", "batch_size": 2}}
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(recipe))
    done = cli("train", "own.yaml", "cluster.workers=2", cwd=tmp_path, **head)
    assert done.returncode == 0, done.stderr
    monkeypatch.chdir(tmp_path)
    on_ray, local = (rayapp.train("own.yaml", {"name": name}, local=True) for name in ("own", "local"))
    assert set(metrics(on_ray.folder, "workers")) == {(2,)}
    assert_same_steps(on_ray.folder, local.folder)
    assert on_ray.scores["quiz"][0].scores == pytest.approx(local.scores["quiz"][0].scores, abs=1e-3)


def test_colossal_parts_are_the_same_on_ray(head, chat_model, tmp_path, monkeypatch):
    for name in "abc":
        write_records(tmp_path / f"{name}.jsonl", pairs(30, seed=ord(name)))
    flags = (
        "--type=preference",
        "--data_input_dirs",
        tmp_path,
        "--tokenizer_dir",
        chat_model,
        "--num_samples=4",
    )
    for place in ("ray", "local"):
        (tmp_path / place).mkdir()
    done = cli("colossal", "prepare", *flags, cwd=tmp_path / "ray", **head)
    assert done.returncode == 0, done.stderr
    monkeypatch.chdir(tmp_path / "local")
    app(["colossal", "prepare", *map(str, flags), "--local"], standalone_mode=False)
    parts = [
        [file.read_bytes() for file in sorted(tmp_path.glob(f"{place}/jsonl_output/*"))]
        for place in ("ray", "local")
    ]
    assert len(parts[0]) == 10 and parts[0] == parts[1]


def test_a_run_in_megatrons_order_goes_on_as_a_job_on_two_workers(head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_corpus(name, random_documents(60, ord(name)))
    data = {"order": "megatron", "sources": "1 a 2 b", "sequence_length": 16, "reset_attention_mask": True}
    train = {"steps": 12, "batch_size": 5, "precision": "float32", "checkpoint_every": 6}
    recipe = {"tokenizer": "null:99", "model": {"architecture": LLAMA}, "data": data, "train": train}
    Path("blend.yaml").write_text(yaml.safe_dump(recipe))
    whole, runs = rayapp.train("blend.yaml", local=True).folder, Path(head["HOME"], "rayapp-jobs/runs")
    shutil.copytree(
        "runs", runs, dirs_exist_ok=True, ignore=shutil.ignore_patterns("step-*12-*", "summary.json")
    )
    assert (
        "from step 6"
        in submit(head, tmp_path, "-m", "rayapp", "train", "blend.yaml", "cluster.workers=2").stdout
    )
    assert_same_steps(runs / "blend", whole)


def test_a_submitted_study_gives_the_curves_of_one_process(head, tmp_path):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    recipe = study_recipe(tmp_path)
    recipe["study"] = {
        "languages": ["shuffle_nondeterministic"],
        "seeds": [0, 1],
        "test": str(tmp_path / "test"),
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(recipe))
    done = submit(head, tmp_path, "jobs/impossible_languages.py", "study.yaml")
    assert "shuffle_nondeterministic" in done.stdout.partition("best first")[2]
    (alone,) = languages.study(recipe, {"storage": str(tmp_path / "alone")}, local=True).curves
    means = [
        float(line.split(",")[6])
        for line in (tmp_path / "runs/study/curves.csv").read_text().splitlines()[1:]
    ]
    assert means == pytest.approx(alone.mean, rel=1e-4)


def test_sigkill_while_ray_tokenizes_then_one_worker(head, reference, recipe, tmp_path):
    tokens, overrides = (
        tmp_path / "runs/tokens",
        [*FIFTY_STEPS, f"tokenizer={reference}", "cluster.workers=1", "train.eval_rows=1"],
    )
    for number in range(60):  # Unused, but each is a task.
        (tmp_path / f"{number}.jsonl").write_text(jsonl(sentences(500, seed=10 + number)), "utf-8")
        overrides.append(f"data.sources.extra{number}={{path: {tmp_path}/{number}.jsonl, weight: 0}}")
    with started(sys.executable, "-m", "rayapp", "train", recipe, *overrides, **head) as process:
        wait_for(lambda: any(tokens.glob("*.shard")) or process.poll() is not None)
        process.kill()
    finished = {shard: shard.stat().st_mtime_ns for shard in tokens.glob("*.shard")}
    assert 0 < len(finished) < 62, process.output()
    done = cli("train", recipe, *overrides, **head)
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "runs/tiny", reference, 1)
    assert finished == {shard: shard.stat().st_mtime_ns for shard in finished}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.workers=4", "4 workers need a CPU each, but the cluster has 3"),
        ("data.sources.a.path=bad.jsonl", "bad.jsonl:41: not valid JSON"),
        ("train.learning_rate=1e30", "training diverged"),
    ],
)
def test_a_mistake_found_on_the_cluster_is_one_line(head, reference, recipe, tmp_path, override, message):
    (tmp_path / "bad.jsonl").write_text(jsonl(sentences(40)) + "{oops\n", "utf-8")
    done = cli("train", recipe, f"tokenizer={reference}", override, cwd=tmp_path, **head | UNFORKED)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


def test_a_stream_keeps_its_order_across_windows_with_no_cpu_free(head):
    program = """
import ray
from rayapp.cluster.ray_data import stream_windows
ray.init(log_to_driver=False)
ray.get(ray.util.placement_group([{"CPU": 3}]).ready())
print([step for steps in stream_windows(list, range(5, 150), 2) for step in steps])
"""
    done = python("-c", program, **head | FORKED)
    assert str(list(range(5, 150))) in done.stdout, done.stderr


def test_ctrl_c_on_an_embedded_ray_saves_and_leaves_no_process(recipe, tmp_path):
    run, steady = tmp_path / "runs/tiny", ["train.warmup_steps=0", "train.final_learning_rate_fraction=1"]
    with started(sys.executable, "-m", "rayapp", "train", recipe, "train.steps=1e6", *steady) as process:
        wait_for(lambda: "step 1/" in process.output() or process.poll() is not None)
        assert any("raylet" in member.name() for member in process.family()), process.output()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130, process.output()
        wait_for(lambda: not process.family(), seconds=15)
        shown = process.output()
    taken = len(metrics(run))
    assert f"Stopped after step {taken}" in shown
    # How many steps and checkpoints come before the stop depends on the machine.
    assert len([line for line in shown.splitlines() if not line.startswith(("step ", "Saved "))]) < 11, shown
    assert "Started a local Ray instance" in (run / "logs/ray.log").read_text("utf-8")

    longer = [*steady, f"train.steps={taken + 5}"]
    rayapp.train(recipe, longer, local=True)
    unbroken = rayapp.train(recipe, [*longer, "name=unbroken"], local=True).folder
    assert metrics(run, "batch_hash") == metrics(unbroken, "batch_hash")
    assert curve(run)[-1][1] == pytest.approx(curve(unbroken)[-1][1], abs=1e-4)


def test_no_thread_waits_in_ray_after_a_group_is_given_up(head):
    """It would crash the driver once that connects again, as it does to rebuild a shard."""
    program = """
import sys, tempfile, threading, time, traceback
from rayapp import UserError
from rayapp.cluster import connect

def interrupt(event):
    if event == "began":
        raise UserError("given up")

def waiting():
    frames = sys._current_frames().values()
    return sum("/ray/train/" in one.filename or "ray_train" in one.filename for top in frames for one in traceback.extract_stack(top))

try:
    with connect(tempfile.mkdtemp(), False, print, runs=1) as cluster:
        try:
            cluster.fit(lambda worker: worker.post("began") or time.sleep(600), interrupt, threading.Event())
        finally:
            before = waiting()
except UserError:
    print("waiting:", before > 0, waiting())
"""
    done = python("-c", program, **head | FORKED)
    assert "waiting: True 0" in done.stdout, done.stdout + done.stderr

"""Ray's real autoscaler on its local provider, and the files that describe clusters."""

import copy
import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import psutil
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config

from rayapp.cluster.placement import resource_limits
from rayapp.recipe import load_recipe
from tests.helpers import ROOT, assert_same_steps, metrics, rates, wait_for
from tests.processes import free_port, ray_head, started

LOCAL_CLUSTER = {
    "cluster_name": "local",
    "max_workers": 3,
    "idle_timeout_minutes": 0.1,
    "upscaling_speed": 4,
    "provider": {
        "type": "external",  # By its own name, this provider would need a file that Ray's wheel lacks.
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2},
        "gpu": {"resources": {"GPU": 1, "CPU": 0}, "node_config": {}, "min_workers": 0, "max_workers": 1},
    },
    "cluster_synced_files": [],
    "file_mounts_sync_continuously": False,
    **{key: {} for key in ("auth", "docker", "file_mounts")},
    **{
        f"{kind}_commands": []
        for kind in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        )
    },
}


@pytest.mark.ray
def test_a_job_scales_a_cluster_up_from_zero_and_lets_it_go(forking, recipe, tmp_path, unbroken):
    port = free_port()
    provider = LOCAL_CLUSTER["provider"] | {"gcs_address": f"127.0.0.1:{port}"}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(LOCAL_CLUSTER | {"provider": provider}))
    options = ["--num-cpus=0", "--num-gpus=0", f"--autoscaling-config={tmp_path}/cluster.yaml"]
    variables = forking | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    variables |= dict.fromkeys(
        ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID
    )
    with ray_head(*options, port=port, AUTOSCALER_UPDATE_INTERVAL_S="1", **variables) as head:

        def processes():
            return [
                one
                for one in psutil.process_iter(["name", "cmdline"])
                if head["HOME"] in str(one.info["cmdline"])
            ]

        def nodes():
            return sum(one.info["name"] == "raylet" for one in processes())

        def submitted(*overrides, verb="train"):
            command = ["ray", "job", "submit", "--address", head["DASHBOARD"], "--", "python", "-m", "rayapp"]
            return started(*command, verb, recipe, *overrides, HOME=head["HOME"], **forking)

        def output_of(*overrides, verb="train"):
            with submitted(*overrides, verb=verb) as job:
                job.wait(400)
                return job.output()

        assert nodes() == 1
        (autoscaler,) = (one for one in processes() if {options[-1], "-u"} <= set(one.info["cmdline"]))
        autoscaler.suspend()  # A job says what it waits for only after some seconds.
        with submitted("cluster.workers=[2, 8]", "cluster.accelerator=cpu") as job:
            job.wait_for("Its autoscaler has been asked for")
            autoscaler.resume()
            assert job.wait(400) == 0, job.output()
        assert_same_steps(tmp_path / "runs/tiny", unbroken.folder)
        assert set(metrics(tmp_path / "runs/tiny", "workers")) == {(2,)}
        # `auto` asks for the GPU, which is only a logical one.
        assert "rank 0 on GPU" in output_of("name=auto")
        swept = output_of("name=swept", "cluster.accelerator=cpu", rates(3e-3, 1e-6, 1e-7), verb="sweep")
        assert "Up to 2 trials at a time" in swept
        assert "train.learning_rate=0.003\n" in swept.partition("Best: ")[2], swept
        wait_for(lambda: nodes() == 1)


def test_cluster_yaml():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    )
    validate_config(prepare_config(copy.deepcopy(config)))
    assert resource_limits(config) == {"CPU": 256, "GPU": 32}
    assert resource_limits(config | {"max_workers": 3}) == {"CPU": 96, "GPU": 12}
    assert resource_limits(config | {"available_node_types": {"head": {}, "undescribed": {}}}) is None
    head = config["available_node_types"].pop(config["head_node_type"])
    assert "GPU" not in head["resources"]
    assert {node["min_workers"] for node in config["available_node_types"].values()} == {0}
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("file", ["cluster.yaml", "jobs/rayjob.yaml", "jobs/Dockerfile"])
def test_clusters_run_the_tested_ray(file):
    pinned = next(line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("ray=="))
    assert pinned.removeprefix("ray==") in (ROOT / file).read_text()


@pytest.mark.parametrize("name", ["ray", "transformers"])
def test_libraries_whose_private_parts_are_used_stay_at_the_tested_minor_version(name):
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    accepted = next(one.specifier for one in needs if one.name == name)
    tested = Version(re.search(f"^{name}==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1])
    assert [f"{tested.major}.{tested.minor + step}" in accepted for step in (-1, 0, 1)] == [
        False,
        True,
        False,
    ]


def test_the_rayjob_asks_kuberay_for_a_token():
    cluster = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}


def test_the_rayjob_names_a_recipe_that_its_cluster_can_hold():
    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    path, *overrides = shlex.split(job["entrypoint"])[4:]
    recipe = load_recipe(path.replace("/home/ray/rayapp", str(ROOT)), overrides)
    gpus = sum(
        group["maxReplicas"] * container["resources"]["limits"].get("nvidia.com/gpu", 0)
        for group in job["rayClusterSpec"]["workerGroupSpecs"]
        for container in group["template"]["spec"]["containers"]
    )
    assert recipe.cluster.most_workers == gpus


def test_a_spot_notice_becomes_a_drain(tmp_path):
    stand_ins = {
        "curl": f'echo >> {tmp_path}/calls; [[ "$*" == *api/token ]] || [ $(wc -l < {tmp_path}/calls) -gt 4 ]',
        "sleep": "true",
        "ray": 'echo "$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", ROOT / "jobs/spot_notice.sh"], env=variables, capture_output=True, text=True, timeout=30
    )
    assert done.stdout.startswith("drain-node --reason DRAIN_NODE_REASON_PREEMPTION")
    assert len((tmp_path / "calls").read_text()) == 6

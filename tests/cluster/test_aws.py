"""Ray's own launcher and autoscaler on our cluster files, against moto. Nothing is sent over SSH."""

import json
import runpy
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import boto3
import pytest
import requests
import yaml
from aiobotocore.client import AioBaseClient
from botocore.client import BaseClient
from moto.server import ThreadedMotoServer
from ray.autoscaler._private import commands, providers
from ray.autoscaler._private.aws import node_provider, utils
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.core.generated.instance_manager_pb2 import Instance

import rayapp
from rayapp import storage
from rayapp.cluster.placement import resource_limits
from tests.helpers import ROOT

REGION = "us-west-2"
# The calls of S3 that need a permission of another name.
S3_ACTIONS = {
    "HeadBucket": "ListBucket",
    "ListObjectsV2": "ListBucket",
    "HeadObject": "GetObject",
    "DeleteObjects": "DeleteObject",
    **dict.fromkeys(["CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"], "PutObject"),
}


def allowed(*policies):
    documents = [json.loads((ROOT / f"jobs/iam_{name}.json").read_text()) for name in policies]
    return {action for one in documents for statement in one["Statement"] for action in statement["Action"]}


def actions_of(calls):
    """With those that EC2 checks on the caller's behalf."""
    actions = set()
    for name, arguments in calls:
        implied = {
            "ec2:CreateTags": "TagSpecifications" in arguments,
            "iam:PassRole": "IamInstanceProfile" in arguments,
            "iam:CreateServiceLinkedRole": "InstanceMarketOptions" in arguments,
            "ssm:GetParameters": arguments.get("ImageId", "").startswith("resolve:ssm:"),
        }
        actions |= {name, *(action for action, needed in implied.items() if needed)}
    return actions


class Ssh:
    """In place of `subprocess`, for Ray's updater."""

    def __init__(self):
        self.commands = []

    def check_call(self, command, **_):
        self.commands.append(" ".join(command))

    def check_output(self, command, **_):
        self.check_call(command)
        answers = {"command -v docker": b"docker", "Config.Env": b'["HOME=/home/ray"]', "HOME": b"/home/ray"}
        return next((answer for words, answer in answers.items() if words in self.commands[-1]), b"")

    def lines(self, words):
        return [command for command in self.commands if words in command]


@pytest.fixture(scope="module")
def moto_address():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def aws(moto_address, monkeypatch, tmp_path):
    """An empty account with the instance profile. `calls` has what is asked of it from then on."""
    variables = {
        "AWS_ENDPOINT_URL": moto_address,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HOME": str(tmp_path),
        "RAY_AUTH_TOKEN": "of-this-test",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL_IAM"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)  # Ray reads all of the folder that it would send to the nodes.
    # Ray would remember the token for the rest of the process.
    monkeypatch.setattr(commands, "load_or_create_cluster_token", lambda: variables["RAY_AUTH_TOKEN"])
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    monkeypatch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
    monkeypatch.setattr(providers, "_provider_instances", {})
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()
    requests.post(f"{moto_address}/moto-api/reset").raise_for_status()

    iam, calls, call = boto3.client("iam", REGION), [], BaseClient._make_api_call
    iam.create_instance_profile(InstanceProfileName="rayapp")
    for name in ("nodes", "launcher"):  # moto refuses a malformed one.
        iam.create_policy(PolicyName=name, PolicyDocument=(ROOT / f"jobs/iam_{name}.json").read_text())

    def recorded(client, name, arguments):
        calls.append((f"{client.meta.service_model.service_name}:{name}", arguments))
        return call(client, name, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", recorded)
    return SimpleNamespace(ec2=boto3.client("ec2", REGION), calls=calls)


def launch(aws, config):
    """`ray up`; then, as the head would, a node of each type is started, set up and ended."""
    shells = {name: Ssh() for name in config["available_node_types"]}
    config = commands._bootstrap_config(config, no_config_cache=True)
    commands.get_or_create_head_node(config, "cluster.yaml", False, False, True, None, _runner=shells["head"])
    assert actions_of(aws.calls) <= allowed("nodes", "launcher")

    of_launcher = len(aws.calls)
    provider = node_provider.AWSNodeProvider(config["provider"], config["cluster_name"])
    of_head = AutoscalingConfig({key: value for key, value in config.items() if key != "head_node"})
    for name in list(shells)[1:]:
        (node,) = provider.create_node(of_head.get_cloud_node_config(name), {"ray-user-node-type": name}, 1)
        assert node in provider.non_terminated_nodes({})
        instance = Instance(cloud_instance_id=node, instance_type=name)
        RayInstaller(provider, of_head, shells[name]).install_ray(instance, "10.0.0.1")
        provider.terminate_nodes([node])
    assert actions_of(aws.calls[of_launcher:]) == {
        one for one in allowed("nodes") if not one.startswith("s3:")
    }
    assert len(provider.non_terminated_nodes({})) == 1
    launches = [arguments for name, arguments in aws.calls if name == "ec2:RunInstances"]
    # Ray goes on to the next of a type's subnets when EC2 has no capacity.
    subnets = {
        one for kind in config["available_node_types"].values() for one in kind["node_config"]["SubnetIds"]
    }
    zones = {one["AvailabilityZone"] for one in aws.ec2.describe_subnets(SubnetIds=list(subnets))["Subnets"]}
    return dict(zip(shells, launches, strict=True)), shells, zones


def test_cluster_yaml_comes_up(aws):
    launches, shells, zones = launch(aws, yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    assert launches["h100"]["InstanceType"] == "p5.48xlarge"
    assert all(
        one["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/") for one in launches.values()
    )
    assert zones == {"us-west-2a"}
    for shell in shells.values():
        installs = shell.lines("pip install")  # Any other could replace the botocore that s3fs needs.
        assert installs and all("--constraint" in one and "boto3" in one for one in installs)
        assert "--ulimit nofile=65536:65536" in shell.lines("docker run")[0]
        assert shell.lines("ulimit -n 65536; ray start")


@pytest.fixture
def subnets(aws):
    """As the console's "VPC and more" makes them, and two that will not do."""
    ec2, made = aws.ec2, {}
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    for number, (name, zone) in enumerate(
        {"public": "b", "private": "b", "cut off": "b", "far": "c"}.items()
    ):
        subnet = ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.0.{number}.0/24", AvailabilityZone=REGION + zone)
        made[name] = subnet["Subnet"]["SubnetId"]
    gateways = {
        "public": {"GatewayId": ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]},
        "private": {
            "NatGatewayId": ec2.create_nat_gateway(SubnetId=made["public"])["NatGateway"]["NatGatewayId"]
        },
    }
    for name, gateway in gateways.items():
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", **gateway)
        ec2.associate_route_table(RouteTableId=table, SubnetId=made[name])
    aws.calls.clear()
    return made


@pytest.fixture
def efa_cluster(monkeypatch, capsys):
    def run(public, private):
        options = [f"--public-subnet={public}", f"--private-subnet={private}", "--nodes=4"]
        monkeypatch.setattr("sys.argv", ["efa_cluster.py", *options])
        runpy.run_path(str(ROOT / "jobs/efa_cluster.py"), run_name="__main__")
        return yaml.safe_load(capsys.readouterr().out)

    return run


def test_h100_nodes_come_up_with_efa(aws, subnets, efa_cluster):
    config = efa_cluster(subnets["public"], subnets["private"])
    assert efa_cluster(subnets["public"], subnets["private"]) == config
    assert resource_limits(config) == {"CPU": 256, "GPU": 32}
    launches, shells, zones = launch(aws, config)
    assert zones == {"us-west-2b"}

    cards = launches["h100"]["NetworkInterfaces"]
    assert [(one["NetworkCardIndex"], one["DeviceIndex"], one["InterfaceType"]) for one in cards] == [
        (0, 0, "efa"),
        *((number, 1, "efa-only") for number in range(1, 32)),
    ]
    assert {one["SubnetId"] for one in cards} == {subnets["private"]}
    (name,) = {
        group for one in launches.values() for card in one["NetworkInterfaces"] for group in card["Groups"]
    }
    (group,) = aws.ec2.describe_security_groups(GroupIds=[name])["SecurityGroups"]
    for rules in (group["IpPermissions"], group["IpPermissionsEgress"]):
        assert [
            pair["GroupId"] for one in rules if one["IpProtocol"] == "-1" for pair in one["UserIdGroupPairs"]
        ] == [name]

    (head,) = aws.ec2.describe_instances(Filters=[{"Name": "tag:ray-node-type", "Values": ["head"]}])[
        "Reservations"
    ]
    assert shells["head"].lines(f"ubuntu@{head['Instances'][0]['PublicIpAddress']}")
    (run,) = shells["h100"].lines("docker run")
    assert all(words in run for words in ("--device /dev/infiniband", "memlock=-1", "NVIDIA_VISIBLE_DEVICES"))
    steps = [shells["h100"].lines(words)[0] for words in ("pip install", "install_efa.sh", "ray start")]
    assert steps == sorted(steps, key=shells["h100"].commands.index)
    assert not shells["tokenizer"].lines("efa")
    subprocess.run(["bash", "-n", ROOT / "jobs/install_efa.sh"], check=True)


def test_subnets_that_will_not_do_are_refused(aws, subnets, efa_cluster):
    for public, private, message in [
        ("private", "public", "no route to an internet gateway"),
        ("public", "public", "needs a default route to a NAT gateway"),
        ("public", "cut off", "needs a default route to a NAT gateway"),
        ("public", "far", "one availability zone"),
        ("public", "subnet-0123", "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=message):
            efa_cluster(subnets[public], subnets.get(private, private))
    assert all(name.startswith("ec2:Describe") for name, _ in aws.calls)


def test_the_policy_covers_what_a_run_asks_of_its_bucket(s3, recipe, monkeypatch):
    bucket, names, call = s3.new_bucket(), set(), AioBaseClient._make_api_call
    monkeypatch.setattr(
        AioBaseClient,
        "_make_api_call",
        lambda client, name, more: names.add(name) or call(client, name, more),
    )
    rayapp.train(recipe, [f"storage={bucket}/runs"], local=True)
    with suppress(InterruptedError), storage.atomic_writer(f"{bucket}/large") as file:
        file.write(bytes(file.blocksize))
        raise InterruptedError
    needed = {f"s3:{S3_ACTIONS.get(name, name)}" for name in names}
    assert needed == {one for one in allowed("nodes") if one.startswith("s3:")}

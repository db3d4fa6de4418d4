"""Prints cluster.yaml with several H100 nodes joined by EFA, and makes the security group that they need.

python jobs/efa_cluster.py --public-subnet subnet-0a --private-subnet subnet-0b --nodes 4 > h100.yaml
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import boto3
import yaml
from botocore.exceptions import BotoCoreError, ClientError

CLUSTER_FILE = Path(__file__).resolve().parent.parent / "cluster.yaml"
SECURITY_GROUP = "rayapp-efa"
CONTAINER_OPTIONS = [
    "--device /dev/infiniband",
    "--env NCCL_NET_PLUGIN=/opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so",
    "--env NCCL_NET=Libfabric --env FI_PROVIDER=efa",  # So that NCCL fails rather than falls back on TCP.
]


def efa_cluster(public_subnet: str, private_subnet: str, nodes: int) -> dict[str, Any]:
    config = yaml.safe_load(CLUSTER_FILE.read_text())
    ec2 = boto3.client("ec2", config["provider"]["region"])
    vpc, zone = check_subnets(ec2, public_subnet, private_subnet)
    group, types = make_security_group(ec2, vpc), config["available_node_types"]

    config["cluster_name"] += "-h100"
    config["max_workers"] = types["tokenizer"]["max_workers"] + nodes
    config["provider"] |= {"availability_zone": zone, "use_internal_ips": True, "use_external_head_ip": True}
    del types["trainer"]  # Its GPUs would join the same runs, without EFA.
    for name in ("head", "tokenizer"):
        types[name]["node_config"]["NetworkInterfaces"] = [
            {"DeviceIndex": 0, "SubnetId": public_subnet, "Groups": [group], "AssociatePublicIpAddress": True}
        ]

    h100 = types["h100"]
    (described,) = ec2.describe_instance_types(InstanceTypes=[h100["node_config"]["InstanceType"]])[
        "InstanceTypes"
    ]
    # Only the first card gets an IP address, so that nothing but EFA's own traffic can take the others.
    h100["node_config"]["NetworkInterfaces"] = [
        {
            "NetworkCardIndex": card,
            "DeviceIndex": 1 if card else 0,
            "InterfaceType": "efa-only" if card else "efa",
            "SubnetId": private_subnet,
            "Groups": [group],
            "DeleteOnTermination": True,
        }
        for card in range(described["NetworkInfo"]["MaximumNetworkCards"])
    ]
    h100["max_workers"] = nodes
    # A node type's own lists replace the cluster's.
    h100["docker"] = {"worker_run_options": [*config["docker"]["worker_run_options"], *CONTAINER_OPTIONS]}
    h100["worker_setup_commands"] = [*config["setup_commands"], "bash /home/ray/rayapp/jobs/install_efa.sh"]
    return config


def check_subnets(ec2: Any, public: str, private: str) -> tuple[str, str]:
    """Returns their VPC and zone. A mistake here would show only as paid nodes that never finish their set-up."""
    subnets = ec2.describe_subnets(SubnetIds=sorted({public, private}))["Subnets"]
    places = {(subnet["VpcId"], subnet["AvailabilityZone"]) for subnet in subnets}
    if len(places) > 1:
        sys.exit(f"error: {public} and {private} must be in one VPC and one availability zone.")
    ((vpc, zone),) = places
    tables = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
    if not is_internet_gateway(default_route(tables, public)):
        sys.exit(
            f"error: {public} has no route to an internet gateway, so `ray up` cannot reach a head in it."
        )
    if not (route := default_route(tables, private)) or is_internet_gateway(route):
        sys.exit(
            f"error: {private} needs a default route to a NAT gateway. EC2 gives a node with several "
            "interfaces no public address, and it has to download its packages."
        )
    return vpc, zone


def default_route(tables: list[dict[str, Any]], subnet: str) -> dict[str, Any]:
    """Empty without one. A subnet that has no table of its own uses the VPC's main table."""
    by_subnet = {link.get("SubnetId"): table for table in tables for link in table["Associations"]}
    main = next(table for table in tables if any(link["Main"] for link in table["Associations"]))
    routes = by_subnet.get(subnet, main)["Routes"]
    return next((route for route in routes if route.get("DestinationCidrBlock") == "0.0.0.0/0"), {})


def is_internet_gateway(route: dict[str, Any]) -> bool:
    return route.get("GatewayId", "").startswith("igw-")


def make_security_group(ec2: Any, vpc: str) -> str:
    """Like Ray's own, plus a rule out to itself: EFA's traffic is not IP, so the rule for 0.0.0.0/0 misses it."""
    filters = [{"Name": "vpc-id", "Values": [vpc]}, {"Name": "group-name", "Values": [SECURITY_GROUP]}]
    found = ec2.describe_security_groups(Filters=filters)["SecurityGroups"] or [
        ec2.create_security_group(GroupName=SECURITY_GROUP, VpcId=vpc, Description="Ray nodes with EFA")
    ]
    group = found[0]["GroupId"]
    itself = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
    let_in, let_out = ec2.authorize_security_group_ingress, ec2.authorize_security_group_egress
    for authorize, rule in ((let_in, ssh), (let_in, itself), (let_out, itself)):
        try:
            authorize(GroupId=group, IpPermissions=[rule])
        except ClientError as error:
            if error.response["Error"]["Code"] != "InvalidPermission.Duplicate":
                raise
    return group


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--public-subnet", required=True, help="for the head and the tokenizers")
    parser.add_argument("--private-subnet", required=True, help="for the H100 nodes, behind a NAT gateway")
    parser.add_argument("--nodes", type=int, required=True, help="the most nodes of eight H100")
    options = parser.parse_args()
    try:
        config = efa_cluster(options.public_subnet, options.private_subnet, options.nodes)
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"error: {error}")
    print(yaml.safe_dump(config, sort_keys=False), end="")


if __name__ == "__main__":
    main()

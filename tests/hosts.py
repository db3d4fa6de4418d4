"""Hosts on this machine: network namespaces joined by cables, with no route out."""

import contextlib
import shutil
import subprocess
from typing import NamedTuple

from tests.helpers import missing
from tests.processes import started

# Each host has a name of its own, and resolves it to 127.0.0.1 as many distributions do.
_BOOT = """
hostname "$0" && echo "127.0.0.1 localhost $0" > "$1" && mount --bind "$1" /etc/hosts && ip link set lo up &&
echo booted && exec sleep infinity
"""


class Host(NamedTuple):
    pid: int
    address: str
    interface: str

    @property
    def shell(self):
        """The words before a command that is to run on it."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]

    def ip(self, words):
        subprocess.run([*self.shell, "ip", *words.split()], check=True)

    def plug_in(self):
        self.ip(f"address add {self.address}/24 dev {self.interface}")
        self.ip(f"link set {self.interface} up")


@contextlib.contextmanager
def new_host(folder, number):
    """It has no cable yet."""
    unshare, name = ["unshare", "--net", "--uts", "--mount"], f"host{number}"
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        missing("network namespaces need Linux, with iproute2 and util-linux")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("network namespaces need root")
    with started(*unshare, "sh", "-c", _BOOT, name, folder / name) as process:
        process.wait_for("booted")
        yield Host(process.pid, f"10.77.0.{number}", f"cable{number}")


@contextlib.contextmanager
def two_hosts(folder):
    with new_host(folder, 1) as first, new_host(folder, 2) as second:
        first.ip(f"link add cable1 type veth peer name cable2 netns {second.pid}")
        first.plug_in()
        second.plug_in()
        yield [first, second]


@contextlib.contextmanager
def silent_link(one, other):
    """Packets between the two vanish with no error, as they go to a hardware address that nobody has."""
    ends = [(one, other), (other, one)]
    for here, there in ends:
        here.ip(f"neighbour replace {there.address} dev {here.interface} lladdr 02:00:00:00:00:00")
    try:
        yield
    finally:
        for here, there in ends:
            here.ip(f"neighbour delete {there.address} dev {here.interface}")

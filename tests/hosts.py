"""Two hosts on this machine: network namespaces joined by a cable, with no route out."""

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


@contextlib.contextmanager
def two_hosts(folder):
    unshare = ["unshare", "--net", "--uts", "--mount"]
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        missing("network namespaces need Linux, with iproute2 and util-linux")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("network namespaces need root")
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in (1, 2):
            name = f"host{number}"
            process = stack.enter_context(started(*unshare, "sh", "-c", _BOOT, name, folder / name))
            process.wait_for("booted")
            hosts.append(Host(process.pid, f"10.77.0.{number}", f"cable{number}"))
        hosts[0].ip(f"link add cable1 type veth peer name cable2 netns {hosts[1].pid}")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev {host.interface}")
            host.ip(f"link set {host.interface} up")
        yield hosts

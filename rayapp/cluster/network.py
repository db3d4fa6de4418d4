"""The network interface through which workers reach each other.

Left alone, gloo offers its peers whatever the host name resolves to, often 127.0.0.1, and NCCL guesses.
Ray's address for the node is known to work.
"""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from rayapp.errors import UserError

_GLOO, _NCCL, _NCCL_FAMILY = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"
# The driver's settings travel under other names, so that they do not replace a node's own.
_OF_DRIVER = "RAYAPP_DRIVER_"
_NO_SUCH_INTERFACE = re.compile("Unable to find address for|no socket interface found")
_NO_CONNECTION = re.compile("connectFullMesh|client socket has (timed out|failed)|socket(Start|Poll)Connect")


def accepts_connections(host: str | None, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def driver_interfaces() -> dict[str, str]:
    """Return the driver's settings, for the workers. A sweep's trial passes on those that it was given."""
    return {
        _OF_DRIVER + name: os.environ.get(_OF_DRIVER + name, os.environ.get(name, ""))
        for name in (_GLOO, _NCCL)
    }


def choose_interface(node_address: str) -> None:
    """Use the node's own setting, else the driver's if it fits here, else the interface of the address."""
    interfaces = _addresses_by_interface()
    gloo, nccl = (os.environ.get(_OF_DRIVER + name, "") for name in (_GLOO, _NCCL))
    chosen = _settings_for(node_address, interfaces)
    if set(gloo.split(",")) <= interfaces.keys():
        chosen[_GLOO] = gloo
    if nccl and any(_nccl_accepts(nccl, name) for name in interfaces):
        chosen[_NCCL] = nccl
    own = {name for name, value in os.environ.items() if value} | _set_in_nccl_files()
    if _NCCL in own or chosen.get(_NCCL) == nccl:  # The user's interface may have another family.
        chosen.pop(_NCCL_FAMILY, None)
    os.environ.update({name: value for name, value in chosen.items() if name not in own})


def explain_connection_error(error: Exception) -> UserError | ConnectionError | None:
    """Add a remedy if the error says that the workers could not connect. A ConnectionError is retryable."""
    node, variable = socket.gethostname(), _NCCL if "NCCL" in str(error) else _GLOO
    setting = f"{variable}={os.environ[variable]}" if os.environ.get(variable) else f"{variable} unset"
    if _NO_SUCH_INTERFACE.search(str(error)):
        return UserError(
            f"The node {node} has no network interface for {setting}. Unset it, or name one of these: "
            f"{', '.join(_addresses_by_interface())}."
        )
    if _NO_CONNECTION.search(str(error)):
        # Long messages are cut, so the library's preamble is left out.
        cause = re.split(r"\.cc:\d+\] |Last error:", str(error))[-1].strip()
        return ConnectionError(
            f"{node} cannot connect to another worker, with {setting}. Open all TCP ports between the nodes, "
            f"and give each an address (ray start --node-ip-address) or interface ({variable}) that the others "
            f"can reach. {cause}"
        )
    return None


def _settings_for(node_address: str, interfaces: dict[str, list[str]]) -> dict[str, str]:
    local = _source_address(node_address)
    name = next((name for name, addresses in interfaces.items() if local in addresses), None)
    if local is None or name is None:
        return {}
    # Both libraries take an interface's first address, which is not the node's if that is kept on `lo`.
    if _is_routable(local) and not _is_routable(interfaces[name][0]):
        return {}
    # To NCCL, eth1 also means eth10 unless it has "=", and the colon of an alias begins a port.
    settings = {_GLOO: name, _NCCL: f"={name.partition(':')[0]}"}
    return settings | ({_NCCL_FAMILY: "AF_INET6"} if ":" in local else {})


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)


def _source_address(destination: str) -> str | None:
    """Return the kernel's choice: the address itself if it is ours, and behind NAT the one that is translated."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(destination, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # UDP sends nothing for this.
            return probe.getsockname()[0]
    except OSError:
        return None


def _addresses_by_interface() -> dict[str, list[str]]:
    found = {
        name: [
            one.address.partition("%")[0] for one in held if one.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, held in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _nccl_accepts(setting: str, interface: str) -> bool:
    """The setting lists prefixes; after "=" whole names; and after "^" those to leave out."""
    names = setting.removeprefix("^")
    listed = tuple(names.removeprefix("=").split(","))
    matches = interface in listed if names.startswith("=") else interface.startswith(listed)
    return matches != setting.startswith("^")


def _set_in_nccl_files() -> set[str]:
    """Return the settings in NCCL's configuration files, which a variable of ours would override."""
    lines = []
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError):
            lines += Path(path).read_text(errors="replace").splitlines()
    return {line.partition("=")[0] for line in lines} & {_NCCL, _NCCL_FAMILY}

"""Nodes as network namespaces on one bridge, behind links of a limited rate.

It needs `ip`, `tc`, `unshare` and `nsenter`. All of it is inside a namespace of this program's own,
so the machine's network does not change.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

HUB = "10.77.0.254"  # Where the nodes reach this program.
INTERFACE = "eth0"


def enter_own_network() -> None:
    """Starts this program again inside it, unless that has been done."""
    if "TORCHCAIRN_OWN_NETWORK" not in os.environ:
        os.environ["TORCHCAIRN_OWN_NETWORK"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    _shell(
        "ip link set lo up; ip link add hub type bridge; "
        f"ip addr add {HUB}/24 dev hub; ip link set hub up"
    )


def _shell(line: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "sh", "-ec", line], check=True)


@contextlib.contextmanager
def host(number: int, megabytes_per_second: int) -> Iterator[tuple[str, ...]]:
    """Yields the prefix for a command that is to run there. The limit holds in each direction."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as keeper:
        namespace = Path(f"/proc/{keeper.pid}/ns/net")
        while namespace.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.01)
        prefix = ("nsenter", f"--net={namespace}")
        limit = f"root tbf rate {8 * megabytes_per_second}mbit burst 2mb latency 100ms"
        _shell(
            f"ip link add name port{number} type veth peer name {INTERFACE} netns {keeper.pid}; "
            f"ip link set port{number} master hub up; tc qdisc add dev port{number} {limit}"
        )
        _shell(
            f"ip link set lo up; ip addr add {address_of(number)}/24 dev {INTERFACE}; "
            f"ip link set {INTERFACE} up; tc qdisc add dev {INTERFACE} {limit}",
            prefix,
        )
        yield prefix


def address_of(number: int) -> str:
    return f"10.77.0.{number + 1}"

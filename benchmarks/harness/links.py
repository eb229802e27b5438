"""Running ranks on rate-limited links, in network namespaces of their own. It needs root, and iproute2's ip and tc."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from moe_parallel.errors import UsageError

_INTERFACE = "link0"


class Node(NamedTuple):
    """Where some ranks run."""

    prefix: list[str]  # of a command that runs there
    address: str
    interface: str | None


@contextlib.contextmanager
def linked_nodes(count: int, link_mbit: float | None, network_mbit: float | None) -> Iterator[list[Node]]:
    """Yield one or two nodes, which exist for the duration of this context.

    All ranks of a node share `link_mbit`, in both directions together. Between two nodes each direction has
    `network_mbit`. None is no limit.
    """
    if count == 1 and link_mbit is None:
        yield [Node([], "127.0.0.1", None)]
        return
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        raise UsageError("--link_mbit and --nodes 2 make network namespaces. Run as root, with iproute2 installed.")
    names = [f"moe-parallel-{os.getpid()}-{number}" for number in range(count)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
            _run("ip", "-n", name, "link", "set", "lo", "up")
            _limit(name, "lo", link_mbit)
        if count == 1:
            yield [Node(["ip", "netns", "exec", names[0]], "127.0.0.1", "lo")]
            return
        _run("ip", "-n", names[0], "link", "add", _INTERFACE, "type", "veth", "peer", _INTERFACE, "netns", names[1])
        nodes = [Node(["ip", "netns", "exec", name], f"10.0.0.{n}", _INTERFACE) for n, name in enumerate(names, 1)]
        for name, node in zip(names, nodes, strict=True):
            _run("ip", "-n", name, "address", "add", f"{node.address}/24", "dev", _INTERFACE)
            _run("ip", "-n", name, "link", "set", _INTERFACE, "up")
            _limit(name, _INTERFACE, network_mbit)
        yield nodes


def _limit(namespace: str, interface: str, mbit: float | None) -> None:
    if mbit is not None:
        bucket = ["tbf", "rate", f"{mbit}mbit", "burst", "256kb", "latency", "400ms"]
        _run("tc", "-n", namespace, "qdisc", "add", "dev", interface, "root", *bucket)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"The links could not be made. `{' '.join(command)}` says: {done.stderr.strip()}")
    return done.stdout

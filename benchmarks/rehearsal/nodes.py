"""Two nodes on one machine: network namespaces, joined by a cable. It needs root, and iproute2."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

ADDRESSES = "10.77.0.1", "10.77.0.2"


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_nodes() -> Iterator[list[str]]:
    """Their names. Each has a loopback of its own, and neither reaches anything but the other."""
    names = [f"rcal{os.getpid()}-{node}" for node in (0, 1)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in "lo", "cable":
                ip("-n", name, "link", "set", link, "up")
        yield names


@contextmanager
def started(node: str, *command: object, stdout: Any = sys.stderr, **variables: object) -> Iterator[Any]:
    """The command's process, which ends with the block at the latest."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    arguments = ["ip", "netns", "exec", node, *map(str, command)]
    with subprocess.Popen(arguments, env=environment, stdout=stdout, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)

"""Two hosts on one machine: network namespaces joined by a cable, with no route anywhere else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        """Puts this thread on the host, and so the sockets, threads and processes that it makes."""
        with (
            Path("/proc/thread-self/ns/net").open() as outside,
            Path("/run/netns", self.name).open() as inside,
        ):
            setns = ctypes.CDLL(None).setns
            assert setns(inside.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(outside.fileno(), _CLONE_NEWNET) == 0

    def set_cable(self, state):
        _ip("-n", self.name, "link", "set", "cable", state)

    def power_off(self):
        """Ends every process on the host."""
        pids = set(map(int, _ip("netns", "pids", self.name).split())) - {os.getpid()}
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()


@contextlib.contextmanager
def two_hosts():
    if os.geteuid() != 0 or shutil.which("ip") is None:
        pytest.skip("needs root and iproute2, to make network namespaces")
    hosts = [Host(f"ssmrt-{os.getpid()}-{n}", f"10.213.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as made:
        for host in hosts:
            _ip("netns", "add", host.name)
            made.callback(_ip, "netns", "delete", host.name)
            made.callback(host.power_off)
        ends = [("cable", "netns", host.name) for host in hosts]
        _ip("link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/30", "dev", "cable")
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.set_cable("up")
        yield hosts

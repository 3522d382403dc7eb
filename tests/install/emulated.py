"""The Pythons into which cmake/cross.mk installs a wheel, under qemu and under Wine."""

import os
import shlex
import signal

import pytest

from tests.conftest import ROOT
from tests.install.environment import Environment

CROSS = ROOT / "build" / "cross"
_MAIN = "from ssmrt.cli.main import main; main()"
_NO_DISPLAY = "Failed to create DXGI factory.\n"  # from onnxruntime, on standard error
_CORTEX_A76 = "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0b\n\n"


class _Emulated(Environment):
    """Its `python` and `ssmrt` are shell scripts that start the emulator."""

    def create(self, folder):
        if not (self.packages / "ssmrt").is_dir():
            pytest.skip(f"needs what `make {self.target}` installs")
        python, ssmrt = folder / "bin" / "python", folder / "bin" / "ssmrt"
        python.parent.mkdir(parents=True)
        for script, command in ((python, self.emulator(python)), (ssmrt, [python, "-c", _MAIN])):
            script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
            script.chmod(0o755)


class Qemu(_Emulated):
    """Linux on aarch64, with Debian's glibc."""

    target = "distcheck-arm"
    home = CROSS / "python-aarch64"
    packages = home / "lib" / "python3.11" / "site-packages"

    def create(self, folder):
        """qemu looks for every file in `root` first."""
        self.root = folder / "root"
        super().create(folder)
        (self.root / "proc").mkdir(parents=True)
        (self.root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
        # qemu 7.2 shows this machine's own, on which onnxruntime crashes as it is imported.
        cores = (_CORTEX_A76.format(index) for index in range(os.cpu_count()))
        (self.root / "proc" / "cpuinfo").write_text("".join(cores))

    def emulator(self, script):
        # With the script as its name, Python starts its child processes under qemu too. The
        # Cortex-A76 has the dot product, and none of the later features that are slow to emulate.
        qemu = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", self.root, "-0", script]
        return [*qemu, "-E", f"PYTHONHOME={self.home}", self.home / "bin" / "python3.11"]


class Wine(_Emulated):
    target = "test-windows"
    home = CROSS / "python-windows"
    packages = home / "Lib" / "site-packages"

    def __init__(self, folder):
        super().__init__(folder)
        # Microsoft's C and C++ runtimes come with the Python, and Wine's own lack some functions.
        runtimes = [path.stem for path in self.home.glob("*140*.dll")]
        self.variables |= {
            "WINEPREFIX": str(ROOT / "build" / "windows" / "wine"),
            "WINEDLLOVERRIDES": f"mscoree,mshtml=;ucrtbase,{','.join(runtimes)}=n,b",
            "WINEDEBUG": "-all",
            "LC_ALL": "C.UTF-8",
            "KMP_AFFINITY": "disabled",  # torch's OpenMP asks for NUMA nodes, which Wine lacks
        }

    def run(self, *command, **variables):
        return super().run(*command, **variables).replace(_NO_DISPLAY, "")

    def emulator(self, script):
        return ["wine", self.home / "python.exe"]

    def stop(self, server):
        server.send_signal(signal.SIGINT)  # Wine turns it into Ctrl-C

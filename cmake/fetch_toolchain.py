"""Put one of the toolchains or Pythons below, from conda-forge, under the folder given."""

import argparse
import asyncio
import platform
import re
from pathlib import Path

from rattler import Override, Platform, VirtualPackage, VirtualPackageOverrides, install, solve

HOST = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
# onnxruntime's own wheels need glibc 2.28, so an older one would gain nothing.
GLIBC = "2.28"
SYSROOT = f"sysroot_{HOST} {GLIBC}.*"
# The platform on which each runs, and its packages.
TOOLCHAINS = {
    "dotnet": (HOST, "dotnet-sdk 10.*"),
    "manylinux": (HOST, f"gxx_impl_{HOST} 13.*", SYSROOT),
    "manylinux-aarch64": (HOST, "gxx_impl_linux-aarch64 14.*", f"sysroot_linux-aarch64 {GLIBC}.*"),
    # The oldest CUDA that we support, and the newest GCC that it accepts.
    "oldest-nvcc": (
        HOST,
        "cuda-version 12.0.*",
        "cuda-nvcc-impl",
        "cuda-cudart-static",
        f"gxx_impl_{HOST} 12.*",
        SYSROOT,
    ),
    "python-aarch64": ("linux-aarch64", "python 3.11.*", "libstdcxx"),
    "python-windows": ("win-64", "python 3.11.*"),
}


async def fetch(prefix: Path, system: str, *packages: str) -> None:
    # This machine's glibc says nothing about that of an emulated one.
    overrides = VirtualPackageOverrides(libc=None if system == HOST else Override.string(GLIBC))
    records = await solve(
        ["conda-forge"],
        packages,
        platforms=[system, "noarch"],
        virtual_packages=VirtualPackage.detect(overrides),
    )
    await install(records, prefix, platform=Platform(system), show_progress=False)
    # As packaged, the compiler makes all that it links search this folder at run time.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", choices=TOOLCHAINS)
    parser.add_argument("prefix", type=Path)
    options = parser.parse_args()
    asyncio.run(fetch(options.prefix.resolve(), *TOOLCHAINS[options.toolchain]))

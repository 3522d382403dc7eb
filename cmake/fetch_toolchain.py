"""Put one of the toolchains below, from conda-forge, under the folder given."""

import argparse
import asyncio
import platform
import re
from pathlib import Path

from rattler import VirtualPackage, install, solve

TARGET = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
# onnxruntime's own wheels need glibc 2.28, so an older one would gain nothing.
SYSROOT = f"sysroot_{TARGET} 2.28.*"
TOOLCHAINS = {
    "dotnet": ("dotnet-sdk 10.*",),
    "manylinux": (f"gxx_impl_{TARGET} 13.*", SYSROOT),
    # The oldest CUDA that we support, and the newest GCC that it accepts.
    "oldest-nvcc": (
        "cuda-version 12.0.*",
        "cuda-nvcc-impl",
        "cuda-cudart-static",
        f"gxx_impl_{TARGET} 12.*",
        SYSROOT,
    ),
}


async def fetch(packages: tuple[str, ...], prefix: Path) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
    # As packaged, the compiler makes all that it links search this folder at run time.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", choices=TOOLCHAINS)
    parser.add_argument("prefix", type=Path)
    options = parser.parse_args()
    asyncio.run(fetch(TOOLCHAINS[options.toolchain], options.prefix.resolve()))

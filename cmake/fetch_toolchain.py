"""Put the compiler that builds manylinux wheels, from conda-forge, under the folder given."""

import asyncio
import platform
import re
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

TARGET = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
# onnxruntime's own wheels need glibc 2.28, so an older one would gain nothing.
PACKAGES = (f"gxx_impl_{TARGET} 13.*", f"sysroot_{TARGET} 2.28.*")


async def fetch(prefix: Path) -> None:
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
    # As packaged, the compiler makes all that it links search this folder at run time.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]).resolve()))

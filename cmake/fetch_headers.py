"""Put the headers of onnxruntime and Highway, from conda-forge, under the folder given."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, install

# The C API of 1.24 is the oldest that we support; a library built on it loads in later releases.
PACKAGES = ("onnxruntime-cpp==1.24.2[build=*cpu]", "libhwy==1.4.0")
# Only headers are used, and they are the same on every platform.
PLATFORM = "linux-64"


async def fetch(prefix: Path) -> None:
    gateway = Gateway()
    records = []
    for package in PACKAGES:
        (found,) = await gateway.query(["conda-forge"], [PLATFORM], [package], recursive=False)
        if not found:
            sys.exit(f"conda-forge does not list {package}")
        records.append(max(found, key=lambda record: record.build_number))
    with tempfile.TemporaryDirectory() as folder:
        await install(records, folder, show_progress=False)
        shutil.copytree(Path(folder, "include"), prefix / "include", dirs_exist_ok=True)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1])))

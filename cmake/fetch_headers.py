"""Put the headers of some conda-forge packages in FOLDER/include: FOLDER PACKAGE..."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, install

# Only headers are used, and they are the same on every platform.
PLATFORM = "linux-64"


async def fetch(prefix: Path, packages: list[str]) -> None:
    gateway = Gateway()
    records = []
    for package in packages:
        (found,) = await gateway.query(["conda-forge"], [PLATFORM], [package], recursive=False)
        if not found:
            sys.exit(f"conda-forge does not list {package}")
        records.append(max(found, key=lambda record: record.build_number))
    with tempfile.TemporaryDirectory() as folder:
        await install(records, folder, show_progress=False)
        # NVIDIA's packages keep theirs under targets/.
        for headers in (*Path(folder).glob("include"), *Path(folder).glob("targets/*/include")):
            shutil.copytree(headers, prefix / "include", dirs_exist_ok=True)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2:]))

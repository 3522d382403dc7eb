"""Check that the C++ includes in custom_ops/csrc point one way. `make lint` runs this."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top down. A file may include its own part and the parts in lower layers.
LAYERS = (
    ("embed",),
    ("ort",),
    ("capi",),
    ("generation",),
    ("executor",),
    ("compiler",),
    ("registry",),
    ("cpu", "cuda"),
    ("tune",),
    ("ops", "files"),
    ("core",),
    ("include",),
)
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def part_of(path: Path) -> str:
    """The top folder, or the name of a file that is in none."""
    return Path(path.parts[0]).stem


def violations(root: Path) -> Iterator[str]:
    for file in sorted(root.rglob("*")):
        if file.suffix not in (".h", ".cc", ".cuh", ".cu"):
            continue
        own = part_of(file.relative_to(root))
        if own not in DEPTH:
            yield f"{file}: {own} is in no layer; add it to LAYERS in {Path(__file__).name}"
            continue
        for header in re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE):
            other = part_of(Path(header))
            if other != own and DEPTH.get(other, -1) <= DEPTH[own]:
                yield f"{file}: {own} may not include {header}, which is not in a lower layer"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or None)

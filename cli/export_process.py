"""The process that exports for the cache. It prints a report, or an error with status 2."""

import json
import signal
import sys
from pathlib import Path
from typing import Literal

from ssmrt.cli import export
from ssmrt.cli.export_cache import FOR_A_GPU
from ssmrt.cli.stdio import write_utf8_on_windows
from ssmrt.runtime import SsmrtError


def gpu_dtype(source: str) -> Literal["fp32", "bf16"]:
    """A language model needs bf16 for the tensor cores. onnxruntime lacks it for many other ops."""
    try:
        from ssmrt.export.tasks.choice import is_language_model
        from ssmrt.models import CheckpointError
        from ssmrt.models.loading import find_checkpoint
    except ImportError:  # the export names what is missing
        return "fp32"
    try:
        return "bf16" if is_language_model(find_checkpoint(source)) else "fp32"
    except CheckpointError:
        return "fp32"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C with SIGTERM
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    write_utf8_on_windows()
    source, folder, dtype, quantize = json.loads(sys.argv[1])
    try:
        dtype = gpu_dtype(source) if dtype == FOR_A_GPU else dtype
        export.command(source, Path(folder), dtype=dtype, quantize=quantize)
    except (SsmrtError, OSError) as error:
        print(" ".join(str(error).splitlines()))
        sys.exit(2)


if __name__ == "__main__":
    main()

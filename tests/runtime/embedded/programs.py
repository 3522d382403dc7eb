"""Building C programs against the installed package, as its users do."""

import subprocess
from pathlib import Path

import onnxruntime

from ssmrt.runtime import include_path, library_path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread")


def onnxruntime_library():
    [library] = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")
    return library


def build(source, folder, library=None, flags=()):
    """Only another `library` than the package's needs to be told where onnxruntime is."""
    libraries = [Path(library or library_path())]
    if library:
        libraries.append(folder / "libonnxruntime.so.1")
        libraries[-1].unlink(missing_ok=True)
        libraries[-1].symlink_to(onnxruntime_library())
    links = [word for each in libraries for word in (each, f"-Wl,-rpath,{each.parent}")]
    command = ["cc", *STRICT, *flags, f"-I{include_path()}", source, "-Wl,--no-as-needed", *links]
    subprocess.run([*command, "-o", folder / source.stem], check=True)
    return folder / source.stem

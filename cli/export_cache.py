"""Running a checkpoint or a hub id: it is exported on its first use, and found again afterwards.

An export lies in `exports/NAME-TYPE-SOURCE/VERSION-STAMP/` under ssmrt's cache folder. SOURCE is
a hash of the checkpoint's path or id, VERSION is ssmrt's, and STAMP is a hash of the hub's commit
or of the sizes and times of the local files. A folder gets that name only once it is complete.
"""

import atexit
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import filelock
import platformdirs

from ssmrt.runtime import DeviceError, InputError, ModelError
from ssmrt.runtime.format.locating import FoundFile
from ssmrt.runtime.format.sources import TIMM_PREFIX, hub_id, is_checkpoint, source_name
from ssmrt.runtime.ort import gpu_checks
from ssmrt.runtime.ort.devices import DeviceName

FOR_A_GPU = "gpu"
"""In place of a type: bf16 for a language model, and fp32 for any other."""

_HUB_SECONDS = 5
_NEVER_READ = (".log", ".out", ".md")


@dataclass(frozen=True)
class ExportCache:
    """`say` tells the user about an export. Without `dtype`, the device decides."""

    device: str
    dtype: str | None
    quantize: str | None
    say: Callable[[str], None]

    def check(self, *sources: str) -> None:
        """Refuses options that would have no effect on any of the models."""
        if (self.dtype or self.quantize) and not any(map(is_checkpoint, sources)):
            option = "--dtype" if self.dtype else "--quantize"
            raise InputError(f"{option} is for a checkpoint or a hub id, not an export; omit it")

    def locate(self, source: str) -> str:
        """The export of `source`, made now if need be; or `source`, if it needs no exporting."""
        if not is_checkpoint(source):
            return source
        dtype = self.dtype or (FOR_A_GPU if _will_use_gpu(self.device) else None)
        path = Path(source).expanduser()
        identity = str(path.resolve()) if path.exists() else hub_id(source)
        parts = (source_name(source)[:100], dtype or "default", self.quantize, _hash(identity))
        entry = cache_folder() / "-".join(filter(None, parts))
        version, stamp = metadata.version("ssmrt"), _stamp(source)
        if stamp is None and (earlier := next(entry.glob(f"{version}-*"), None)):
            return str(earlier)
        if stamp is None and importlib.util.find_spec("huggingface_hub") is None:
            raise ModelError(
                f"{source} does not exist; if it is a hub id, install ssmrt's [export] extra"
            )
        folder = entry / f"{version}-{_hash(stamp)}"
        if not folder.is_dir():
            self._fill(folder, source, dtype)
        return str(folder)

    def _fill(self, folder: Path, source: str, dtype: str | None) -> None:
        entry, draft = folder.parent, folder.with_name("draft")
        with ExitStack() as locked:
            try:
                # Private, because the checkpoint may be.
                entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = filelock.FileLock(entry.with_name(f".{entry.name}.lock"))
                try:
                    locked.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    self.say(f"Waiting for another process to export {source}")
                    locked.enter_context(lock)
            except OSError as error:
                raise ModelError(
                    f"cannot write to {entry.parent} ({error.strerror}); set SSMRT_CACHE to a "
                    "folder that can hold the export"
                ) from None
            if folder.is_dir():
                return
            shutil.rmtree(draft, ignore_errors=True)
            report = _export(source, draft, dtype, self.quantize, self.say)
            draft.rename(folder)
            for outdated in set(entry.iterdir()) - {folder}:
                shutil.rmtree(outdated, ignore_errors=True)
        for line in f"Exported to {report.replace(str(draft), str(folder))}".splitlines():
            self.say(line)


def cache_folder() -> Path:
    """Beside the tuning cache."""
    default = platformdirs.user_cache_dir("ssmrt", appauthor=False, opinion=False)
    return Path(os.environ.get("SSMRT_CACHE") or default).absolute() / "exports"


def _export(
    source: str, folder: Path, dtype: str | None, quantize: str | None, say: Callable[[str], None]
) -> str:
    """Returns the report. A process of its own keeps PyTorch's memory out of the model's."""
    # -P, or Python would import from the current folder, which may be the checkpoint's.
    command = [sys.executable, "-P", "-m", "ssmrt.cli.export_process"]
    command.append(json.dumps([source, str(folder), dtype, quantize]))
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        atexit.register(process.terminate)  # a server exports on a thread that it does not wait for
        try:
            # A log hears of it once the checkpoint is accepted, so that a refusal is one line.
            while not (sys.stderr.isatty() or folder.exists() or process.poll() is not None):
                time.sleep(0.1)
            if process.returncode is None:
                say(f"Exporting {source}; later runs will use the cached export")
            output = process.communicate()[0].decode(errors="replace").strip()
        finally:
            atexit.unregister(process.terminate)
            process.terminate()
    if process.returncode == 2:
        raise ModelError(output.rpartition("\n")[2])
    if process.returncode:
        raise ModelError(
            f"the export of {source} ended with status {process.returncode}; if it ran out of "
            "memory, free some or use --dtype bf16"
        )
    return output


def _will_use_gpu(device: str) -> bool:
    """Raises if a GPU was asked for and cannot be had, so that no export is made in vain."""
    name = DeviceName.parse(device)
    if name.kind == "provider" or not name.may_use_gpu:
        return False
    try:
        gpu_checks.require_gpu(name.gpu, our_kernels=True)
        if not name.node_by_node:
            gpu_checks.load_cublaslt()
    except DeviceError as error:
        if name.kind == "cuda":
            raise DeviceError(f"device '{name.text}' cannot be used: {error}") from None
        return False
    return True


def _stamp(source: str) -> object:
    """A value that changes when the checkpoint does, or None if the hub cannot tell."""
    path = Path(source).expanduser()
    if not path.exists():
        return _hub_commit(source)
    stamps: list[object] = [FoundFile.at(file) for file in _files(path)]
    with suppress(OSError, ValueError, KeyError, TypeError):  # export says what is wrong with it
        folder = path if path.is_dir() else path.parent
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        places = (start / base for start in (Path(), folder, folder.parent))
        stamps += (FoundFile.at(file) for at in places if at.exists() for file in _files(at))
    return stamps


def _files(checkpoint: Path) -> Iterator[Path]:
    """Those that an export may read. A file of weights has its config beside or above it."""
    if checkpoint.is_dir():
        paths = [*checkpoint.glob("[!.]*"), *checkpoint.glob("[!.]*/[!.]*")]
    else:
        nearby = checkpoint.absolute().parents[:2]
        paths = [path for folder in nearby for path in folder.glob("[!.]*")]
    return (path for path in sorted(paths) if path.is_file() and path.suffix not in _NEVER_READ)


def _hub_commit(source: str) -> str | None:
    if source.startswith(TIMM_PREFIX):  # timm itself decides where the weights come from
        return None
    try:
        from huggingface_hub import model_info

        return model_info(hub_id(source) or source, timeout=_HUB_SECONDS).sha
    except Exception:  # noqa: BLE001 - the hub's client passes on the errors of several transports
        return None


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]

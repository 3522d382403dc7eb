"""Running a model from one NumPy file to another."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ssmrt.runtime.backends import is_url
from ssmrt.runtime.errors import InferenceError, InputError, printable
from ssmrt.runtime.format.model_file import BFLOAT16, read_model_file
from ssmrt.runtime.generator import Generator
from ssmrt.runtime.replacing import replacing
from ssmrt.runtime.session import Session
from ssmrt.runtime.types.limits import Limits
from ssmrt.runtime.types.tensors import Array

UNNAMED = "arr_0"
"""What NumPy calls an array that was saved without a name."""


def holds_arrays(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    if path.suffix in (".npz", ".npy") or not path.is_file():
        return path.suffix in (".npz", ".npy")
    with path.open("rb") as file:
        return file.read(6).startswith((b"PK\x03\x04", b"\x93NUMPY"))


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, or the one of an .npy file. Pickles are refused."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays; write it with numpy.savez"
        ) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file, with bf16, which the format lacks, upcast to float32."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise InputError(f"output '{name}' is not a tensor; use Session from Python")
            if array.dtype in (BFLOAT16, object):
                array = array.astype(np.float32 if array.dtype == BFLOAT16 else str)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def select_inputs(session: Session, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays that the model takes. A lone unnamed one is its first input."""
    if arrays.keys() == {UNNAMED} and session.inputs:
        return {session.inputs[0].name: arrays[UNNAMED]}
    selected = {spec.name: arrays[spec.name] for spec in session.inputs if spec.name in arrays}
    return selected or dict(arrays)


def run_arrays(
    model: str, arrays: Mapping[str, Array], device: str, threads: int | None
) -> tuple[dict[str, Array], list[str]]:
    """The model's outputs, and the names of the arrays that it had no use for.

    A language model given `input_ids` alone or one unnamed array, as (tokens) or (batch, tokens),
    gives `logits`.
    """
    ids_name = UNNAMED if arrays.keys() == {UNNAMED} else "input_ids"
    wants_logits = ids_name in arrays and "offsets" not in arrays
    if wants_logits and _is_language_model(model):
        limits = None if is_url(model) else Limits(max_sequences=1, cache_bytes=0, draft_tokens=0)
        ids = arrays[ids_name]
        with Generator(model, device, threads, limits=limits) as generator:
            is_batch = ids.ndim == 2 and len(ids) > 0
            logits = np.stack([*map(generator.logits, ids)]) if is_batch else generator.logits(ids)
        return {"logits": logits}, [name for name in arrays if name != ids_name]
    with Session(model, device, threads) as session:
        inputs = select_inputs(session, arrays)
        unused = [name for name in arrays if name not in inputs and len(arrays) > 1]
        return session.run(inputs), unused


def require_finite(arrays: Mapping[str, Array]) -> None:
    """Raises `InferenceError` if an output holds NaN or infinity."""
    for name, array in arrays.items():
        is_float = isinstance(array, np.ndarray) and (
            array.dtype.kind in "fc" or array.dtype == BFLOAT16
        )
        if is_float and (count := array.size - np.count_nonzero(np.isfinite(array))):
            raise InferenceError(
                f"output '{printable(name)}' is not finite in {count} of {array.size} values; "
                "check the inputs, try an fp32 export, or pass --allow-non-finite if that is meant"
            )


def _is_language_model(model: str) -> bool:
    if not is_url(model):
        return read_model_file(model).language is not None
    with Session(model) as session:
        return {"input_ids", "offsets", "logit_rows"} <= {spec.name for spec in session.inputs}

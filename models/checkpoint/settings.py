"""JSON files as people save them, and typed access to a config's values."""

import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ssmrt.models.errors import CheckpointError

T = TypeVar("T")

_SPECIAL_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
_MAX_SIZE = 2**24
_MAX_LAYERS = 4096
_LARGEST_FP32 = 3.4028234e38
_OUTER_KEYS = ("model_type", "architectures", "bos_token_id", "eos_token_id", "pad_token_id")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a JSON file, which may have a BOM, be UTF-16, and spell infinity either way."""
    try:
        value = json.loads(Path(path).read_bytes(), object_hook=_special_float)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}); repair it or download it again"
        ) from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; repair it or download it again")
    return value


def _special_float(value: dict[str, object]) -> object:
    """transformers writes the floats that JSON lacks as {"__float__": "Infinity"}."""
    name = value.get("__float__")
    return _SPECIAL_FLOATS.get(name, value) if isinstance(name, str) else value


def read_settings(folder: Path) -> "Settings":
    """The config of the language model in `folder`, which may be part of a vision-language one."""
    path = folder / "config.json"
    if not path.exists():
        raise CheckpointError(
            f"{folder} has no config.json; give the folder that save_pretrained wrote"
        )
    whole = Settings(read_json(path))
    if not whole.has("text_config"):
        return whole
    # Either level may hold the end tokens, or tie the head to the embedding.
    text = whole.section("text_config")
    tied = any(level.flag("tie_word_embeddings", default=False) for level in (whole, text))
    outer = {key: whole.values[key] for key in _OUTER_KEYS if whole.has(key)}
    return Settings({**whole.values, **text.values, **outer, "tie_word_embeddings": tied})


@dataclass(frozen=True)
class Settings:
    """One object of a JSON config. A key that is missing or null takes the default given.

    Where several keys are given, they are names of one value and the first that is set counts.
    """

    values: Mapping[str, object]
    path: str = ""  # of this object in the file, for messages
    file: str = "config.json"

    def with_defaults(self, **defaults: object) -> "Settings":
        """For the keys that are missing. One that is null stays so."""
        return replace(self, values={**defaults, **self.values})

    def overridden(self, **values: object) -> "Settings":
        """For the keys that a family ignores or derives."""
        return replace(self, values={**self.values, **values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def is_null(self, key: str) -> bool:
        return key in self.values and self.values[key] is None

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"is {json.dumps(self.values[key])[:80]}" if key in self.values else "is missing"
        raise CheckpointError(f"{self.path}{key} {found} in {self.file}; {expected}")

    def refuse_unknown(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                raise CheckpointError(
                    f"{self.file} has the option {self.path + key!r}, which may change the maths "
                    f"and is not supported; the supported ones are {', '.join(sorted(known))}"
                )

    def section(self, *keys: str) -> "Settings":
        key, value = self._find(keys, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return Settings(value, f"{self.path}{key}.", self.file)

    def flag(self, *keys: str, default: bool) -> bool:
        key, value = self._find(keys, default)
        if value not in (True, False):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def size(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = _MAX_SIZE
    ) -> int:
        key, value = self._find(keys, default)
        number = _number(value)
        if not (number.is_integer() and least <= number <= most):
            self.refuse(key, f"it must be a whole number from {least} to {most}")
        return int(number)

    def size_or_auto(self, key: str, auto: int) -> int:
        return auto if self.values.get(key) == "auto" else self.size(key, default=auto)

    def expanded(self, key: str, d_model: int) -> int:
        """A mixer's inner width, from its ratio to the model's."""
        width = self.number(key, default=2) * d_model
        if not 1 <= width <= _MAX_SIZE:
            self.refuse(key, f"it must give a width from 1 to {_MAX_SIZE}")
        return int(width)

    def layer_count(self, *keys: str, default: int) -> int:
        return self.size(*keys, default=default, most=_MAX_LAYERS)

    def number(self, *keys: str, default: float | None = None, positive: bool = False) -> float:
        """A finite number that is not negative."""
        key, value = self._find(keys, default)
        number = _number(value)
        if not 0 <= number < math.inf or (positive and number == 0):
            self.refuse(key, f"it must be a number {'above 0' if positive else 'of at least 0'}")
        return number

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        numbers = tuple(map(_number, self._items(key))) if self.has(key) else default
        if len(numbers) != len(default) or not all(map(math.isfinite, numbers)):
            self.refuse(key, f"it must be a list of {len(default)} numbers")
        return numbers

    def limits(self, *keys: str) -> tuple[float, float]:
        """A range `[low, high]`.

        Strict JSON has no infinity, so writers put null, text or a huge number in its place.
        """
        key, value = self._find(keys, [0.0, math.inf])
        ends = value if isinstance(value, list) and len(value) == 2 else [None, None]
        low = _number(ends[0])
        high = math.inf if ends[1] in (None, "inf", "Infinity") else _number(ends[1])
        if isinstance(ends[1], int | float) and ends[1] > _LARGEST_FP32:
            high = math.inf
        if not (low <= high and low <= _LARGEST_FP32):
            self.refuse(key, "it must be a range such as [0.0, Infinity]")
        return max(low, 0.0), high

    def indices(self, key: str) -> set[int]:
        numbers = [_number(item) for item in self._items(key)]
        if not all(number.is_integer() for number in numbers):
            self.refuse(key, "it must be a list of layer numbers")
        return set(map(int, numbers))

    def choice(self, *keys: str, among: Mapping[str, T], default: str | None = None) -> T:
        key, value = self._find(keys, default)
        if not isinstance(value, str) or value not in among:
            self.refuse(key, f"the supported values are {', '.join(among)}")
        return among[value]

    def layer_kinds(self, *keys: str, among: Mapping[str, T]) -> list[T] | None:
        """A list, or a string of letters, with an entry for each layer."""
        key, value = self._find(keys, None)
        if value is None:
            return None
        if not isinstance(value, list | str) or not 0 < len(value) <= _MAX_LAYERS:
            self.refuse(key, f"it must list from 1 to {_MAX_LAYERS} layers")
        for kind in value:
            if not isinstance(kind, str) or kind not in among:
                self.refuse(key, f"{kind!r} is not among the supported layers, {', '.join(among)}")
        return [among[kind] for kind in value]

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, object]:
        return next(((key, self.values[key]) for key in keys if self.has(key)), (keys[0], default))

    def _items(self, key: str) -> list[object]:
        _, value = self._find((key,), [])
        if not isinstance(value, list):
            self.refuse(key, "it must be a list")
        return value


def _number(value: object) -> float:
    """NaN, which fails every check, for what is not a number."""
    if isinstance(value, float):
        return value
    if isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 64:
        return float(value)
    return math.nan

"""Decoding an image with Pillow, and preparing it for a model."""

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError, printable
from ssmrt.runtime.format.task import ImageInput
from ssmrt.runtime.tasks.media import File, name_of, open_file, require_library

if TYPE_CHECKING:
    from PIL.Image import Image

# Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def prepare_image(source: object, spec: ImageInput, max_pixels: int) -> NDArray[np.float32]:
    """(channels, height, width), from a file, a Pillow image or uint8 (height, width[, 3 or 4])."""
    require_library("PIL", "reading images")
    from PIL import Image

    image = _eight_bits(_as_image(source, max_pixels)).convert(spec.channels.replace("BGR", "RGB"))
    if spec.resize is not None:
        size = _resized(image.size, spec.resize)
        if size[0] * size[1] > max_pixels:
            raise InputError(
                f"an image of {image.width} x {image.height} is too narrow: resized for the model, "
                f"it is over the limit of {max_pixels} pixels"
            )
        image = image.resize(size, Image.Resampling[spec.interpolation.upper()])
    if spec.crop is not None:
        height, width = spec.crop
        left, top = (_offset(m, spec) for m in (image.width - width, image.height - height))
        image = image.crop((left, top, left + width, top + height))
    values = np.atleast_3d(np.asarray(image, np.float32))
    values = values[..., ::-1] if spec.channels == "BGR" else values
    mean, std = np.array(spec.mean, np.float32), np.array(spec.std, np.float32)
    return np.ascontiguousarray(((values / 255 - mean) / std).transpose(2, 0, 1), np.float32)


def _as_image(source: object, max_pixels: int) -> "Image":
    from PIL import Image

    if isinstance(source, str | os.PathLike | bytes):
        return _decode(source, max_pixels)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.size:
        if source.ndim == 2 or source.shape[2:] in ((3,), (4,)):
            return Image.fromarray(source)
    elif isinstance(source, Image.Image) and all(source.size):
        return _upright(source)
    raise InputError(
        "an image must be a path, a file's bytes, a Pillow image or a uint8 array of "
        "(height, width, channels)"
    )


def _decode(file: File, max_pixels: int) -> "Image":
    from PIL import Image, UnidentifiedImageError

    too_large = InputError(f"{name_of(file)} is over the limit of {max_pixels} pixels; shrink it")
    with open_file(file) as stream:
        try:
            image = Image.open(stream, formats=_FORMATS)
            if image.width * image.height <= max_pixels:
                return _upright(image)  # which decodes it
        except Image.DecompressionBombError:
            pass
        except UnidentifiedImageError:
            raise InputError(
                f"{name_of(file)} is not an image of a known format; use {', '.join(_FORMATS)}"
            ) from None
        except Exception as error:  # noqa: BLE001 (a decoder fed damaged bytes may raise anything)
            reason = printable(str(error), 80)
            raise InputError(f"{name_of(file)} is a damaged image ({reason})") from None
    raise too_large


def _upright(image: "Image") -> "Image":
    """Pillow opens a 16-bit PGM as 32-bit integers, and a turned copy forgets its format."""
    from PIL import ImageOps

    is_deep_pgm = (image.format, image.mode) == ("PPM", "I")
    return ImageOps.exif_transpose(image.convert("I;16") if is_deep_pgm else image)


def _eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion would clip 16-bit grey to white."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError("the image has 32-bit values of no stated range; save it in 8 or 16 bits")
    return image


def _resized(size: tuple[int, int], wanted: int | tuple[int, int]) -> tuple[int, int]:
    """As Pillow's sizes are, both are (width, height)."""
    if not isinstance(wanted, int):
        return wanted[1], wanted[0]
    return wanted * size[0] // min(size), wanted * size[1] // min(size)


def _offset(margin: int, spec: ImageInput) -> int:
    """A negative margin pads the image with black."""
    if spec.crop_rounding == "down":
        return margin // 2
    return round(margin / 2) if margin >= 0 else -(-margin // 2)

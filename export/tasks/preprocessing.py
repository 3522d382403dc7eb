"""A checkpoint's preprocessing of images or audio, in the runtime's terms.

Each processor class of transformers has rules of its own. So a description is kept only if it is
seen to give what the processor gives.
"""

import importlib.util
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.tasks.choice import import_transformers
from ssmrt.export.tracing.trace import quiet
from ssmrt.models import CheckpointError, read_json
from ssmrt.models.checkpoint.location import Location
from ssmrt.runtime.format.task import AudioInput, ImageInput, LogMel
from ssmrt.runtime.tasks.audio import prepare_audio
from ssmrt.runtime.tasks.images import prepare_image
from ssmrt.runtime.tasks.media import MediaLimits

_FILE, _JOINT_FILE = "preprocessor_config.json", "processor_config.json"
_CTC_FILES = ("vocab.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# (height, width): landscape and portrait, narrow, large, and with odd and even margins.
_PROBE_SIZES = ((300, 451), (97, 61), (130, 171), (259, 224), (50, 50), (24, 130), (900, 820))
# torchvision resizes within a grey level or two of Pillow. A crop that is a pixel off is 40 or so.
_GREY_LEVELS = 3


def load_processor(locations: Sequence[Location], model_type: str, *, images: bool) -> Any:
    """transformers' image processor or feature extractor, or None if the checkpoint has none."""
    part = "image_processor" if images else "feature_extractor"
    for location in locations:
        location.fetch([_FILE, _JOINT_FILE])
        joint, own = location.folder / _JOINT_FILE, location.folder / _FILE
        values = read_json(joint).get(part) if joint.exists() else None
        if values := values or (read_json(own) if own.exists() else None):
            break
    else:
        return None
    if images and importlib.util.find_spec("PIL") is None:
        raise ExportError("exporting an image model needs ssmrt's [media] extra; install it")
    transformers = import_transformers()
    if images:
        auto, options = transformers.AutoImageProcessor, {"backend": "pil"}
    else:
        auto, options = transformers.AutoFeatureExtractor, {}
    return _from_files(auto, {_FILE: values}, model_type, options)


def _from_files(auto: Any, files: dict[str, Any], model_type: str, options: dict[str, str]) -> Any:
    """From a folder of nothing else, so that transformers finds plain UTF-8 and no code."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        for name, values in (files | {"config.json": {"model_type": model_type}}).items():
            Path(folder, name).write_text(json.dumps(values), encoding="utf-8")
        try:
            return auto.from_pretrained(folder, trust_remote_code=False, **options)
        except Exception as error:  # each class validates in its own way
            raise CheckpointError(
                f"transformers cannot read the checkpoint's {next(iter(files))} "
                f"({first_line(error).replace(folder, 'its folder')}); repair or remove it"
            ) from error


def image_preprocessing(processor: Any) -> ImageInput | None:
    from PIL import Image

    def process(image: Any) -> Any:
        return processor(image, return_tensors="np")["pixel_values"][0]

    def centre(colour: tuple[int, int, int]) -> Any:
        values = process(Image.new("RGB", (64, 64), colour)).astype(np.float64)
        return values[..., values.shape[-2] // 2, values.shape[-1] // 2]

    # Rescaling, normalising and reordering come to one line for each channel, which is measured.
    try:
        black, white, red = centre((0, 0, 0)), centre((255, 255, 255)), centre((255, 0, 0))
    except (KeyError, TypeError, ValueError):  # it needs more than an RGB image, or gives no pixels
        return None
    if black.shape != (3,) or (black == white).any():
        return None
    resample = getattr(processor, "resample", None)
    colours = ImageInput(
        interpolation=Image.Resampling(2 if resample is None else resample).name.lower(),  # type: ignore[arg-type]
        crop_rounding="down",
        channels="BGR" if red[0] == black[0] else "RGB",
        mean=tuple((-black / (white - black)).tolist()),
        std=tuple((1 / (white - black)).tolist()),
    )
    made = process(Image.new("RGB", (64, 80))).shape[1:]
    shapes = itertools.product(_resizes(processor, made), (None, made))
    return first_equal((replace(colours, resize=r, crop=c) for r, c in shapes), process)


def _resizes(processor: Any, made: tuple[int, int]) -> Iterator[int | tuple[int, int] | None]:
    size = dict(getattr(processor, "size", None) or {})
    if size.get("height") and size.get("width"):
        yield size["height"], size["width"]
    side = size.get("shortest_edge") or made[0]
    larger = int(side / (getattr(processor, "crop_pct", None) or 0.875))
    yield from (made, side, larger, (larger, larger), None)


def first_equal(
    candidates: Iterable[ImageInput], process: Callable[[Any], Any]
) -> ImageInput | None:
    """The first that gives what `process` does from a Pillow image."""
    from PIL import Image

    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (*s, 3), np.uint8)) for s in _PROBE_SIZES]
    expected = [np.asarray(process(image)) for image in images]

    def is_equal(spec: ImageInput, image: Any, wanted: Any) -> bool:
        made = prepare_image(image, spec, MediaLimits().max_pixels)
        limit = _GREY_LEVELS / 255 / min(map(abs, spec.std))
        return made.shape == wanted.shape and bool(np.abs(made - wanted).max() <= limit)

    pairs = list(zip(images, expected, strict=True))
    return next((spec for spec in candidates if all(is_equal(spec, *pair) for pair in pairs)), None)


def probe_clip(sample_rate: int, seconds: float = 0.5) -> Any:
    noise = np.random.default_rng(0).standard_normal(int(sample_rate * seconds))
    return (0.05 + 0.1 * noise).astype(np.float32)


def audio_features(extractor: Any, name: str, seconds: float = 0.5) -> Any:
    """The model's input `name` for `probe_clip`, without a batch axis."""
    rate = extractor.sampling_rate
    return extractor(probe_clip(rate, seconds), sampling_rate=rate, return_tensors="np")[name][0]


def audio_preprocessing(extractor: Any, name: str) -> AudioInput | None:
    normalize = bool(getattr(extractor, "do_normalize", False))
    spec = AudioInput(sample_rate=extractor.sampling_rate, normalize=normalize)
    sounds = import_transformers().audio_utils
    if type(extractor).__name__ == "WhisperFeatureExtractor":
        window = sounds.window_function(extractor.n_fft, "hann")
        mel = LogMel(
            style="whisper",
            window=tuple(window.tolist()),
            hop=extractor.hop_length,
            filters=tuple(map(tuple, extractor.mel_filters.T.tolist())),
            frames=extractor.nb_max_frames,
            mean=-4,
            std=4,
        )
        spec = replace(spec, spectrogram=mel)
    elif type(extractor).__name__ == "ASTFeatureExtractor":
        bands = (257, extractor.num_mel_bins, 20, spec.sample_rate // 2, spec.sample_rate)
        filters = sounds.mel_filter_bank(*bands, mel_scale="kaldi", triangularize_in_mel_space=True)
        mel = LogMel(
            style="kaldi",
            window=tuple(np.hanning(400).tolist()),
            hop=160,
            filters=tuple(map(tuple, filters.T.tolist())),
            frames=extractor.max_length,
            mean=extractor.mean if normalize else 0,
            std=2 * extractor.std if normalize else 1,
        )
        spec = replace(spec, normalize=False, spectrogram=mel)
    elif type(extractor).__name__ == "SeamlessM4TFeatureExtractor":
        mel = LogMel(
            style="seamless",
            window=tuple(extractor.window.tolist()),
            hop=160,
            filters=tuple(map(tuple, extractor.mel_filters.T.tolist())),
        )
        spec = replace(spec, normalize=False, spectrogram=mel)
    for seconds in (0.5, 1.3):
        made = prepare_audio(probe_clip(spec.sample_rate, seconds), spec)
        wanted = audio_features(extractor, name, seconds)
        if made.shape != wanted.shape or not np.allclose(made, wanted, atol=1e-3):
            return None
    return spec


def ctc_labels(
    locations: Sequence[Location], model_type: str, count: int
) -> tuple[list[str], bool] | None:
    """The text of each token, and whether spaces are cleaned up. None without a vocabulary."""
    for location in locations:
        location.fetch(_CTC_FILES)
        paths = [location.folder / name for name in _CTC_FILES]
        if paths[0].exists():
            break
    else:
        return None
    files = {path.name: read_json(path) for path in paths if path.exists()}
    tokenizer = _from_files(import_transformers().AutoTokenizer, files, model_type, {})
    if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
        return None
    spelt = {tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    spelt[tokenizer.pad_token] = ""
    labels = [spelt.get(t, t) for t in tokenizer.convert_ids_to_tokens(list(range(count)))]
    if tokenizer.do_lower_case:
        labels = [label.lower() for label in labels]
    return labels, bool(tokenizer.clean_up_tokenization_spaces)

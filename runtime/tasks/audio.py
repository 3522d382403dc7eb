"""Decoding and resampling audio with FFmpeg, through PyAV, and preparing it for a model."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.task import AudioInput, LogMel
from ssmrt.runtime.tasks.media import File, name_of, open_file, require_library

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]

# Only formats that hold their own samples. A playlist would make FFmpeg open what it names.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska",
    "protocol_whitelist": "none",
}
_SAMPLE_RATES = range(1000, 384_001)
_MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_PREEMPHASIS = 0.97


def read_audio(source: object, sample_rate: int | None, max_seconds: float) -> tuple[Samples, int]:
    """Mono samples and their rate: `sample_rate`, or if that is None the file's own.

    `source` is a file, or an array of samples that have that rate already.
    """
    if isinstance(source, str | os.PathLike | bytes):
        samples, sample_rate = _decode(source, sample_rate, max_seconds)
    elif isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype.kind == "f":
        assert sample_rate is not None
        samples = source.astype(np.float32)
        if len(samples) > max_seconds * sample_rate:
            raise _too_long(max_seconds)
    else:
        raise InputError(
            f"audio must be a path, a file's bytes, or a flat array of floats at {sample_rate} Hz"
        )
    if not len(samples):
        raise InputError("the audio has no samples")
    if not np.isfinite(samples).all():
        raise InputError("the audio has samples that are not finite")
    return samples, sample_rate


def prepare_audio(samples: Samples, spec: AudioInput) -> Samples:
    if spec.normalize:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
    if (mel := spec.spectrogram) is None:
        return samples
    style = {"kaldi": _kaldi, "whisper": _whisper, "seamless": _seamless}[mel.style]
    return ((style(samples, mel) - mel.mean) / mel.std).astype(np.float32)


def _kaldi(samples: Samples, mel: LogMel) -> NDArray[np.float64]:
    if len(samples) < (least := len(mel.window) + mel.hop):
        raise InputError(f"the audio is too short; it needs {least} samples or more")
    frames = _frames(samples, mel)
    frames -= frames.mean(1, keepdims=True)
    frames -= _PREEMPHASIS * np.pad(frames[:, :-1], ((0, 0), (1, 0)), "edge")
    logarithms = np.log(np.maximum(_mel_power(frames, mel), np.finfo(np.float32).eps))
    return np.pad(logarithms, ((0, (mel.frames or len(frames)) - len(frames)), (0, 0)))


def _seamless(samples: Samples, mel: LogMel) -> NDArray[np.float64]:
    """A last frame that has no partner is left out, where transformers masks it."""
    values = _kaldi(samples * np.float32(1 << 15), mel)
    values = (values - values.mean(0)) / np.sqrt(values.var(0, ddof=1) + 1e-7)
    return np.reshape(values[: len(values) // 2 * 2], (len(values) // 2, -1))


def _whisper(samples: Samples, mel: LogMel) -> NDArray[np.float64]:
    length = mel.frames * mel.hop if mel.frames else len(samples)
    whole = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    frames = _frames(np.pad(whole, len(mel.window) // 2, "reflect"), mel)
    logarithms = np.log10(np.maximum(_mel_power(frames, mel), 1e-10)).T
    return np.asarray(np.maximum(logarithms, logarithms.max() - 8))


def _frames(samples: Samples, mel: LogMel) -> NDArray[np.float64]:
    windows = np.lib.stride_tricks.sliding_window_view(samples, len(mel.window))
    return windows[:: mel.hop][: mel.frames].astype(np.float64)


def _mel_power(frames: NDArray[np.float64], mel: LogMel) -> NDArray[np.float64]:
    filters = np.array(mel.filters)
    spectrum = np.fft.rfft(frames * np.array(mel.window), 2 * (filters.shape[1] - 1))
    return np.asarray(np.abs(spectrum) ** 2 @ filters.T)


def _decode(file: File, sample_rate: int | None, max_seconds: float) -> tuple[Samples, int]:
    require_library("av", "reading audio")
    import av

    parts, count = [np.empty(0, np.float32)], 0
    with open_file(file) as stream:
        try:
            for part, sample_rate in _mono_frames(stream, sample_rate):  # noqa: B020
                parts.append(part)
                if (count := count + len(part)) > max_seconds * sample_rate:
                    raise _too_long(max_seconds)
        except InputError:
            raise
        except (av.FFmpegError, OSError, ValueError, IndexError):
            raise InputError(
                f"{name_of(file)} is damaged, or is not audio of a known format; use WAV, FLAC, "
                "MP3, Ogg, M4A, WebM or AIFF"
            ) from None
    return np.concatenate(parts), sample_rate or 0


def _mono_frames(stream: BinaryIO, sample_rate: int | None) -> Iterator[tuple[Samples, int]]:
    """Channels are averaged. FFmpeg's own mix would make a stereo copy of a clip louder."""
    import av

    with av.open(stream, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        track = container.streams.audio[0]
        # Files that were joined end to end may differ in their rates and channels.
        for (own_rate, *_), frames in itertools.groupby(
            _decoded(container.demux(track)), lambda f: (f.rate, f.layout.name, f.format.name)
        ):
            if own_rate not in _SAMPLE_RATES:
                raise InputError(f"the audio's rate of {own_rate} Hz is outside 1 to 384 kHz")
            sample_rate = sample_rate or own_rate
            resampler = av.AudioResampler("flt", rate=sample_rate)
            for frame in itertools.chain(frames, [None]):
                for done in resampler.resample(frame):
                    channels = done.to_ndarray().reshape(done.samples, -1)
                    yield channels.mean(1, np.float32), done.sample_rate


def _decoded(packets: Iterable["av.Packet[av.AudioStream]"]) -> Iterator["av.AudioFrame"]:
    """An MP3 may have tags between its frames, and anything after the last. Other bytes that do
    not decode are lost sound, and raise."""
    import av

    fault = None
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            if packet.stream.codec_context.codec.canonical_name != "mp3":
                raise
            fault = fault if bytes(packet).startswith(_MP3_TAGS) else error
            continue
        if frames and fault:
            raise fault
        yield from frames


def _too_long(max_seconds: float) -> InputError:
    return InputError(f"the audio is over the limit of {max_seconds:.4g} seconds; split it")

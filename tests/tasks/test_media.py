"""Decoding and preparing images and audio, as people really save them."""

import io

import av
import numpy as np
import pytest
import transformers as T
from PIL import Image

from ssmrt.export.tasks.preprocessing import image_preprocessing
from ssmrt.runtime import ImageInput, InputError
from ssmrt.runtime.tasks.audio import read_audio
from ssmrt.runtime.tasks.images import prepare_image
from tests.tasks.tiny import image_file, picture, tones, wav_file

PLAIN = ImageInput()


def pixels(source, spec=PLAIN, limit=10_000_000):
    return prepare_image(source, spec, limit)


@pytest.mark.parametrize(
    "name",
    [
        *("ViT", "CLIP", "MobileViT"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("ConvNext", "DeiT", "Levit", "PoolFormer", "EfficientNet")
        ),
    ],
)
def test_preprocessing_equals_the_image_processors(name):
    processor = getattr(T, f"{name}ImageProcessorPil")()
    spec = image_preprocessing(processor)
    for image in (picture(333, 500), picture(77, 40)):
        expected = processor(image, return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(pixels(image, spec), expected, atol=1e-4)


def test_a_processor_that_does_more_is_not_imitated():
    size = {"shortest_edge": 40, "longest_edge": 70}
    assert image_preprocessing(T.ViTImageProcessorPil(size=size)) is None
    assert image_preprocessing(T.DonutImageProcessorPil(size={"height": 64, "width": 48})) is None


def test_an_image_is_the_same_however_it_was_saved():
    image, grey = picture(), picture().convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    for same in (
        image_file(image, "BMP"),
        image_file(image, "TIFF"),
        image_file(image, "WEBP", lossless=True),
        image_file(image.convert("RGBA")),
        image_file(image.transpose(Image.Transpose.ROTATE_90), exif=turned),
        np.asarray(image),
    ):
        np.testing.assert_array_equal(pixels(same), pixels(image))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for same in (
        image_file(grey),
        image_file(grey.convert("P")),
        *(image_file(deep, kind) for kind in ("PNG", "TIFF", "PPM")),
    ):
        np.testing.assert_array_equal(pixels(same), pixels(grey.convert("RGB")))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not an image"),
        (image_file(picture(), "EPS"), "not an image"),
        (image_file(picture(), "JPEG")[:900], "damaged"),
        (image_file(Image.new("1", (4000, 4000))), "over the limit of 10000000 pixels"),
        (image_file(Image.new("1", (20000, 1))), "too narrow"),
        (np.zeros((4, 4, 3)), "uint8"),
        ("no such picture.png", "cannot read"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        pixels(source, ImageInput(resize=224))


def encoded(container, codec, rate):
    with av.open(stream := io.BytesIO(), "w", format=container) as file:
        track = file.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(rate)[None], "flt", "mono")
        frame.rate, frame.pts = rate, 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return stream.getvalue()


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda: wav_file(tones()), 0),
        (lambda: wav_file(tones(), channels=2), 0),
        (lambda: wav_file(tones(44100), 44100, channels=6), 1e-3),
        (lambda: wav_file(tones(8000), 8000), 1e-3),
        (lambda: encoded("wav", "pcm_s24le", 48000), 1e-3),
        (lambda: encoded("flac", "flac", 16000), 1e-4),
        (lambda: encoded("mp3", "mp3", 44100), 3e-2),
        (lambda: encoded("webm", "libopus", 48000), 5e-2),
        (lambda: encoded("ogg", "libopus", 48000), 5e-2),
        (lambda: encoded("ipod", "aac", 44100), 5e-2),
    ],
)
def test_audio_is_the_same_however_it_was_saved(make, tolerance):
    samples, rate = read_audio(make(), 16000, 1)
    assert rate == 16000
    np.testing.assert_allclose(samples[: len(tones())], tones(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not audio"),
        (image_file(picture()), "not audio"),
        (wav_file(tones()[:0]), "no samples"),
        (wav_file(tones(seconds=1.1)), "over the limit of 1 seconds"),
        (tones(seconds=1.1), "over the limit of 1 seconds"),
        (np.array([0, np.nan]), "not finite"),
        (np.zeros(9, np.int16), "floats at 16000 Hz"),
    ],
    ids=range(7),
)
def test_bad_audio_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_audio(source, 16000, 1)


@pytest.mark.parametrize("tail", [bytes(3000), b"LYRICSBEGININD0000210000021LYRICS200"])
def test_what_follows_an_mp3s_last_frame_is_ignored(tail):
    clip = encoded("mp3", "mp3", 44100)
    expected, found = (read_audio(file, 16000, 1)[0] for file in (clip, clip + tail))
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize("rate", [44100, 22050])
@pytest.mark.parametrize("between", [b"", b"TAG" + bytes(125)])
def test_mp3s_that_were_joined_give_both_clips(rate, between):
    joined = encoded("mp3", "mp3", 44100) + between + encoded("mp3", "mp3", rate)
    for half in np.array_split(read_audio(joined, 16000, 1)[0], 2):
        assert np.correlate(half, tones()).max() > 0.9 * (tones() ** 2).sum()


def test_an_mp3_with_sound_missing_is_refused():
    clip = encoded("mp3", "mp3", 44100)
    middle = len(clip) // 2
    with pytest.raises(InputError, match="damaged"):
        read_audio(clip[:middle] + b"x" * 500 + clip[middle + 500 :], 16000, 1)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(wav_file(tones()))
    with pytest.raises(InputError, match="not audio"):
        read_audio(b"ffconcat version 1.0\nfile a.wav\n", 16000, 1)

"""Trained models from the Hugging Face hub, against transformers on the same tensors and files."""

import shutil
from importlib import resources

import numpy as np
import pytest
import torch
import transformers as T
from PIL import Image

from ssmrt.export import export_checkpoint
from ssmrt.export.module.sources import export_source
from ssmrt.models import CheckpointError
from ssmrt.runtime import Pipeline, Session

pytestmark = pytest.mark.slow

TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Hi!",
    "Der Bär ist das Wappentier von Berlin; 柏林 is its name in Chinese. 🐻",
    "A long report on the rivers, lakes and canals of Brandenburg. " * 60,
]


def exported(name, folder):
    try:
        print(export_checkpoint(name, folder))
    except CheckpointError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(f"needs {name} from the Hugging Face hub")
    return Pipeline(folder, "cpu")


def check_tensors(folder, model, feeds, name, where=...):
    with torch.no_grad(), Session(folder, "cpu") as session:
        expected = model(**feeds)[name].numpy()[where]
        found = session.run({key: value.numpy() for key, value in feeds.items()})[name][where]
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    print(
        f"{name}: relative L2 {error:.1e}, largest difference {np.abs(found - expected).max():.1e}"
    )
    assert error < 1e-4


@pytest.fixture
def photos():
    folder = resources.files("sklearn.datasets.images")
    return [str(folder / name) for name in ("china.jpg", "flower.jpg")]


@pytest.fixture
def timm():
    try:
        import timm
    except (ImportError, RuntimeError):
        pytest.skip("needs timm, and a torchvision built for this torch")
    return timm


def test_minilm(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    pipeline = exported(name, tmp_path)
    assert pipeline.task.batching == "packed"
    feeds = T.AutoTokenizer.from_pretrained(name)(TEXTS[:3], padding=True, return_tensors="pt")
    real = feeds["attention_mask"].numpy() != 0
    check_tensors(tmp_path, T.AutoModel.from_pretrained(name), feeds, "last_hidden_state", real)
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(pipeline.embed(TEXTS), expected, atol=1e-5)


def test_ms_marco(tmp_path):
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    pipeline, theirs = exported(name, tmp_path), T.pipeline("text-classification", name)
    assert pipeline.task.batching == "packed"
    feeds = theirs.tokenizer([query] * 4, TEXTS, padding=True, truncation=True, return_tensors="pt")
    check_tensors(tmp_path, theirs.model, feeds, "logits")
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(pipeline.rerank(query, TEXTS), expected, atol=1e-4)
    score = theirs({"text": query, "text_pair": TEXTS[0]})["score"]
    assert pipeline.classify((query, TEXTS[0])).score == pytest.approx(score, abs=1e-5)


def test_e5(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "intfloat/e5-small-v2"
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(exported(name, tmp_path).embed(TEXTS), expected, atol=1e-5)


def test_sst2(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline, theirs = exported(name, tmp_path), T.pipeline("text-classification", name)
    assert [(each.label, each.score) for each in pipeline.classify(TEXTS, truncate=-1)] == [
        (each["label"], pytest.approx(each["score"], abs=1e-4))
        for each in theirs(TEXTS, truncation=True)
    ]


def test_ner(tmp_path):
    name, text = "dslim/bert-base-NER", "Wolfgang Müller left São Paulo for New York City."
    found = exported(name, tmp_path).find_entities(text)
    expected = T.pipeline("ner", name, aggregation_strategy="simple")(text)
    assert len(found) == 3
    assert [(e.label, e.start, e.end, e.score) for e in found] == [
        (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4))
        for e in expected
    ]


def check_image_classifier(name, folder, photos):
    pipeline, theirs = exported(name, folder), T.pipeline("image-classification", name)
    feeds = theirs.image_processor([Image.open(path) for path in photos], return_tensors="pt")
    check_tensors(folder, theirs.model, feeds, "logits")
    for found, expected in zip(pipeline.classify(photos), theirs(photos), strict=True):
        print(found, expected[0])
        assert found.label == expected[0]["label"]
        assert found.score == pytest.approx(expected[0]["score"], abs=1e-2)
    return pipeline


def test_vit(tmp_path, photos):
    check_image_classifier("google/vit-base-patch16-224", tmp_path, photos)


def test_resnet18_by_its_hub_id_and_by_its_name_in_timm(tmp_path, photos, timm):
    expected = check_image_classifier("timm/resnet18.a1_in1k", tmp_path, photos).classify(photos[0])
    export_source("timm:resnet18.a1_in1k", tmp_path / "named.onnx")
    found = Pipeline(tmp_path / "named.onnx").classify(photos[0])
    assert found.label.startswith(expected.label)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_wav2vec2(tmp_path, shared):
    name, path = "facebook/wav2vec2-base-960h", shared / "real/speech/Front_Center.wav"
    if not (path.exists() and shutil.which("ffmpeg")):
        pytest.skip("needs real/speech, and ffmpeg for transformers' pipeline")
    pipeline, theirs = exported(name, tmp_path), T.pipeline("automatic-speech-recognition", name)
    samples = T.pipelines.audio_utils.ffmpeg_read(path.read_bytes(), 16000)
    feeds = theirs.feature_extractor(samples, sampling_rate=16000, return_tensors="pt")
    check_tensors(tmp_path, theirs.model, feeds, "logits")
    print(text := pipeline.transcribe(path))
    assert text == theirs(str(path))["text"]
    assert text.startswith("FRONT")

"""`ssmrt run` on texts and media files, and `ssmrt export` of a module that brings its task."""

import json

import numpy as np
import pytest

from ssmrt.runtime import Pipeline
from tests.runtime.variants import save_graph
from tests.tasks import tiny
from tests.tasks.tiny import TEXTS

MODULE = """
import torch
from ssmrt.runtime import ImageInput

def build():
    model = torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.Flatten())
    task = {"preprocessing": ImageInput(resize=(4, 4)), "labels": ["red", "green", "blue"]}
    return model, (torch.randn(2, 3, 4, 4),), {"dynamic_shapes": [{0: "batch"}], **task}
"""


def records(result):
    assert result[0] == 0, result
    return list(map(json.loads, result[1].splitlines()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_texts_gives_a_vector_for_each_line(ssmrt, task_model, tmp_path, encoding):
    made, path = task_model("embedder"), tmp_path / "texts.txt"
    path.write_bytes(("\r\n".join(TEXTS[:3]) + "\r\n\r\n").encode(encoding))
    assert ssmrt("run", made.folder, "-i", path, "-o", tmp_path / "o.npz")[0] == 0
    expected = made.model.encode(TEXTS[:3])
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["embeddings"], expected, atol=1e-5)
    np.testing.assert_allclose(records(ssmrt("run", made.folder, "-i", path)), expected, atol=1e-5)


@pytest.mark.slow
def test_each_task_prints_its_result(ssmrt, task_model, tmp_path):
    tiny.picture().save(image := tmp_path / "a.png")
    (audio := tmp_path / "a.wav").write_bytes(tiny.wav_file(tiny.tones()))
    vit, speech, reranker, tagger = (
        task_model(n).folder for n in ("vit", "speech", "reranker", "tagger")
    )
    found = Pipeline(vit).classify(image)
    assert ssmrt("run", vit, "-i", image, "--top", 1)[1] == f"{found.score:.4f}  {found.label}\n"
    assert ssmrt("run", speech, "-i", audio)[1] == Pipeline(speech).transcribe(audio) + "\n"
    ranked = records(ssmrt("run", reranker, "--query", "cat", "-t", "a", "-t", "the", "--json"))
    scores = Pipeline(reranker).rerank("cat", ["a", "the"])
    assert [each["index"] for each in ranked] == np.argsort(-scores).tolist()
    (tagged,) = records(ssmrt("run", tagger, "-t", TEXTS[2], "--json"))
    assert [e["text"] for e in tagged["entities"]] == [
        e.text for e in Pipeline(tagger).find_entities(TEXTS[2])
    ]
    assert "transcription" in ssmrt("inspect", speech)[1]
    for arguments, cause in [
        ((vit, "-t", "cat"), "takes image"),
        ((vit, "-i", audio), "not an image"),
        ((tagger, "-i", image), "not UTF-8 text"),
        ((tagger, "-i", "the cat"), "--text"),
        ((tagger,), "no input"),
    ]:
        status, _, error = ssmrt("run", *arguments)
        assert (status, cause in error, error.count("\n")) == (2, True, 1), error


def test_a_bare_model_gets_an_audio_files_samples_but_no_image(ssmrt, tmp_path):
    model = save_graph(tmp_path / "m.onnx", "m (float[1, n] x) => (float[1, n] y) { y = Neg(x) }")
    (tmp_path / "a.wav").write_bytes(tiny.wav_file(tiny.tones(8000), 8000))
    status, _, note = ssmrt("run", model, "-i", tmp_path / "a.wav", "-o", tmp_path / "o.npz")
    assert status == 0 and "8000 Hz" in note
    np.testing.assert_array_equal(np.load(tmp_path / "o.npz")["y"], -tiny.tones(8000)[None])
    tiny.picture().save(tmp_path / "a.png")
    assert (
        "attach_task" in ssmrt("run", model, "-i", tmp_path / "a.png", "-o", tmp_path / "o.npz")[2]
    )


@pytest.mark.slow
def test_a_function_gives_its_module_preprocessing_and_labels(ssmrt, tmp_path):
    (tmp_path / "colours.py").write_text(MODULE)
    status, report, _ = ssmrt("export", f"{tmp_path}/colours.py:build", "-o", tmp_path / "out")
    assert status == 0 and "gives labels" in report and ".ssmrt" not in report
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.onnx"]
    assert (
        Pipeline(tmp_path / "out").classify(np.full((9, 7, 3), (9, 0, 200), "u1")).label == "blue"
    )

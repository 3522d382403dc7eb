"""Whole models on onnxruntime's OpenVINO provider. `make backends` runs these."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

from ssmrt.export import export
from ssmrt.models import DepthwiseClassifier, VisionMamba
from ssmrt.runtime import Generator, Sampling, Session
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.ort.loaded_model import LoadedModel
from tests.export.agreement import assert_agrees, relative_error
from tests.runtime.variants import save_graph

OPENVINO = "OpenVINOExecutionProvider"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        OPENVINO not in ort.get_available_providers(),
        reason="needs onnxruntime-openvino, which 'make backends' installs",
    ),
]


@pytest.mark.parametrize("name", ["mamba1", "mamba2", "mamba3_siso", "mamba3_mimo", "hybrid"])
def test_a_language_model_gives_upstreams_logits_and_text(exported, checkpoint, name):
    upstream = np.load(checkpoint(name) / "expected.npz")
    prompt, greedy = upstream["prompt_ids"][0].tolist(), upstream["greedy_ids"][0].tolist()
    with Generator(exported(name), OPENVINO, threads=1) as generator:
        logits = generator.logits(upstream["input_ids"][0].tolist())
        assert relative_error(logits, upstream["logits"][0]) < 1e-4
        prompts = [prompt, prompt + greedy[:9], prompt + greedy[:30]]
        results = generator.generate(prompts, Sampling(max_tokens=18, temperature=0))
    assert [list(r.token_ids) for r in results] == [greedy[at : at + 18] for at in (0, 9, 30)]


def test_the_projections_are_openvinos_work(exported):
    model = LoadedModel(read_model_file(exported("mamba2")), OPENVINO, 1, record_placement=True)
    parts = model.session.get_provider_graph_assignment_info()
    takers = {part.ep_name for part in parts for n in part.get_nodes() if n.op_type == "Gemm"}
    assert takers == {OPENVINO}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DepthwiseClassifier, {"widths": (16, 32), "depths": (2, 2)}),
        (VisionMamba, {"image_size": 64, "patch_size": 8, "d_model": 32, "depth": 3}),
    ],
)
def test_a_vision_model_agrees_with_pytorch_as_the_batch_changes(tmp_path, kind, options):
    torch.manual_seed(0)
    model, path = kind(classes=10, **options).eval(), tmp_path / "vision.onnx"
    export(model, torch.randn(2, 3, 64, 64), path, dynamic_shapes=[{0: "batch"}])
    batches = [torch.randn(size, 3, 64, 64) for size in (1, 3, 2, 8, 1)]
    assert_agrees(path, model, *batches, devices=[OPENVINO])


def test_a_models_own_branches_and_loops_give_the_right_values(tmp_path):
    graph = """net (float[n, 4] x, bool c) => (float[n, 4] y) <int64 two = {2}, bool on = {1}> {
        a = Relu(x)
        b = If(c)<
            then_branch = square () => (float[n, 4] u) { u = Mul(a, a) },
            else_branch = negate () => (float[n, 4] v) { v = Neg(a) }>
        y = Loop(two, on, b)<body = add (int64 i, bool go, float[n, 4] sum)
            => (bool again, float[n, 4] next) { again = Identity(go)  next = Add(sum, x) }>
    }"""
    session = Session(save_graph(tmp_path / "net.onnx", graph, opsets='"": 20'), OPENVINO, 1)
    for size, c in [(2, True), (2, False), (5, False), (5, True), (9, True), (1, False)]:
        x = np.random.default_rng(size).normal(size=(size, 4)).astype(np.float32)
        a = np.maximum(x, 0)
        expected = (a * a if c else -a) + 2 * x
        np.testing.assert_allclose(session.run({"x": x, "c": c})["y"], expected, atol=1e-5)

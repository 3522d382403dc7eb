"""Exports of trained checkpoints, against what upstream computed for them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ssmrt.runtime import Generator, Sampling, library_path

NAMES = ["mamba2", "mamba1", "hybrid", "mamba3_siso", "mamba3_mimo"]
ON_GPU = [pytest.param(device, marks=pytest.mark.cuda) for device in ("cuda", "cuda:nodes")]
DEVICES = ["cpu", "cpu:nodes", "portable", *ON_GPU]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def upstream(name, checkpoint):
    with np.load(checkpoint(name) / "expected.npz") as arrays:
        return {key: arrays[key][0] for key in arrays if arrays[key].ndim}


@pytest.mark.parametrize("device", DEVICES)
def test_logits_and_greedy_tokens_are_upstreams(name, upstream, exported, device):
    with Generator(exported(name), device=device) as generator:
        assert error(generator.logits(upstream["input_ids"]), upstream["logits"]) < 1e-4
        greedy = Sampling(max_tokens=len(upstream["greedy_ids"]), temperature=0)
        result = generator.generate(upstream["prompt_ids"], greedy)
    assert list(result.token_ids) == upstream["greedy_ids"].tolist()


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *ON_GPU])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_16_bit_logits_are_near_upstreams(name, upstream, exported, dtype, device):
    with Generator(exported(name, dtype), device=device) as generator:
        assert error(generator.logits(upstream["input_ids"]), upstream["logits"]) < 3e-2


@pytest.mark.parametrize("library", [False, True])
def test_plain_onnxruntime_runs_the_file_with_present_fed_back(name, upstream, exported, library):
    options = ort.SessionOptions()
    if library:
        options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(exported(name) / "model.onnx", options, ["CPUExecutionProvider"])
    inputs = {value.name: value.shape for value in session.get_inputs()}
    pages = 6
    feeds = {
        key: np.full([pages if shape[0] == "pages" else 1, *shape[1:]], np.nan, np.float32)
        for key, shape in inputs.items()
        if key.startswith("past.")
    }
    if "block_table" in inputs:
        feeds["block_table"] = np.arange(pages, dtype=np.int32)[None]
    names = [value.name for value in session.get_outputs()]
    logits, consumed = [], 0
    for ids in np.split(upstream["input_ids"], [1, 2, 131, 332]):
        indices = {"offsets": [0, len(ids)], "slots": [0], "past_lengths": [consumed]}
        indices["logit_rows"] = range(len(ids))
        feeds |= {"input_ids": ids} | {k: np.array(v, np.int32) for k, v in indices.items()}
        results = dict(zip(names, session.run(names, feeds), strict=True))
        logits.append(results.pop("logits"))
        feeds |= {key.replace("present.", "past."): pool for key, pool in results.items()}
        consumed += len(ids)
    assert error(np.concatenate(logits), upstream["logits"]) < 1e-4


def test_the_file_is_valid_onnx_with_a_body_for_each_of_our_nodes(name, exported):
    path = exported(name) / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    ours = {(n.op_type, n.overload) for n in model.graph.node if n.domain == "ai.ssmrt"}
    assert ours <= {(function.name, function.overload) for function in model.functions}
    assert {node.domain for node in model.graph.node} == {"", "ai.ssmrt"}
    assert not {node.op_type for node in model.graph.node} & {"Loop", "Scan"}


def test_the_graph_has_the_packed_signature(exported):
    graph = onnx.load(exported("mamba2") / "model.onnx", load_external_data=False).graph
    pools = [f"{layer}.{kind}" for layer in range(3) for kind in ("conv", "ssm")]
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    assert types == {
        "input_ids": onnx.TensorProto.INT64,
        **dict.fromkeys(["offsets", "slots", "past_lengths", "logit_rows"], onnx.TensorProto.INT32),
        **{f"past.{pool}": onnx.TensorProto.FLOAT for pool in pools},
    }
    assert [value.name for value in graph.output] == ["logits", *(f"present.{p}" for p in pools)]
    ours = {node.op_type for node in graph.node if node.domain}
    assert ours == {"SSDScan", "CausalConv1d", "RMSNorm"}


def test_a_tied_embedding_is_stored_once(exported):
    parameters = 387_016  # of which the embedding is 8%
    assert (exported("mamba2") / "model.onnx.data").stat().st_size < 1.03 * 4 * parameters

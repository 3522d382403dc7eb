"""The bodies on OpenVINO and in the browser, against the reference. `make backends` runs these.

Providers keep shapes and buffers between runs, so each case is several calls through one session,
among them calls that take different branches to results of one shape.
"""

import base64

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from ssmrt.runtime import Session
from tests.chromium import chromium, serving_example
from tests.custom_ops import problems
from tests.custom_ops.batches import dense, packed
from tests.custom_ops.calls import assert_close
from tests.custom_ops.one_node import fixed_axes, portable_model

pytestmark = pytest.mark.slow

TOLERANCE = 5e-4  # WebGPU allows its sine and cosine an error of 2^-11
ROUNDED_INPUTS = 3e-2  # an expert's two products, as for our kernels
LENGTHS = [(130,), (9,), (1,), (128,), (64, 64), (70, 1, 0), (1, 1, 1), (150,), (1,)]
PACKED = [packed(*lengths) for lengths in LENGTHS]
DENSE = [dense(2, 70), dense(1, 1), dense(1, 130), dense(2, 70)]
TOKENS = [(9,), (1,), (40,), (9,)]
SPANS = [[(0, 9)], [(9, 1)], [(5, 140), (3, 1)], [(4, 1), (0, 1), (17, 1)], [(10, 1)]]

CASES = {
    "ssd_scan": (PACKED, problems.ssd_scan),
    "ssd_scan_dense": (DENSE, problems.ssd_scan),
    "selective_scan": (PACKED, problems.selective_scan),
    "selective_scan_dense": (DENSE, lambda b: problems.selective_scan(b, reverse=True)),
    "mamba3_scan": (PACKED, problems.mamba3_scan),
    "mamba3_scan_mimo": (PACKED, lambda b: problems.mamba3_scan(b, rank=2, normed=True)),
    "mamba3_scan_dense": (DENSE, problems.mamba3_scan),
    "gated_delta_rule": (PACKED, problems.gated_delta_rule),
    "gated_delta_rule_dense": (DENSE, lambda b: problems.gated_delta_rule(b, per_channel=True)),
    "causal_conv1d": (PACKED, problems.causal_conv1d),
    "causal_conv1d_dense": (DENSE, problems.causal_conv1d),
    "rms_norm": (TOKENS, lambda tokens: problems.rms_norm(*tokens, 12, group_size=4)),
    "attention": (PACKED, lambda b: problems.attention(b, causal=True)),
    "attention_dense": (DENSE, lambda b: problems.attention(b, window=3)),
    "cached_attention": (SPANS, problems.cached_attention),
    "cached_attention_window": (SPANS, lambda s: problems.cached_attention(s, window=6)),
    "moe": (TOKENS, lambda tokens: problems.moe(tokens, groups=2)),
    "quantized_linear": (TOKENS, problems.quantized_linear),
    "quantized_linear_int4": (TOKENS, lambda tokens: problems.quantized_linear(tokens, bits=4)),
    "quantized_embedding": (TOKENS, problems.quantized_embedding),
    "quantized_embedding_int4": (TOKENS, lambda t: problems.quantized_embedding(t, bits=4)),
    "quantized_moe": (TOKENS, lambda tokens: problems.quantized_moe(tokens, bits=4)),
    "depthwise_conv": ([(9, 8), (5, 12)], lambda size: problems.depthwise_conv(4, size, (3, 3))),
}

IN_THE_PAGE = """async ([device, model, runs]) => {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
  const arrays = { float32: Float32Array, int32: Int32Array };
  const options = { executionProviders: [device], enableMemPattern: false, logSeverityLevel: 3 };
  const session = await ort.InferenceSession.create(Uint8Array.fromBase64(model), options);
  const results = [];
  for (const feeds of runs) {
    for (const [name, [type, data, shape]] of Object.entries(feeds)) {
      const values = new arrays[type](Uint8Array.fromBase64(data).buffer);
      feeds[name] = new ort.Tensor(type, values, shape);
    }
    const outputs = await session.run(feeds);
    results.push(session.outputNames.map((name) => [[...outputs[name].data], outputs[name].dims]));
  }
  await session.release();
  return results;
}"""


def on_openvino(model, runs, folder):
    (folder / "model.onnx").write_bytes(model)
    with Session(folder, "openvino", threads=1) as session:
        return [session.run(feeds).values() for feeds in runs]


def text(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module", params=["openvino", "wasm", "webgpu"])
def provider(request, tmp_path_factory):
    """A function from a serialised model and the inputs of each run to the outputs of each."""
    if request.param == "openvino":
        if "OpenVINOExecutionProvider" not in ort.get_available_providers():
            pytest.skip("needs onnxruntime-openvino, which 'make backends' installs")
        yield lambda model, runs: on_openvino(model, runs, tmp_path_factory.mktemp("model"))
        return

    def in_the_page(model, runs):
        runs = [{n: [x.dtype.name, text(x.tobytes()), x.shape] for n, x in r.items()} for r in runs]
        results = page.evaluate(IN_THE_PAGE, [request.param, text(model), runs])
        return [[np.reshape(*output) for output in outputs] for outputs in results]

    with serving_example(tmp_path_factory.mktemp("site")) as url, chromium(webgpu=True) as browser:
        page = browser.new_page()
        page.goto(f"{url}package.json")
        yield in_the_page


@pytest.mark.parametrize("case", CASES)
def test_one_session_is_right_on_one_shape_after_another(provider, case):
    sizes, make = CASES[case]
    first = make(sizes[0])
    weights = {name: x for name, x in first.inputs.items() if fixed_axes(first, name) is None}
    calls = [make(size).replace(**weights) for size in sizes]
    runs = [{n: x.numpy() for n, x in call.inputs.items() if n not in weights} for call in calls]
    results = provider(ir.to_proto(portable_model(first)).SerializeToString(), runs)
    tolerance = ROUNDED_INPUTS if case == "quantized_moe" else TOLERANCE
    for call, outputs in zip(calls, results, strict=True):
        for (name, expected), got in zip(call.expected.items(), outputs, strict=True):
            assert_close(torch.from_numpy(got), expected, tolerance, name=name)

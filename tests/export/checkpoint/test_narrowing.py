"""The default export of a 16-bit checkpoint: 16-bit weights, and the results of fp32."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits
from tests.export.checkpoint.test_trained import ON_GPU, error
from tests.models import tiny_transformers
from tests.models.draws import VOCABULARY

BF16, FP16, FP32 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
STORED = {BF16: torch.bfloat16, FP16: torch.float16, FP32: torch.float32}
IDS = torch.randint(VOCABULARY, (1, 40), generator=torch.manual_seed(1))
# Falcon-H1's multipliers scale its layers, and Granite has experts and a tied head.
QUICK = [("falcon_h1", BF16), ("granitemoehybrid", FP16)]
SLOW = [(name, BF16) for name in tiny_transformers.FAMILIES if name != "falcon_h1"]


def save(name, stored, folder, **changes):
    """Returns transformers' logits, computed in fp32 on the stored weights."""
    model = tiny_transformers.build(name, **changes)
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    model.to(STORED[stored]).save_pretrained(folder)
    model.float()
    for key in buffers.keys() - model.state_dict().keys():  # those that are not saved
        model.get_buffer(key).copy_(buffers[key])
    return tiny_transformers.reference_logits(model, IDS)[0].numpy()


def matrix_types(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    matrices = (weight for weight in graph.initializer if len(weight.dims) > 1)
    return {m.name: m.data_type for m in matrices if not m.name.endswith(".A")}  # -exp(A_log)


def logits(folder, device, step_tokens=40):
    with Generator(folder, device, limits=Limits(step_tokens=step_tokens, max_sequences=1)) as own:
        assert (own._backend.model.native is None) == (device == "portable" or "nodes" in device)
        return own.logits(IDS[0].tolist())


@pytest.fixture(
    scope="module",
    params=[*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)],
    ids=lambda case: case[0],
)
def narrow(request, tmp_path_factory):
    name, stored = request.param
    folder = tmp_path_factory.mktemp(name)
    expected = save(name, stored, folder / "in")
    export_checkpoint(folder / "in", folder / "out")
    return folder / "out", stored, expected


def test_every_matrix_keeps_the_checkpoints_type(narrow):
    folder, stored, _ = narrow
    assert set(matrix_types(folder).values()) == {stored}
    ort.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("device", ["cpu", "ssmrt:mock", "cpu:nodes", "portable", *ON_GPU])
def test_the_logits_are_those_of_fp32_arithmetic(narrow, device):
    folder, _, expected = narrow
    for step_tokens in (40, 1):
        assert error(logits(folder, device, step_tokens), expected) < 2e-5


@pytest.mark.slow
def test_it_is_half_of_the_explicit_fp32_export_with_the_same_results(tmp_path):
    save("mamba2", BF16, tmp_path / "in", vocab_size=8192)
    default = export_checkpoint(tmp_path / "in", tmp_path / "default")
    wide = export_checkpoint(tmp_path / "in", tmp_path / "wide", "fp32")
    assert set(matrix_types(tmp_path / "wide").values()) == {FP32}
    assert default.size < 0.55 * wide.size
    np.testing.assert_array_equal(*(logits(tmp_path / name, "cpu") for name in ("default", "wide")))
    with Generator(tmp_path / "default") as first, Generator(tmp_path / "wide") as second:
        assert first.metadata == second.metadata


@pytest.mark.slow
def test_a_matrix_with_a_merged_adapter_stays_in_fp32(tmp_path):
    import peft
    import transformers

    save("llama", BF16, tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "adapter")
    export_checkpoint(tmp_path / "adapter", tmp_path / "out")
    for name, stored in matrix_types(tmp_path / "out").items():
        assert stored == (FP32 if "q_proj" in name or "v_proj" in name else BF16)
    expected = tiny_transformers.reference_logits(model, IDS)[0].numpy()
    assert error(logits(tmp_path / "out", "cpu"), expected) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_what_quantising_leaves_keeps_the_checkpoints_type(quantize, tmp_path):
    expected = save("bamba", BF16, tmp_path / "in", hidden_size=64, mamba_d_head="auto")
    export_checkpoint(tmp_path / "in", tmp_path / "out", quantize=quantize, tolerance=10)
    assert set(matrix_types(tmp_path / "out").values()) == {BF16, onnx.TensorProto.UINT8}
    for device in ("cpu", "ssmrt:mock", "portable"):
        assert error(logits(tmp_path / "out", device, 1), expected) < (
            0.1 if "8" in quantize else 0.6
        )


@pytest.mark.slow
def test_onnxruntime_genai_runs_it(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    save("granitemoehybrid", BF16, tmp_path / "in")
    report = export_checkpoint(tmp_path / "in", tmp_path / "out", format="genai")
    assert set(matrix_types(tmp_path / "out").values()) == {BF16}
    assert any("in onnxruntime-genai, the logits are within" in note for note in report.notes)

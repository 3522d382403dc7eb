from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ssmrt.export import ExportError, export
from ssmrt.runtime import InputError, Session
from tests.export.agreement import (
    BATCH_AND_LENGTH,
    Lambda,
    assert_agrees,
    op_counts,
    relative_error,
)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.5)

    def forward(self, x, power, *, shift=None, gain=None):
        y = self.dropout(self.norm(x.mul_(2))) ** power * gain + shift
        return {"y": y, "x": x, "best": y.argmax(-1)}


def test_it_takes_what_torch_onnx_export_takes_and_changes_nothing(path, capfd):
    module, x = Named(), torch.randn(1, 4)
    kwargs = {"gain": torch.randn(4), "shift": torch.randn(1, 1)}
    before, seed = x.clone(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="opset 18"):
        report = export(
            module,
            (x, 2, kwargs),
            str(path),
            input_names=["x", "gain", "shift"],
            dynamic_axes={"x": {0: "batch"}, "shift": {0: "batch"}},
            opset_version=13,
            do_constant_folding=True,
            export_params=True,
        )
    assert capfd.readouterr() == ("", "")
    assert module.dropout.training and module.norm.num_batches_tracked == 0
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), seed)
    assert report.inputs == {"x": ("batch", 4), "gain": (4,), "shift": ("batch", 1)}
    assert list(report.outputs) == ["y", "x_out", "best"]
    assert report.size == path.stat().st_size and report.error < 1e-5
    assert "batch=2" in str(report)

    feeds = {"x": torch.randn(5, 4), "gain": torch.randn(4), "shift": torch.randn(5, 1)}
    actual = Session(path).run({name: tensor.numpy() for name, tensor in feeds.items()})
    expected = module.eval()(feeds.pop("x"), 2, **feeds)["y"].detach().numpy()
    assert relative_error(actual["y"], expected) < 1e-5


@dataclass
class Prediction:
    scores: torch.Tensor
    extra: object
    label: str = "tag"


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda y: Prediction(y, -y), ["scores", "extra"]),
        (lambda y: (Prediction(y, {"inner": Prediction(-y, None)}),), ["output_0", "output_1"]),
    ],
)
def test_a_returned_dataclass_gives_an_output_for_each_tensor(path, wrap, names):
    module = Lambda(lambda self, x: wrap(self.linear(x)), linear=nn.Linear(4, 3))
    export(module, torch.randn(2, 4), path, input_names=["x"], dynamic_axes={"x": [0]})
    x = torch.randn(5, 4)
    actual, y = Session(path).run({"x": x.numpy()}), module.linear(x).detach().numpy()
    assert list(actual) == names
    assert relative_error(np.stack(list(actual.values())), np.stack([y, -y])) < 1e-5


def test_a_captured_program_keeps_its_free_sizes(path):
    module = nn.Linear(4, 3)
    shapes = [{0: torch.export.Dim("batch")}]
    export(torch.export.export(module, (torch.randn(2, 4),), dynamic_shapes=shapes), f=path)
    assert_agrees(path, module, torch.randn(5, 4))


@pytest.mark.slow
def test_a_recurrent_layer_keeps_its_length_free(path):
    module = nn.LSTM(4, 4, batch_first=True)
    export(module, torch.randn(2, 5, 4), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert_agrees(path, module, torch.randn(3, 11, 4))


def test_arguments_that_cannot_work_are_refused_before_tracing(path):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    with pytest.raises(TypeError, match="dynamic_shape'"):
        export(module, x, path, dynamic_shape={})
    with pytest.raises(ExportError, match="third argument"):
        export(module, x)
    with pytest.raises(ExportError, match="cannot export a function"):
        export(lambda x: x, x, path)
    with pytest.raises(ExportError, match=r"does not fit Linear\.forward"):
        export(module, (x, x), path)
    with pytest.raises(ExportError, match=r"fails in PyTorch.*shapes cannot be multiplied"):
        export(module, x.T, path)
    with pytest.raises(ExportError, match="meta device"):
        export(module.to("meta"), x, path)
    assert not list(path.parent.iterdir())


def test_a_scan_inside_an_autograd_function_is_one_node(path, mamba_ssm):
    import selective_scan_cuda

    class Scan(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, u, delta, A, B, C):
            out, last, *_ = selective_scan_cuda.fwd(u, delta, A, B, C, None, None, None, True)
            ctx.save_for_backward(u, last)
            return out

    def forward(self, x):
        u = x.transpose(1, 2).contiguous()
        B, C = (self.to_BC @ u).unsqueeze(1).chunk(2, dim=2)
        return Scan.apply(u, u / 2, -self.A_log.exp(), B, C).transpose(1, 2)

    parts = {"A_log": torch.randn(8, 4), "to_BC": torch.randn(8, 8)}
    module = Lambda(forward, **{name: nn.Parameter(value) for name, value in parts.items()})
    report = export(module, torch.randn(2, 6, 8), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops == {"SelectiveScan": 1}
    assert "Transpose" not in op_counts(path)
    assert_agrees(path, module, torch.randn(3, 33, 8))


def test_a_depthwise_layer_with_batch_norm_and_activation_is_one_node(path):
    module = nn.Sequential(
        nn.ZeroPad2d((0, 2, 1, 3)),
        nn.Conv2d(3, 6, 5, stride=2, groups=3, bias=False),
        nn.BatchNorm2d(6),
        nn.Hardswish(),
    )
    module(torch.randn(4, 3, 9, 9) + 1)  # gives the norm some statistics
    report = export(module, torch.randn(1, 3, 12, 12), path, dynamic_shapes=[{2: "h", 3: "w"}])
    assert report.ops == {"DepthwiseConv": 1}
    assert not op_counts(path).keys() & {"Pad", "BatchNormalization", "HardSwish", "Mul"}
    assert_agrees(path, module.eval(), torch.randn(1, 3, 17, 30))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_keeps_its_type(path, mamba_ssm, dtype):
    module = nn.Sequential(mamba_ssm.Mamba(16), nn.RMSNorm(16)).to(dtype)
    report = export(module, torch.randn(2, 8, 16).to(dtype), path, external_data=True)
    stored = onnx.load(path).graph
    assert onnx.helper.tensor_dtype_to_np_dtype(
        stored.output[0].type.tensor_type.elem_type
    ).name in str(dtype)
    assert report.error < 3e-2
    assert sorted(file.name for file in path.parent.iterdir()) == ["net.onnx", "net.onnx.data"]


def test_quantising_shrinks_the_file_and_leaves_dt_alone(path, mamba_ssm):
    module = nn.Sequential(
        mamba_ssm.Mamba(64, dt_rank=32),
        nn.TransformerEncoderLayer(64, 2, 256, batch_first=True),
    ).eval()
    x = torch.randn(2, 8, 64)
    report = export(module, x, path, dynamic_shapes=[BATCH_AND_LENGTH], quantize="int8")
    assert report.ops["QuantizedLinear"] == 7
    assert op_counts(path)["MatMul"] == 1  # dt_proj
    assert report.error < 1e-5 < report.divergence < 2e-2
    assert report.size < 2.2 * sum(weight.numel() for weight in module.parameters())
    assert_agrees(path, module, torch.randn(3, 19, 64), tolerance=2e-2)


def test_a_quantised_file_that_is_far_off_is_refused_unless_a_tolerance_allows_it(path):
    module, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(8, 64)
    x[:, 0] *= 1e5  # one feature in raw units, with weights to match
    module[0].weight.data[:, 0] *= 1e-5
    with pytest.raises(ExportError, match=r"quantised to int8, .* past the limit of 0\.1"):
        export(module, x, path, quantize="int8")
    assert not path.exists()
    assert export(module, x, path, quantize="int8", tolerance=2).divergence > 0.1


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_quantised_embedding_refuses_ids_beyond_32_bits(path, device):
    export(nn.Embedding(200, 64), torch.randint(200, (2,)), path, quantize="int8")
    session = Session(path, device)
    for bad in (2**32 + 5, 5 - 2**32, 2**31 + 5, 200):
        with pytest.raises(InputError):
            session.run({"input": np.array([bad, bad])})

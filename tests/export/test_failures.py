"""Every failure is one line that points at the model's own code, and leaves the earlier file."""

import random

import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset20 as op
from torch import nn

from ssmrt.export import ExportError, export
from ssmrt.export.module.sources import export_source
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees


@pytest.fixture
def refusal(path, capfd):
    def message(module, shape=(2, 8, 4), **options):
        path.write_bytes(b"earlier")
        with pytest.raises(ExportError) as caught:
            export(module, torch.randn(shape), path, **options)
        assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]
        assert "\n" not in str(caught.value)
        assert capfd.readouterr() == ("", "")
        return str(caught.value)

    return message


def test_an_op_that_onnx_lacks_is_named_with_its_line(refusal):
    def forward(_, x):
        return torch.linalg.eigvalsh(x.mT @ x)

    message = refusal(Lambda(forward))
    assert "linalg_eigh" in message
    assert f"test_failures.py:{forward.__code__.co_firstlineno + 1} " in message
    assert "custom_translation_table" in message


def test_a_branch_on_values_is_named_with_its_line(refusal):
    def forward(_, x):
        if x.sum() > 0:
            return x + 1
        return x - 1

    message = refusal(Lambda(forward))
    assert "(`if x.sum() > 0:`)" in message
    assert "torch.where" in message


def test_leaving_pytorch_is_named_with_its_line(refusal):
    def forward(_, x):
        spectrum = x.numpy() * 2
        return torch.from_numpy(spectrum)

    assert "(`spectrum = x.numpy() * 2`)" in refusal(Lambda(forward))


def test_the_line_that_pins_a_size_is_named(refusal):
    def forward(_, x):
        total = x[:, 0] if x.shape[1] > 1 else 0
        for t in range(x.shape[1]):
            total = total + x[:, t]
        return total

    message = refusal(Lambda(forward), dynamic_shapes=[BATCH_AND_LENGTH])
    assert message.startswith("length cannot stay dynamic: the model fixes it at 8")
    assert "(`for t in range(x.shape[1]):`)" in message


def _loop_over_time(steps, x):
    for t in range(x.shape[1]):
        steps.append(t)
    return x


def _branch_on_values(steps, x):
    steps.append(0)
    return x if x.sum() > 0 else -x


def _differ_under_export(steps, x):
    steps.append(0)
    return x + torch.onnx.is_in_onnx_export()


@pytest.mark.parametrize(
    ("forward", "traced_steps"),
    [(_loop_over_time, []), (_branch_on_values, [0]), (_differ_under_export, [0])],
)
def test_a_refusal_takes_at_most_one_trace(refusal, forward, traced_steps):
    steps = []

    class Net(nn.Module):
        def forward(self, x):
            return forward(steps if torch.compiler.is_exporting() else [], x)

    refusal(Net(), dynamic_shapes=[BATCH_AND_LENGTH])
    assert steps == traced_steps


def test_the_first_module_that_differs_is_named_though_the_example_hides_it(path):
    def forward(_, x):
        return x * (1.01 if torch.onnx.is_in_onnx_export() else 1)

    inner = nn.Sequential(nn.Tanh(), Lambda(forward), nn.ReLU(inplace=True))
    module = nn.Sequential(nn.Linear(4, 4, bias=False), inner, nn.Linear(4, 2, bias=False))
    with pytest.raises(ExportError, match=r"on fresh values, .* first in `1\.1` \(Lambda\)"):
        export(module, torch.zeros(8, 4), path)
    assert not path.exists()


def test_a_wrong_translation_is_found_on_awkward_values_and_not_blamed_on_the_model(refusal):
    def sign_without_zero(x):
        return op.Sub(op.Mul(op.CastLike(op.GreaterOrEqual(x, 0.0), x), 2.0), 1.0)

    table = {torch.ops.aten.sign.default: sign_without_zero}
    message = refusal(Lambda(lambda _, x: x.sign() + 2), custom_translation_table=table)
    assert message.startswith("on zeros, the exported file differs")
    assert "the model traces correctly" in message


def test_a_translation_that_overflows_is_found_on_large_values(refusal):
    def naive_softplus(x, beta: float = 1.0, threshold: float = 20.0):
        return op.Log(op.Add(op.Exp(x), 1.0))

    table = {torch.ops.aten.softplus.default: naive_softplus}
    assert "on large values" in refusal(nn.Softplus(), custom_translation_table=table)


def test_values_on_which_pytorch_itself_is_unsteady_do_not_refuse_a_right_file(path):
    def forward(self, x):
        y = self.linear(x)
        standardised = (y - y.mean(1, True)) / (y.std(1, keepdim=True) + 1e-12)
        return standardised, x.topk(3).indices, (100 * x).sin()

    module = Lambda(forward, linear=nn.Linear(9, 9))
    assert "zeros" not in export(module, torch.randn(2, 7, 9), path).checked
    assert_agrees(path, module, torch.randn(2, 7, 9))


def _miscompile(model):
    next(node for node in model.graph if node.op_type == "Tanh").op_type = "Sigmoid"


def _crash(model):
    return model.graph.inputs[7]


def _break_the_graph(model):
    next(node for node in model.graph if node.op_type == "Tanh").op_type = "Not"


@pytest.mark.parametrize("fault", [_miscompile, _crash, _break_the_graph])
def test_a_fault_in_our_own_pass_is_owned_and_fixes_no_size(fault, monkeypatch, tmp_path, path):
    def only_with_free_sizes(model):
        if not model.graph.inputs[0].shape.is_static():
            fault(model)

    monkeypatch.setattr("ssmrt.export.module.building.fuse_norms", only_with_free_sizes)
    script = tmp_path / "net.py"
    script.write_text("import torch\ndef net(): return torch.nn.Tanh(), torch.randn(2, 4)")
    with pytest.raises(ExportError, match="a fault in ssmrt and not in the model"):
        export_source(f"{script}:net", path)
    assert not path.exists()


def test_nan_from_pytorch_is_not_a_check(refusal):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].bias.data[2] = torch.nan
    message = refusal(module)
    assert "PyTorch gives NaN" in message
    assert "`1` (Linear)" in message


def test_randomness_from_outside_pytorch_is_noticed(refusal, path):
    module = nn.Sequential(nn.Dropout(), Lambda(lambda _, x: x * random.random()))
    message = refusal(module)
    assert "random in eval mode" in message
    assert "`1` (Lambda)" in message
    assert export(module, torch.randn(2, 4), path, verify=False).error is None


def test_a_type_that_onnxruntime_cannot_run_is_named_with_its_line(refusal):
    def forward(_, x):
        return F.conv1d(x.double(), torch.ones(2, 8, 3, dtype=torch.float64))

    message = refusal(Lambda(forward))
    assert message.startswith("onnxruntime cannot load Conv at")
    assert "(`return F.conv1d(" in message

"""Every failure is one line that points at the model's own code, and leaves the earlier file."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ssmrt.export import ExportError, export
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


def test_a_branch_on_sizes_is_caught_at_another_size_and_the_advice_works(refusal, path):
    def forward(_, x):
        if x.shape[1] % 4:
            x = F.pad(x, (0, 0, 0, -x.shape[1] % 4))
        return x.mean(1)

    module = nn.Sequential(nn.Tanh(), Lambda(forward))
    message = refusal(module, dynamic_shapes=[{1: "length"}])
    assert message.startswith("on length=9, the exported file differs")
    assert "Mod(length, 4) == 0 at" in message
    assert "(`if x.shape[1] % 4:`)" in message

    export(module, torch.randn(2, 8, 4), path, dynamic_shapes=[{1: 4 * Dim("tiles")}])
    assert_agrees(path, module, torch.randn(2, 20, 4))


def test_the_first_module_that_differs_is_named_though_the_example_hides_it(path):
    def forward(_, x):
        return x * (1.01 if torch.onnx.is_in_onnx_export() else 1)

    inner = nn.Sequential(nn.Tanh(), Lambda(forward), nn.ReLU(inplace=True))
    module = nn.Sequential(nn.Linear(4, 4, bias=False), inner, nn.Linear(4, 2, bias=False))
    with pytest.raises(ExportError, match=r"on fresh values, .* first in `1\.1` \(Lambda\)"):
        export(module, torch.zeros(8, 4), path)
    assert not path.exists()


def test_randomness_in_eval_mode_is_noticed(refusal, path):
    module = nn.Sequential(nn.Dropout(), Lambda(lambda _, x: F.gumbel_softmax(x, hard=True)))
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

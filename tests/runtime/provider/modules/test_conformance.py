"""ONNX's own test cases for single nodes, wherever the provider takes them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from ssmrt.runtime import SsmrtError
from tests.runtime.provider.modules.nets import assert_same, open_module, stock


def with_constants(case, inputs):
    """All inputs but the first become initializers, as weights and sizes are in a model."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = max(model.ir_version, 4)
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[1:]
    return model


@pytest.mark.slow
def test_every_case_that_is_taken_gives_the_standards_result_or_onnxruntimes(device, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    path, taken, wrong = tmp_path / "g.onnx", 0, []
    for case in cases:
        inputs, expected = case.data_sets[0]
        if not inputs or not all(isinstance(x, np.ndarray | np.generic) for x in inputs + expected):
            continue
        onnx.save(with_constants(case, inputs), path)
        feeds = {case.model.graph.input[0].name: np.asarray(inputs[0])}
        try:
            session = open_module(path, device)
        except SsmrtError:
            continue  # onnxruntime lacks the op or the opset too
        if session._backend.compiled.left:
            continue
        taken += 1
        tolerance = 1e-5 if inputs[0].dtype == np.float32 else 2e-2
        try:
            outputs = session.run(feeds)
            try:
                assert_same(outputs, map(np.asarray, expected), tolerance)
            except AssertionError:
                assert_same(outputs, stock(path, feeds), tolerance)
        except (AssertionError, SsmrtError) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split()):.200}")
    assert not wrong, "\n".join(wrong)
    assert taken > 500

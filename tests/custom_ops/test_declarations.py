"""An op's declaration is complete, and its body and the library's schema agree with it."""

import importlib
import inspect
import json
import pkgutil

import pytest
from torch import Tensor

from ssmrt import custom_ops
from ssmrt.custom_ops import OPS, Op
from ssmrt.runtime.native.library import native_library


def test_every_declared_op_is_exported():
    for found in pkgutil.iter_modules(custom_ops.ops.__path__, "ssmrt.custom_ops.ops."):
        importlib.import_module(found.name)
    for op in OPS.values():
        assert getattr(custom_ops, op.name) is op
        assert op.name in custom_ops.__all__


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_the_body_takes_the_parameters_of_the_reference(op):
    assert tuple(inspect.signature(op.body).parameters) == op.inputs + op.attributes


def test_the_library_declares_the_same_ops():
    schemas = json.loads(native_library().ssmrt_describe())["schemas"]
    assert schemas.keys() == OPS.keys()
    for op in OPS.values():
        schema = schemas[op.op_type]
        assert tuple(schema["inputs"]) == op.inputs
        assert set(schema["attributes"]) == set(op.attributes)
        updates = {at: state for at, state in enumerate(schema["updates"]) if state}
        assert updates == dict(enumerate(op.states, 1))


def recurrence(x: Tensor, dt: Tensor, state: Tensor, past_lengths: Tensor) -> tuple[Tensor, Tensor]:
    return x, state


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"states": {"state": "ssm"}}, "sensitive_inputs"),
        ({"sensitive_inputs": ["dt"]}, "states"),
        ({"states": {}, "sensitive_inputs": ["dt"]}, "a state for each output"),
        ({"states": {"state": "ssm", "dt": "dt"}, "sensitive_inputs": []}, "a state for each"),
        ({"states": {"state": "ssm"}, "sensitive_inputs": ["delta"]}, "'delta', which is not an"),
    ],
)
def test_an_incomplete_declaration_is_refused(declared, message):
    with pytest.raises(TypeError, match=message):
        Op("Recurrence", "recurrence", recurrence, outputs=list, row_axes={}, **declared)
    assert "Recurrence" not in OPS

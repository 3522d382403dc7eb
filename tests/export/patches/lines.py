"""Exporting many lines of model code at once, and comparing each with PyTorch."""

import numpy as np
import torch

from ssmrt.export import export
from ssmrt.runtime import Session
from tests.export.agreement import Lambda


def assert_lines_agree(path, lines, example, free, others):
    """`lines` maps an input to a dict of results. `free` names the axes in which `others` vary."""
    module = Lambda(lambda _, x: lines(x))
    export(module, example, path, input_names=["x"], dynamic_shapes=[free], verify=False)
    session = Session(path, device="portable", threads=1)
    for x in others:
        actual = session.run({"x": x.numpy()})
        for name, expected in lines(x).items():
            if expected.is_complex():
                expected = torch.view_as_real(expected.resolve_conj())
            assert actual[name].shape == expected.shape, name
            np.testing.assert_allclose(actual[name], expected, 1e-4, 2e-4, err_msg=name)

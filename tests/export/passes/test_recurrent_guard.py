import numpy as np
import pytest
import torch
from torch import nn

from ssmrt.export import export
from ssmrt.runtime import Session, SsmrtError
from tests.export.agreement import BATCH_AND_LENGTH, Lambda


def test_a_length_that_leaves_a_layer_nothing_is_an_error_and_not_an_abort(path):
    module = Lambda(lambda self, x: self.rnn(x[:, 1:])[0], rnn=nn.GRU(3, 4, batch_first=True))
    free = [BATCH_AND_LENGTH]
    export(module, torch.randn(2, 5, 3), path, input_names=["x"], dynamic_shapes=free, verify=False)
    session = Session(path, threads=1)
    for shape in (2, 1, 3), (2, 0, 3), (0, 4, 3):
        with pytest.raises(SsmrtError, match="needs"):
            session.run({"x": np.zeros(shape, np.float32)})
    assert session.run({"x": np.zeros((1, 2, 3), np.float32)})["output"].shape == (1, 1, 4)

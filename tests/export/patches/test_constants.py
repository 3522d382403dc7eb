"""Branches on values that do not depend on the input."""

import numpy as np
import pytest
import torch
from torch import nn

from ssmrt.export import ExportError, export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees


def test_a_model_reads_its_buffers_parameters_and_what_follows_from_them(path):
    def forward(self, x):
        if self.ready.item() > 0 and not (self.rates.exp() < 0).any():
            x = x * float(self.plain.max())
        scratch = self.ready.clone()
        scratch[...] += 1
        for step in self.steps.tolist()[: int(scratch)]:
            x = x + step
        if torch.equal(self.steps, self.steps.abs()):
            x = x * float(np.median(self.rates.detach().numpy()))
        return x[..., : self.ready]

    module = Lambda(forward, rates=nn.Parameter(torch.randn(3)), plain=torch.tensor([2.0, 3.0]))
    module.register_buffer("ready", torch.tensor(2))
    module.register_buffer("steps", torch.arange(1, 6))
    report = export(module, torch.randn(2, 5, 4), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert not report.conditions and module.ready == 2
    assert_agrees(path, module, torch.randn(3, 9, 4))


def test_a_constant_that_the_input_has_written_to_is_none(path):
    def forward(self, x):
        flags = self.flags.clone()
        flags[:1].add_(x.sum())
        return x if flags.sum() > 0 else -x

    module = Lambda(forward, flags=torch.ones(2))
    with pytest.raises(ExportError, match="decides what to do from the values in a tensor"):
        export(module, torch.rand(2, 5), path, verify=False)

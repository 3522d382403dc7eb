"""Models that sample in eval mode: checked on shared noise, and random when they run."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset20 as op
from torch import nn

from ssmrt.export import ExportError, export
from ssmrt.runtime import Session
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees


def router():
    def forward(self, x):
        choice = F.gumbel_softmax(self.route(x), hard=True).argmax(-1)
        order = torch.sort(choice, dim=-1, stable=False).indices
        return x.gather(1, order[..., None].expand_as(x)).tanh() + torch.randn_like(x)

    return Lambda(forward, route=nn.Linear(4, 3))


def test_a_model_that_samples_is_checked_and_its_file_still_samples(path):
    report = export(router(), torch.randn(2, 9, 4), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.error < 1e-5 and "batch=3, length=12" in report.checked
    assert any("the model samples" in note for note in report.notes)
    session, feeds = Session(path, threads=1), {"inputs_0": np.zeros((1, 500, 4), np.float32)}
    first, second = (session.run(feeds)["output"].copy() for _ in range(2))
    assert (first - second).std() == pytest.approx(2**0.5, rel=0.1)


def test_noise_does_not_hide_a_wrong_file(path):
    table = {torch.ops.aten.tanh.default: lambda x: op.Softsign(x)}
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export(router(), torch.randn(2, 9, 4), path, custom_translation_table=table)


def test_a_model_that_fixes_its_own_seed_is_refused(path):
    def forward(_, x):
        torch.manual_seed(5)
        return x + torch.rand_like(x)

    with pytest.raises(ExportError):
        export(Lambda(forward), torch.randn(2, 9), path)


def test_noise_that_is_drawn_once_and_kept_is_never_redrawn(path):
    def forward(self, x):
        if not hasattr(self, "features"):
            self.features = torch.randn(4, 6)
        return (x @ self.features).cos()

    module, x = Lambda(forward), torch.randn(2, 4)
    with pytest.raises(ExportError, match=r"keeps it in `features`.*call the model once"):
        export(module, x, path)
    module(x)
    export(module, x, path)
    assert_agrees(path, module, x)


def draws(x):
    rows, chances = x.shape[0], x.softmax(-1)
    return {
        "rand": torch.rand(rows, 4) + torch.empty_like(x).uniform_(2, 5),
        "normal": torch.normal(x, 2.0) + torch.distributions.Normal(x, chances).rsample(),
        "randint": torch.randint(-2, 3, (rows, 4)),
        "randperm": torch.randperm(rows)[: rows // 2] * 1.0 / rows,
        "bernoulli": chances.bernoulli() + torch.empty_like(x).bernoulli_(0.2),
        "exponential": torch.empty_like(x).exponential_(3),
        "without replacement": torch.multinomial(chances, 2),
        "with replacement": torch.multinomial(chances, 3, True),
        "gumbel": F.gumbel_softmax(x, tau=0.5) + F.gumbel_softmax(x, hard=True),
        "dropout": F.dropout(x, 0.3) + F.dropout2d(x[..., None, None], 0.6)[..., 0, 0],
    }


def test_each_function_draws_from_pytorchs_distribution(path):
    x = torch.tensor([0.0, 1.0, -1.0, 2.0]).repeat(20000, 1)
    module = Lambda(lambda _, x: draws(x))
    export(module, x[:6], path, input_names=["x"], dynamic_shapes=[{0: "rows"}], verify=False)
    actual = Session(path, threads=1).run({"x": x.numpy()})
    for name, expected in draws(x).items():
        assert actual[name].dtype == expected.numpy().dtype, name
        for moment in (np.mean, np.std):
            ours, theirs = moment(actual[name], 0), moment(expected.numpy(), 0)
            assert (abs(ours - theirs) <= 0.07 * expected.numpy().std(0)).all(), name

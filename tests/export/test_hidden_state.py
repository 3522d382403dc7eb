"""State that `forward` keeps is refused, and the caller's module is always left as it was."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ssmrt.export import ExportError, export
from tests.export.agreement import Lambda, assert_agrees


def module_of(forward):
    parts = {"linear": nn.Linear(4, 4), "calls": 0, "seen": [], "last": None}
    module = Lambda(forward, cache=SimpleNamespace(h=torch.zeros(4)), **parts)
    module.register_buffer("history", torch.zeros(4))
    return module


def assert_untouched(module, weight):
    assert (module.calls, module.seen, module.last) == (0, [], None)
    assert not module.history.any() and not module.cache.h.any()
    assert torch.equal(module.linear.weight, weight)


def in_a_buffer(self, x):
    y = x + self.history
    self.history.copy_(x)
    return y


def in_an_object(self, x):
    self.cache.h = self.cache.h + x
    return self.cache.h


def in_a_list(self, x):
    self.seen.append(x)
    return sum(self.seen)


def in_a_slow_average(self, x):
    self.history.data += 1e-9 * x
    return 1 + x - self.history


def in_a_weight(self, x):
    self.linear.weight.data += x
    return self.linear(x + 1)


def in_a_counter(self, x):
    self.calls += 1
    return x * (2 if self.calls > 100 else 1)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (in_a_buffer, "history"),
        (in_an_object, "cache.h"),
        (in_a_list, "seen"),
        (in_a_slow_average, "history"),
        (in_a_weight, "linear.weight"),
        (in_a_counter, "calls"),
    ],
)
def test_state_is_refused_by_name_even_where_the_example_hides_it(path, forward, name):
    module = module_of(forward)
    weight = module.linear.weight.clone()
    with pytest.raises(ExportError, match=f"keeps state between calls in `{name}`"):
        export(module, torch.zeros(4), path)
    assert_untouched(module, weight)


def test_what_forward_writes_and_never_reads_is_exported_and_put_back(path):
    def forward(self, x):
        self.calls, self.last = self.calls + 1, x
        self.history.add_(1)
        return self.linear(x)

    module = module_of(forward)
    weight = module.linear.weight.clone()
    export(module, torch.randn(4), path)
    assert_untouched(module, weight)
    assert_agrees(path, module, torch.randn(4))

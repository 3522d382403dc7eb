import onnx_ir as ir
import torch

from ssmrt.export.passes.weight_tying import tie_weights
from tests.export.passes.graphs import parse, random


def test_only_the_same_view_of_the_same_memory_is_merged():
    names = dict.fromkeys(("a", "alias", "turned", "copy"), random(2, 2))
    model = parse("g() => (float[2,2] y) { y = Sum(a, alias, turned, copy) }", **names)
    weight = torch.randn(2, 2)
    views = (weight, weight.data, weight.T, weight.clone())
    for value, view in zip(model.graph.initializers.values(), views, strict=True):
        value.const_value = ir.tensor(view)
    tie_weights(model)
    assert [value.name for value in model.graph[0].inputs] == ["a", "a", "turned", "copy"]

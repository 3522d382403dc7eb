"""At every size, a file is right or refuses, both in `Session` and in stock onnxruntime."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.export import Dim

from ssmrt.export import ExportError, export
from ssmrt.export.passes.size_guard import guard_sizes
from ssmrt.export.sizes.formulas import to_text
from ssmrt.runtime import InputError, Session
from ssmrt.runtime.format.conditions import BINARY, UNARY, Condition, Operation, Size
from ssmrt.runtime.ort.errors import ORT_ERRORS
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, op_counts, relative_error
from tests.export.passes.graphs import parse


def stock(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def accepted(path, module, shapes):
    """Those of `shapes` that the file takes, each checked against PyTorch."""
    ours, theirs, taken = Session(path, threads=1), stock(path), []
    for shape in shapes:
        x = torch.randn(shape)
        feeds = {ours.inputs[0].name: x.numpy()}
        try:
            actual = ours.run(feeds)["output"]
        except InputError as error:
            assert "(axis " in str(error)
            with pytest.raises(ORT_ERRORS, match="The model needs"):
                theirs.run(None, feeds)
        else:
            expected = module(x).detach().numpy()
            assert relative_error(actual, expected) < 1e-4, shape
            assert relative_error(theirs.run(None, feeds)[0], expected) < 1e-4, shape
            taken.append(shape)
    return taken


def _keep_a_window(_, x):
    return (x[:, -40:] if x.shape[1] > 40 else x).mean(1)


def _whole_windows(_, x):
    assert x.shape[1] % 4 == 0
    return x.mean(1)


def _scale_by_blocks(_, x):
    return x * 2 if math.ceil(x.shape[1] / 10) == 2 else x


@pytest.mark.parametrize(
    ("forward", "dimension", "lengths", "listed"),
    [
        (_keep_a_window, "length", range(1, 41), "length <= 40 (assumed at test_conditions.py:"),
        (_whole_windows, "length", range(4, 70, 4), "length % 4 == 0"),
        (_scale_by_blocks, "length", range(11, 21), "length >= 11"),
        (lambda s, x: x + s.table[: x.shape[1]], "length", range(1, 65), "length <= 64"),
        (
            lambda _, x: torch.stack([p.sum(1) for p in x.split(5, 1)]),
            "n",
            range(11, 16),
            "n <= 15",
        ),
        (lambda _, x: -x, Dim("length", min=3, max=50), range(3, 51), "length >= 3"),
        (lambda _, x: -x, 5 * Dim("tiles", max=4) + 2, [2, 7, 12, 17, 22], "% 5 == 0"),
    ],
)
def test_a_file_takes_exactly_the_lengths_for_which_it_is_right(
    path, forward, dimension, lengths, listed
):
    module = Lambda(forward, table=nn.Parameter(torch.randn(64, 3)))
    report = export(module, torch.randn(2, 12, 3), path, dynamic_shapes=[{1: dimension}])
    assert listed in str(report)
    shapes = [(2, length, 3) for length in range(1, 70)]
    assert [shape[1] for shape in accepted(path, module, shapes)] == list(lengths)


def test_the_edges_of_a_condition_are_checked(path):
    def guarded(_, x):
        assert x.shape[1] <= 40
        return x[:, :39] if torch.onnx.is_in_onnx_export() else x + 0

    with pytest.raises(ExportError, match="on length=40"):
        export(Lambda(guarded), torch.randn(2, 12, 3), path, dynamic_shapes=[{1: "length"}])


def test_what_pytorch_assumes_only_for_strides_refuses_nothing(path):
    module = nn.Sequential(
        nn.Conv1d(3, 4, 1), Lambda(lambda _, x: x.mT.contiguous().transpose(0, 1)), nn.Linear(4, 2)
    )
    report = export(module, torch.randn(2, 3, 6), path, dynamic_shapes=[{0: "batch", 2: "length"}])
    assert not report.conditions
    shapes = [(batch, 3, length) for batch in (1, 2, 17) for length in (1, 2, 30)]
    assert accepted(path, module, shapes) == shapes


def test_a_write_into_a_slice_refuses_no_size_of_one(path):
    def forward(_, x):
        both = x.new_empty(x.shape[0], 2, *x.shape[1:])
        both[:, 0], both[:, 1] = x, x.flip(1)
        return both

    module = Lambda(forward)
    report = export(module, torch.randn(2, 6, 3), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert not report.conditions
    assert accepted(path, module, [(1, 1, 3)])


def _same_on_both_sides(_, x):
    return x.mean(1) if x.shape[1] > 1 else x[:, 0]


def _differs_for_one_row(_, x):
    return x.clamp(-50, 50) if x.shape[0] == 1 else x


def _branches_again_for_one_row(_, x):
    return x.flip(1) if x.shape[0] == 1 and x.shape[1] > 30 else x + 0


@pytest.mark.parametrize(
    ("forward", "refused"),
    [
        (_same_on_both_sides, []),
        (_differs_for_one_row, [(1, 1), (1, 6), (1, 31)]),
        (_branches_again_for_one_row, [(1, 31)]),
        (lambda _, x: x[..., 0].squeeze().softmax(0), [(1, 1)]),
    ],
)
def test_a_branch_for_size_one_is_refused_only_where_it_matters(path, forward, refused):
    module = Lambda(forward)
    export(module, torch.randn(2, 6, 3), path, dynamic_shapes=[BATCH_AND_LENGTH])
    shapes = [(batch, length, 3) for batch in (1, 2) for length in (1, 6, 31)]
    taken = accepted(path, module, shapes)
    assert [shape[:2] for shape in shapes if shape not in taken] == refused


def test_axes_of_one_name_must_be_equal(path):
    module = Lambda(lambda _, x, y: x.sum() + y.sum())
    export(module, (torch.randn(3), torch.randn(3)), path, dynamic_shapes=[{0: "n"}, {0: "n"}])
    feeds = {"inputs_0": np.ones(4, np.float32), "inputs_1": np.ones(5, np.float32)}
    with pytest.raises(InputError, match=r"axis 0 of 'inputs_1'\) is 5 and n .* is 4"):
        Session(path).run(feeds)
    with pytest.raises(ORT_ERRORS, match="The model needs"):
        stock(path).run(None, feeds)


def test_a_captured_program_keeps_its_guards_and_bounds(path):
    module = Lambda(lambda _, x: x * 2 if x.shape[0] % 3 == 2 else x + 1)
    shapes = [({0: Dim.AUTO, 1: 4 * Dim("tiles", max=5)},)]
    export(torch.export.export(module, (torch.randn(3, 8),), dynamic_shapes=shapes), f=path)
    taken = accepted(path, module, itertools.product(range(2, 6), (8, 9, 20, 24)))
    assert taken == list(itertools.product((3, 4), (8, 20)))


def test_a_table_that_forward_caches_is_computed_for_any_length(path):
    def forward(self, x):
        if x.shape[1] > self.cached:
            self.cached, self.table = x.shape[1], torch.arange(x.shape[1]).sin()
        return x + self.table[: x.shape[1]]

    module = Lambda(forward, cached=0, table=None)
    export(module, torch.randn(2, 6), path, dynamic_shapes=[{1: "length"}])
    assert module.cached == 0 and module.table is None
    assert accepted(path, module, [(2, 1), (2, 99)]) == [(2, 1), (2, 99)]


def test_a_file_without_conditions_has_no_guard(path):
    export(nn.Tanh(), torch.randn(2, 3), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert op_counts(path) == {"Tanh": 1}


def test_the_graph_and_the_text_compute_each_operator_as_the_runtime_does():
    rows, columns = Size("x", 0, "rows"), Size("x", 1, "columns")
    signed, real = Operation("-", (rows, 4)), Operation("/", (Operation("-", (columns, 5)), 2))
    few = Operation("<", (rows, 3))
    tests = [
        Operation(name, (few, Operation("not", (Operation(">", (columns, 4)),))))
        for name in ("and", "or")
    ]
    for name in sorted(BINARY.keys() - {"and", "or"}):
        for left in (signed, real):
            result = Operation(name, (left, 2 if name == "**" else columns))
            is_test = name in ("==", "!=", "<", "<=", ">", ">=")
            tests.append(result if is_test else Operation("<", (result, Operation("-", (rows, 3)))))
    tests += [
        Operation("==", (Operation(name, (real,)), signed))
        for name in sorted(UNARY.keys() - {"not"})
    ]

    names = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
    for test in tests:
        condition = Condition(to_text(test), "a test", test)
        model = parse("g(float[s0,s1] x) => (float[s0,s1] y) { y = Neg(x) }")
        guard_sizes(model, [condition])
        session = stock(ir.to_proto(model).SerializeToString())
        for shape in itertools.product(range(1, 8), range(1, 9)):
            holds = condition.holds({"x": shape})
            assert eval(condition.text, names | {"rows": shape[0], "columns": shape[1]}) == holds
            try:
                session.run(None, {"x": np.ones(shape, np.float32)})
            except ORT_ERRORS:
                assert not holds, (condition.text, shape)
            else:
                assert holds, (condition.text, shape)

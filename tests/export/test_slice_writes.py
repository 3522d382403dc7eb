import torch

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, op_counts


def test_filling_a_tensor_piece_by_piece_needs_no_scatter_where_the_pieces_are_whole(path):
    def forward(_, x):
        filled = x.new_empty(x.shape[0], 4, x.shape[1])
        filled[:, 0, :] = x
        filled[:, -3] = x.cos()
        filled[:, 2:] = filled[:, :2].flip(-1)
        changed = filled + 1
        changed[:, 1:3] = x[:, None]
        changed[:, 3] = 2.0
        changed[:, :, ::2] = 0
        return filled, changed

    module = Lambda(forward)
    export(module, torch.randn(2, 6), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert (op_counts(path)["ScatterElements"], op_counts(path)["ScatterND"]) == (0, 1)
    assert "ConstantOfShape" not in op_counts(path)
    assert_agrees(path, module, torch.randn(3, 11), devices=["portable"])

"""The rotation of element pairs, shared by rotary embeddings and Mamba-3."""

from ssmrt.custom_ops.onnx.builder.tensor import KEEP, Size, Tensor, concat


def rotate(
    u: Tensor, cos: Tensor, sin: Tensor, *, pairs: Size, interleaved: bool, distance: Size
) -> Tensor:
    """Pair j is elements (2j, 2j + 1) of the last axis if `interleaved`, else (j, j + distance)."""
    if interleaved:
        first, second = u[..., 0 : 2 * pairs : 2], u[..., 1 : 2 * pairs : 2]
    else:
        first, second = u[..., :pairs], u[..., distance : distance + pairs]
    first, second = first * cos - second * sin, first * sin + second * cos
    if not interleaved:
        return concat([first, u[..., pairs:distance], second, u[..., distance + pairs :]], -1)
    woven = concat([first.unsqueeze(-1), second.unsqueeze(-1)], -1)
    return concat([woven.reshape(*[KEEP] * (u.rank - 1), 2 * pairs), u[..., 2 * pairs :]], -1)

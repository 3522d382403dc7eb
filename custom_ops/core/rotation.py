"""The rotation of element pairs, shared by rotary embeddings and Mamba-3."""

import torch
from torch import Tensor


def rotate(u: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, distance: int) -> Tensor:
    """Turn pair j of the last axis of `u` by the angle whose cosine is `cos[..., j]`.

    Pair j is elements (2j, 2j + 1) if `interleaved`, else (j, j + distance). The elements that
    belong to no pair pass through.
    """
    pairs = cos.shape[-1]
    if interleaved:
        first, second = u[..., : 2 * pairs : 2], u[..., 1 : 2 * pairs : 2]
    else:
        first, second = u[..., :pairs], u[..., distance : distance + pairs]
    first, second = first * cos - second * sin, first * sin + second * cos
    if interleaved:
        return torch.cat([torch.stack([first, second], -1).flatten(-2), u[..., 2 * pairs :]], -1)
    return torch.cat([first, u[..., pairs:distance], second, u[..., distance + pairs :]], -1)

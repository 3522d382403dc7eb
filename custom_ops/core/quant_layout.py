"""Quantised matrices: tiles of 32 x 32 small integers, with a scale for each row of a tile.

A matrix (outputs, inputs), padded with zeros to whole tiles, is stored as bytes shaped
(outputs / 32, inputs / 32, 64 + 128 * bits). A tile starts with its 32 scales in little-endian
fp16. Its integers follow as (8 groups, 32 outputs, 4 inputs), which is the order that CPUs' and
GPUs' 8-bit dot products read, so kernels run on the mapped file as it is. 8-bit integers are two's
complement. 4-bit integers have 8 added; a byte has group g in its low half and g + 4 in its high.
"""

import torch
from torch import Tensor

TILE = 32
SCALE_BYTES = 2 * TILE


def tile_bits(tiles: Tensor) -> int:
    return (tiles.shape[-1] - SCALE_BYTES) * 8 // TILE**2


def pack(integers: Tensor, scales: Tensor, bits: int) -> Tensor:
    """integers: (outputs, inputs), in whole tiles. scales: (outputs, inputs / 32)."""
    groups = integers.to(torch.int8).unflatten(1, (-1, 8, 4)).unflatten(0, (-1, TILE))
    groups = groups.permute(0, 2, 3, 1, 4)
    if bits == 4:
        groups = (groups + 8).view(torch.uint8)
        groups = groups[:, :, :4] | groups[:, :, 4:] << 4
    header = scales.to(torch.float16).unflatten(0, (-1, TILE)).transpose(1, 2).contiguous()
    return torch.cat([header.view(torch.uint8), groups.flatten(2).view(torch.uint8)], -1)


def unpack(tiles: Tensor) -> Tensor:
    """The padded matrix in fp32, which holds it exactly."""
    scales = tiles[..., :SCALE_BYTES].contiguous().view(torch.float16).float()
    groups = tiles[..., SCALE_BYTES:].unflatten(-1, (-1, TILE, 4))
    if tile_bits(tiles) == 4:
        integers = torch.cat([groups & 15, groups >> 4], 2).float() - 8
    else:
        integers = groups.view(torch.int8).float()
    matrix = (integers * scales[:, :, None, :, None]).permute(0, 3, 1, 2, 4)
    return matrix.reshape(tiles.shape[0] * TILE, tiles.shape[1] * TILE)

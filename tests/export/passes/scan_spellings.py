"""Small modules that scan in several directions, each spelling it as some research code does."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.export import stand_ins

with stand_ins():
    from mamba_ssm import Mamba, Mamba2
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

WIDTH, RANK, STATE = 6, 3, 4


def written_into_slices(x):
    batch, channels, height, width = x.shape
    xs = x.new_empty(batch, 4, channels, height * width)
    xs[:, 0], xs[:, 1] = x.flatten(2), x.mT.flatten(2)
    xs[:, 2:] = xs[:, :2].flip(-1)
    return xs


def merged_in_pairs(ys, height, width):
    y = ys[:, :2] + ys[:, 2:].flip(-1)
    return y[:, 0] + y[:, 1].unflatten(-1, (width, height)).mT.flatten(2)


def rotated(x):
    return torch.stack([x.rot90(turns, (2, 3)).flatten(2) for turns in range(4)], 1)


def rotated_back(ys, height, width):
    grids = [ys.unflatten(-1, (height, width)), ys.unflatten(-1, (width, height))]
    return sum(grids[turns % 2][:, turns].rot90(-turns, (2, 3)).flatten(2) for turns in range(4))


def repeated(x):
    xs = x.flatten(2)[:, None].repeat(1, 2, 1, 1)
    return torch.cat([xs, xs.flip(-1)], 1)


def reduced(ys, height, width):
    return (ys[:, :2] + ys[:, 2:].flip(-1)).sum(1)


def never_put_back(ys, height, width):
    return ys.sum(1)


class CrossScan(nn.Module):
    """As VMamba's SS2D, with grouped convolutions in place of einsums."""

    def __init__(self, scan, merge):
        super().__init__()
        self.scan, self.merge = scan, merge
        self.x_proj = nn.Conv1d(4 * WIDTH, 4 * (RANK + 2 * STATE), 1, groups=4)
        self.dt_proj = nn.Conv1d(4 * RANK, 4 * WIDTH, 1, groups=4, bias=False)
        self.A = nn.Parameter(-torch.rand(4 * WIDTH, STATE))
        self.D, self.dt_bias = (nn.Parameter(torch.randn(4 * WIDTH)) for _ in range(2))

    def forward(self, image):
        _, height, width, _ = image.shape
        xs = self.scan(image.permute(0, 3, 1, 2)).flatten(1, 2)
        dt, B, C = self.x_proj(xs).unflatten(1, (4, -1)).split([RANK, STATE, STATE], 2)
        xs, dt, B, C = (u.float() for u in (xs, self.dt_proj(dt.flatten(1, 2)), B, C))
        A, D, dt_bias = (weight.float() for weight in (self.A, self.D, self.dt_bias))
        ys = selective_scan_fn(xs, dt, A, B, C, D, None, dt_bias, True)
        y = self.merge(ys.unflatten(1, (4, -1)), height, width)
        return y.mT.unflatten(1, (height, width)).to(image.dtype)


class SeparateCalls(nn.Module):
    """A scan for each direction, with channels-last linear layers and a gate after the sum."""

    def __init__(self):
        super().__init__()
        self.x_projs = nn.ModuleList(nn.Linear(WIDTH, RANK + 2 * STATE) for _ in range(4))
        self.dt_projs = nn.ModuleList(nn.Linear(RANK, WIDTH) for _ in range(4))
        self.A = nn.Parameter(-torch.rand(4, WIDTH, STATE))

    def scan(self, index, x):
        dt, B, C = self.x_projs[index](x).split([RANK, STATE, STATE], -1)
        dt = F.softplus(self.dt_projs[index](dt))
        return selective_scan_fn(x.mT, dt.mT, self.A[index], B.mT, C.mT).mT

    def forward(self, image):
        _, height, width, _ = image.shape
        rows, columns = image.flatten(1, 2), image.transpose(1, 2).flatten(1, 2)
        by_rows = self.scan(0, rows) + self.scan(1, rows.flip(1)).flip(1)
        by_columns = self.scan(2, columns) + self.scan(3, columns.flip(1)).flip(1)
        y = by_rows.unflatten(1, (height, width))
        return (y + by_columns.unflatten(1, (width, height)).transpose(1, 2)) * F.silu(image)


class ByColumns(nn.Module):
    """As Mamba-ND: a whole mixer, on a transposed image."""

    def __init__(self):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), Mamba(WIDTH, STATE)

    def forward(self, image):
        x = image.transpose(1, 2).flatten(1, 2)
        x = x + self.mixer(self.norm(x))
        return x.unflatten(1, (image.shape[2], image.shape[1])).transpose(1, 2)


class BothWays(nn.Module):
    """One mixer on a batch that holds each sequence twice, or two mixers."""

    def __init__(self, mixer, stacked):
        super().__init__()
        self.onward, self.backward = mixer(), None if stacked else mixer()

    def forward(self, x):
        if self.backward:
            return self.onward(x) + self.backward(x.flip(1)).flip(1)
        onward, backward = self.onward(torch.cat([x, x.flip(1)])).chunk(2)
        return onward + backward.flip(1)


class Quasiseparable(nn.Module):
    """As Hydra: Mamba-2 on a stacked batch, with each direction's output one token late."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, 2 * (2 + 2 * STATE))
        self.A = nn.Parameter(-torch.rand(2))

    def forward(self, x):
        onward, backward = self.proj(x).chunk(2, -1)
        dt, B, C = torch.cat([onward, backward.flip(1)]).split([2, STATE, STATE], -1)
        xs = torch.cat([x, x.flip(1)]).unflatten(-1, (2, -1))
        y = mamba_chunk_scan_combined(xs, F.softplus(dt), self.A, B[:, :, None], C[:, :, None], 8)
        y = y.flatten(2).roll(1, 1)
        y[:, 0] = 0
        return y[: x.shape[0]] + y[x.shape[0] :].flip(1)


IMAGE, SEQUENCE = (2, 3, 5, WIDTH), (2, 7, WIDTH)
mamba2 = partial(Mamba2, WIDTH, STATE, headdim=4)

SPELLINGS = {
    "slice_writes": (partial(CrossScan, written_into_slices, merged_in_pairs), IMAGE),
    "rotations": (partial(CrossScan, rotated, rotated_back), IMAGE),
    "repeats": (partial(CrossScan, repeated, reduced), IMAGE),
    "never_put_back": (partial(CrossScan, written_into_slices, never_put_back), IMAGE),
    "separate_calls": (SeparateCalls, IMAGE),
    "by_columns": (ByColumns, IMAGE),
    "vim_stand_in": (partial(Mamba, WIDTH, STATE, bimamba_type="v2", if_devide_out=True), SEQUENCE),
    "vim_first_version": (partial(Mamba, WIDTH, STATE, bimamba_type="v1"), SEQUENCE),
    "stacked_batch": (partial(BothWays, partial(Mamba, WIDTH, STATE), True), SEQUENCE),
    "flipped_mamba2": (partial(BothWays, mamba2, False), SEQUENCE),
    "quasiseparable": (Quasiseparable, SEQUENCE),
}

"""Random stacks of layers that can stream. Each maps (batch, 3, time) to (batch, 3, time')."""

import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.custom_ops import selective_scan
from tests.export.agreement import Lambda

WIDTH = 3


def convolution(draw):
    taps, groups = draw.randint(1, 4), draw.choice([1, WIDTH])
    options = {"stride": draw.choice([1, 1, 2, 3]), "dilation": draw.randint(1, 2)}
    return nn.Conv1d(WIDTH, WIDTH, taps, padding=draw.randint(0, taps), groups=groups, **options)


def causal_convolution(draw):
    taps, groups = draw.randint(2, 4), draw.choice([1, WIDTH])
    conv = nn.Conv1d(WIDTH, WIDTH, taps, padding=taps - 1, groups=groups)
    return Lambda(lambda self, x: self.conv(x).tanh()[..., : 1 - taps], conv=conv)


def transposed_convolution(draw):
    taps, stride = draw.randint(1, 5), draw.randint(1, 3)
    padding, extra = draw.randint(0, taps // 2), draw.randrange(stride)
    return nn.ConvTranspose1d(WIDTH, WIDTH, taps, stride, padding, extra)


def image_convolution(draw):
    pads = (1, 1, draw.randint(0, 2), draw.randint(0, 1))
    return Lambda(
        lambda self, x: self.conv(F.pad(x.mT[:, None], pads))[:, 0].mT, conv=nn.Conv2d(1, 1, 3)
    )


def padding(draw):
    mode = draw.choice(["constant", "constant", "reflect", "replicate"])
    value = draw.choice([0, 0, 1.5]) if mode == "constant" else None
    pads = (draw.randint(0, 3), draw.randint(0, 2))
    return Lambda(lambda _, x: F.pad(x, pads, mode, value))


def slicing(draw):
    steps = slice(draw.randint(0, 2), draw.choice([None, -1, -2]), draw.choice([1, 1, 2]))
    return Lambda(lambda _, x: x[..., steps])


def pooling(draw):
    taps = draw.randint(2, 3)
    return draw.choice([nn.MaxPool1d, nn.AvgPool1d])(taps, draw.randint(1, 2), draw.randint(0, 1))


def upsampling(draw):
    return nn.Upsample(scale_factor=draw.randint(2, 3), mode=draw.choice(["nearest", "linear"]))


def recurrent(draw):
    layer = draw.choice([nn.GRU, nn.LSTM])(WIDTH, WIDTH, draw.randint(1, 2), batch_first=True)
    return Lambda(lambda self, x: self.layer(x.mT)[0].mT, layer=layer)


def scan(_):
    def forward(self, x):
        u = x.mT.contiguous()
        return selective_scan(u, u, self.A, u[:, :, None].sin(), u[:, :, None].cos())[0].mT

    return Lambda(forward, A=-torch.rand(WIDTH, WIDTH) - 0.5)


def running_mean(_):
    return Lambda(lambda _, x: x - x.cumsum(2) / torch.arange(1, x.shape[2] + 1))


def residual(draw):
    reach = draw.randint(1, 3)
    conv = nn.Conv1d(WIDTH, WIDTH, reach + 1)
    ahead = draw.randint(0, reach)

    def forward(self, x):
        rows = (
            each.mT.reshape(-1, WIDTH) for each in (x, self.conv(F.pad(x, (reach - ahead, ahead))))
        )
        return sum(rows).view(x.shape[0], -1, WIDTH).mT

    return Lambda(forward, conv=conv)


def sub_pixel(_):
    conv = nn.Conv1d(WIDTH, 2 * WIDTH, 1)
    return Lambda(lambda self, x: self.conv(x).mT.reshape(x.shape[0], -1, WIDTH).mT, conv=conv)


def token_shift(_):
    return Lambda(lambda _, x: x + torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1]], 2))


def sigmoid(_):
    """It makes any step that should have been zero visible."""
    return nn.Sigmoid()


LAYERS = [
    *(convolution, causal_convolution, transposed_convolution, image_convolution, padding, slicing),
    *(
        pooling,
        upsampling,
        recurrent,
        scan,
        running_mean,
        residual,
        sub_pixel,
        token_shift,
        sigmoid,
    ),
]


def random_stack(draw, depth):
    """The stack, and the names of its layers."""
    kinds = draw.sample(LAYERS, depth)
    return nn.Sequential(*(kind(draw) for kind in kinds)).eval(), [kind.__name__ for kind in kinds]

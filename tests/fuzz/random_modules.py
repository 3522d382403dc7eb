"""Small random modules, biased to the patterns that export rewrites.

A program is Python source, so that a failure can be read and rerun. Each line makes a tensor with
three axes from earlier ones, and is kept only if PyTorch runs it at all the given sizes.
"""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.custom_ops import causal_conv1d, references_only, selective_scan, ssd_scan

CHANNELS = 4
NAMES = {
    "F": F,
    "torch": torch,
    "causal_conv1d": causal_conv1d,
    "selective_scan": selective_scan,
    "ssd_scan": ssd_scan,
}


def example(batch, length):
    """Ordinary values, with ties, and a token of zeros."""
    x = torch.randn(batch, length, CHANNELS, generator=torch.Generator().manual_seed(length))
    x[-1] = x[-1].round()
    x[0, 2:3] = 0
    return x


@dataclass
class Program:
    lines: list[str] = field(default_factory=list)
    weights: list[torch.Tensor] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def __str__(self):
        shapes = ", ".join(f"w[{i}]: {tuple(w.shape)}" for i, w in enumerate(self.weights))
        return "\n".join([f"# {shapes}", *self.lines, f"return {', '.join(self.outputs)}"])


class Pack(nn.Module):
    """Several programs on one input. Much of an export's time does not depend on its size."""

    def __init__(self, programs):
        super().__init__()
        self.programs = programs
        self.weights = nn.ModuleList(nn.ParameterList(program.weights) for program in programs)

    def forward(self, x):
        outputs = []
        for program, weights in zip(self.programs, self.weights, strict=True):
            names = {**NAMES, "x": x, "w": weights}
            exec("\n".join(program.lines), names)
            outputs += [names[name] for name in program.outputs]
        return outputs


class Writer:
    """Each method in `STEPS` gives the source of a new value, made from the value named `v`."""

    def __init__(self, seed, sizes):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.program = Program()
        self.runs = [{**NAMES, "x": example(*size), "w": self.program.weights} for size in sizes]
        self.values = ["x"]

    def write(self):
        wanted = self.random.randint(4, 8)
        while len(self.values) <= wanted:
            step = self.random.choices(list(STEPS), list(STEPS.values()))[0]
            self.attempt(step, self.values[-1] if self.chance(0.85) else self.pick(*self.values))
        self.program.outputs = [self.values[-1]]
        self.program.outputs += [name for name in self.values[1:-1] if self.chance(0.15)]
        return self.program

    @torch.no_grad()
    def attempt(self, step, v):
        name, count = f"v{len(self.values)}", len(self.program.weights)
        try:
            *before, result = step(self, v).split("; ")
            line = "; ".join([*before, f"{name} = {result}"])
            with references_only():
                for names in self.runs:
                    exec(line, names)
            is_usable = all(is_tame(names[name]) for names in self.runs)
        except (RuntimeError, IndexError, ValueError):
            is_usable = False
        if is_usable:
            self.values.append(name)
            self.program.lines.append(line)
        else:
            del self.program.weights[count:]

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self):
        return self.random.randrange(-3, 3)

    def size(self, v, axis):
        """The size of an axis that is the same for every input."""
        (size,) = {names[v].shape[axis] for names in self.runs}
        return size

    def weight(self, *shape):
        self.program.weights.append(0.5 * torch.randn(shape, generator=self.generator))
        return f"w[{len(self.program.weights) - 1}]"

    def other(self):
        return self.pick(*self.values)

    def transpose(self, v):
        return self.pick(f"{v}.mT", f"{v}.mT", f"{v}.permute({self.random.sample(range(3), 3)})")

    def flip(self, v):
        return f"{v}.flip({self.pick(1, 1, -1, 0, (1, 2))})"

    def slice(self, v):
        start = self.pick("", "", 0, 1, 2, -1, -3, -20)
        stop = self.pick("", -1, 1, 3, 12, 64, "x.shape[1]", f"{self.other()}.shape[{self.axis()}]")
        return at(v, self.axis(), f"{start}:{stop}:{self.pick(1, 1, 1, 2)}")

    def table(self, v):
        axis, rows = self.axis(), self.pick(6, 12, 200)
        shape = [rows if a == axis % 3 else 1 for a in range(3)]
        part = at(self.weight(*shape), axis, f":{v}.shape[{axis}]")
        return f"{v if rows == 200 else at(v, axis, f':{rows}')} {self.pick('+', '*')} {part}"

    def pad(self, v):
        pads = [self.pick(0, 0, 1, 3, -1) for _ in range(self.pick(2, 4))]
        how = self.pick("", "", "value=0.5", "mode='replicate'", "mode='reflect'")
        return f"F.pad({v}, {pads}, {how})"

    def chunk(self, v):
        axis = self.axis()
        return f"p = {v}.chunk({self.pick(2, 2, 3)}, {axis}); " + self.pick(
            "p[0]", "p[0] * F.silu(p[1])", f"torch.cat(p[::-1], {axis})"
        )

    def concatenate(self, v):
        axis = self.axis()
        joined = f"torch.cat([{v}, {self.other()}, {v}.tanh()], {axis})"
        return at(joined, axis, self.pick(":", "1:", "2:7", ":4", "-5:", "4:8"))

    def write_slice(self, v):
        axis, part = self.axis(), self.pick("1:3", ":1", "-2:", "::2", "0", "-1")
        return f"p = {v}.clone(); {at('p', axis, part)} = {at(self.other(), axis, part)}.sin(); p"

    def einsum(self, v):
        other = at(self.other(), self.axis(), self.pick(":", ":1"))
        equation = self.pick("abc,abd->acd", "abc,adc->abd", "abc,abc->cab", "...c,...c->...c")
        return f"torch.einsum('{equation}', {v}, {other}) / 4"

    def broadcast(self, v):
        axis = self.axis()
        match self.random.randrange(5):
            case 0:
                other = self.weight(self.size(v, axis), *[1] * (2 - axis % 3))
            case 1:
                other = f"{self.other()}.{self.pick('mean', 'amax')}({axis}, keepdim=True)"
            case 2:
                other = at(self.other(), axis, self.pick("0", "-1", ":1"))
            case _:
                other = self.other()
        return self.pick(f"{v} + {other}", f"{other} * {v}", f"{v} * F.silu({other})")

    def activation(self, v):
        name = self.pick("silu", "silu", "relu", "relu6", "gelu", "hardswish", "softplus")
        low, high = self.pick(-1, 0, 1), self.pick(-0.5, 0.5, 6)
        return self.pick(
            f"F.{name}({v})", f"F.{name}({v})", f"{v}.clamp({low}).clamp(max={high}) + 0.1 * {v}"
        )

    def norm(self, v):
        axis, size = self.pick(-1, -1, 2, 1), self.size(v, -1)
        mean = f"{self.pick(f'{v}.pow(2)', f'({v} * {v})')}.mean({axis}, keepdim=True) + 1e-2"
        gain = self.pick("", f" * {self.weight(size)}", f" * {self.weight(1)}")
        return self.pick(
            f"{v} * torch.rsqrt({mean}){gain}",
            f"{v} / torch.sqrt({mean}){gain}",
            f"F.layer_norm({v}, [{size}], {self.weight(size)}, eps=1e-2)",
            f"F.rms_norm({v}, [{size}], {self.weight(size)}, eps=1e-2)",
        )

    def batch_norm(self, v):
        mean, root, gain, shift = (self.weight(self.size(v, 1)) for _ in range(4))
        return f"F.batch_norm({v}, {mean}, {root}.exp(), {gain}, {shift})"

    def along(self, v):
        call = self.pick("softmax({})", "cumsum({}) / 4", "roll(2, {})", "roll(-1, {})")
        return f"{v}.{call.format(self.axis())}"

    def linear(self, v):
        axis = self.pick(-1, -1, 1)
        weight = self.weight(self.pick(4, 4, 6), self.size(v, axis))
        return f"F.linear({v}, {weight})" if axis == -1 else f"{weight} @ {v}"

    def reshape(self, v):
        return self.pick(
            f"{v}.flatten(0, 1)[None]",
            f"{v}.flatten(1)[..., None]",
            f"{v}.unflatten(-1, (2, -1)).transpose(1, 2).flatten(0, 1)",
            f"{v}.unflatten(-1, (2, -1)).flip(2).flatten(2)",
            f"{v}[:, None].transpose(2, 3).sin().squeeze(1)",
            f"{v}.mT.reshape({v}.shape)",
        )

    def convolution(self, v):
        first = self.pick(v, f"{v}.mT")
        channels, width = self.size(v, 1 if first == v else 2), self.pick(1, 2, 3, 4)
        groups, dilation = self.pick(channels, channels, 1), self.pick(1, 1, 1, 2)
        count, reach = channels * self.pick(1, 1, 1, 2), (width - 1) * dilation
        weight, bias = self.weight(count, channels // groups, width), self.weight(count)
        given, padding, kept = self.pick(
            (first, reach, f":{first}.shape[-1]"),
            (first, reach, f":-{self.pick(reach, 1)}"),
            (f"F.pad({first}, {self.pick((reach, 0), (0, reach))})", 0, ":"),
            (first, self.pick(reach // 2, reach + 1), ":"),
        )
        options = f"{self.pick(bias, None)}, {self.pick(1, 1, 1, 2)}, {padding}, {dilation}"
        y = f"F.conv1d({given}, {weight}, {options}, {groups})[..., {kept}]"
        return self.pick(y, f"F.silu({y})") + self.pick("", ".mT")

    def image_convolution(self, v):
        channels, size = self.size(v, -1), self.pick(1, 3)
        groups = channels if size > 1 else 1
        weight = self.weight(channels, channels // groups, size, size)
        image = f"torch.stack([{v}, {v}.cos()], {self.pick(1, 2)}).permute(0, 3, 1, 2)"
        y = f"F.conv2d({image}, {weight}, padding={size // 2}, groups={groups})"
        return f"{y}.permute(0, 2, 3, 1).flatten(1, 2)"

    def causal_convolution(self, v):
        weight, activation = self.weight(self.size(v, -1), 3), self.pick("none", "silu")
        return f"causal_conv1d({v}, {weight}, activation='{activation}')[0]"

    def scan(self, v):
        channels, flip = self.size(v, -1), self.pick("", "", ".flip(1)", ".flip(2)")
        B, C = (f"(u @ {self.weight(channels, 3)})[:, :, None]" for _ in range(2))
        bias = self.weight(self.pick(channels, channels, 1))
        raw = self.pick("u", "u.mean(1, keepdim=True).expand_as(u)", f"{v}")
        dt, softplus = self.pick((f"F.softplus({raw} + {bias})", False), (f"{raw} + {bias}", True))
        options = f"dt_softplus={softplus}, reverse={self.chance(0.2)}"
        A, D = self.weight(channels, 3), self.weight(channels)
        call = f"selective_scan(u, {dt}, -{A}.exp(), {B}, {C}, {D}, {options})"
        gate = self.pick("u", v, "u[:, :1]", "u[:1]", "s.mean(-1)[:, None]")
        y = self.pick("y", f"(y * F.silu({gate}))")
        return f"u = {v}{flip}.tanh(); y, s = {call}; {y}{self.pick(flip, flip, '')}"

    def chunked_scan(self, v):
        channels = self.size(v, -1)
        dt, B = f"u @ {self.weight(channels, 2)}", f"(u @ {self.weight(channels, 3)})[:, :, None]"
        call = f"ssd_scan(u.unflatten(-1, (2, -1)), {dt}, -{self.weight(2)}.exp(), {B}, {B})"
        return f"u = {v}.tanh(); {call}[0].flatten(2)"

    def attention(self, v):
        self.size(v, -1)
        keys = f"{self.other()}[{self.pick(':', ':1')}]"
        mask = self.pick("", "is_causal=True", f"({keys}[..., :1] > 0).mT", f"{v}[..., :1]")
        return f"F.scaled_dot_product_attention({v}, {keys}, {keys}.sin(), {mask})"


STEPS = {
    Writer.transpose: 5,
    Writer.flip: 4,
    Writer.slice: 3,
    Writer.table: 1,
    Writer.pad: 2,
    Writer.chunk: 2,
    Writer.concatenate: 3,
    Writer.write_slice: 1,
    Writer.einsum: 2,
    Writer.broadcast: 5,
    Writer.activation: 2,
    Writer.norm: 3,
    Writer.batch_norm: 2,
    Writer.along: 1,
    Writer.linear: 2,
    Writer.reshape: 2,
    Writer.convolution: 8,
    Writer.image_convolution: 1,
    Writer.causal_convolution: 1,
    Writer.scan: 4,
    Writer.chunked_scan: 1,
    Writer.attention: 1,
}


def at(v, axis, index):
    return f"{v}[{':, ' * (axis % 3)}{index}]"


def is_tame(value):
    """Neither empty nor huge, and of values that do not magnify rounding."""
    return value.dim() == 3 and 0 < value.numel() < 1 << 16 and value.abs().max() < 100

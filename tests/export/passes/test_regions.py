"""Random programs of the ops that regions grow through, with transposes and flips among them."""

import math
from random import Random

import numpy as np
import pytest

from ssmrt.export.passes.flip_removal import remove_flips
from ssmrt.export.passes.transpose_removal import remove_transposes
from tests.export.passes.graphs import FLIP, parse, random, rewritten


def step(choose, x, shapes, const):
    """One node's right-hand side, and the shape of its result."""
    shape = shapes[x]
    rank, axis = len(shape), choose.randrange(len(shape))
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    signed = axis - choose.choice([0, rank])
    twin = choose.choice([name for name in shapes if shapes[name] == shape])
    order = choose.sample(range(rank), rank)
    spread = [choose.choice([1, n]) for n in shape[axis:]]
    pads = [choose.randrange(2) for _ in range(2 * rank)]
    transpose = f"Transpose<perm={order}>({x})", tuple(shape[i] for i in order)
    flip = f"Slice({x}, minus, first, {const([signed])}, minus)", shape
    options = [transpose, flip] * 5 + [
        (f"Tanh({x})", shape),
        (f"Sub({x}, {twin})", shape),
        (f"Mul({const(random(*spread))}, {x})", shape),
        (f"Concat<axis={signed}>({x}, {twin})", (*before, 2 * size, *after)),
        (f"ReduceSum({x}, {const([signed])})", (*before, 1, *after)),
        (f"Slice({x}, {const([0])}, {const([1])}, {const([signed])})", (*before, 1, *after)),
        (f"Pad({x}, {const(pads)})", tuple(n + sum(pads[i::rank]) for i, n in enumerate(shape))),
        (f"MatMul({x}, {const(random(shape[-1], 3))})", (*shape[:-1], 3)),
        (f"LayerNormalization<epsilon=1.0>({x}, {const(random(shape[-1]))})", shape),
    ]
    reshapes = [(*before, 2, size // 2, *after)] if size % 2 == 0 and rank < 5 else []
    if rank < 5:
        options.append((f"Unsqueeze({x}, {const([axis])})", (*before, 1, size, *after)))
    if rank > 1:
        options.append((f"MatMul({const(random(3, shape[-2]))}, {x})", (*shape[:-2], 3, shape[-1])))
        options.append((f"Gather<axis={signed}>({x}, {const(size - 1)})", (*before, *after)))
        options += [(f"Squeeze({x}, {const([signed])})", (*before, *after))] * 2 * (size == 1)
        reshapes += [(*before, math.prod(shape[axis : axis + 2]), *after[1:])]
    options += [(f"Reshape({x}, {const(new)})", new) for new in reshapes]
    return choose.choice(options)


def program(seed):
    choose, constants, lines = Random(seed), {}, []
    shapes = {"x": tuple(choose.choice([1, 2, 3, 4, 4]) for _ in range(choose.randint(2, 4)))}

    def const(value):
        constants[f"c{len(constants)}"] = np.asarray(value)
        return f"c{len(constants) - 1}"

    for index in range(12):
        text, shapes[f"v{index}"] = step(choose, choose.choice([*shapes][-2:]), shapes, const)
        lines.append(f"v{index} = {text}")
    body = "\n".join(lines)
    ends = [name for name in shapes if not any(f"{name}{end}" in body for end in ",)")]
    used = {
        name: value for name, value in constants.items() if f"{name}," in body or f"{name})" in body
    }
    outputs = ", ".join(f"float{list(shapes[name])} {name}" for name in ends)
    return parse(f"g(float{list(shapes['x'])} x) => ({outputs}) {{{body}}}", **used, **FLIP)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_programs_keep_their_results_and_lose_data_movement(first):
    before = after = 0
    for seed in range(first, first + 50):
        model = program(seed)
        before += sum(node.op_type in ("Transpose", "Slice") for node in model.graph)
        left = rewritten(model, remove_transposes, remove_flips)
        after += left["Transpose"] + left["Slice"]
    assert after < before

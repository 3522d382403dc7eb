"""Following time through PyTorch's graph: each tensor's rate, and how late its steps are final.

A frame is the shortest stretch of the input after which every stride starts afresh. A tensor has
`rate` steps for each frame. After `n` frames, its first `rate * n + ready` steps are final: no
later input changes them, and neither does the signal's end. A negative `ready` is a delay.
"""

import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.fx import Node

from ssmrt.export.analysis.axis_flow import (
    ITEMS,
    Along,
    AxisFlow,
    Extent,
    Flow,
    Last,
    Mixed,
    is_tensor,
    nodes_in,
    read_by_value,
    takes_all,
)
from ssmrt.export.analysis.calls import Formulas, arguments, op_name, value_of
from ssmrt.export.analysis.clamps import Clamps
from ssmrt.export.analysis.op_axes import OUR_OPS
from ssmrt.export.analysis.time_ops import (
    Excerpt,
    Interpolation,
    OverlapAdd,
    Overwrite,
    Positions,
    Recurrence,
    Shift,
    TimeOp,
    Window,
    time_op,
)
from ssmrt.export.sizes.formulas import to_expression
from ssmrt.runtime.format.conditions import Expression, Operation, Size, evaluate

LENGTH = Size("time", 0, "time")
"""In an expression, the length of the whole signal."""

_LINEAR_UPSAMPLING = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_LONGEST_FRAME = 1 << 20


class TimeFlow(AxisFlow):
    """`scales` has PyTorch's symbols for the inputs' lengths, as multiples of the signal's."""

    def __init__(
        self, graph: torch.fx.Graph, scales: Mapping[sympy.Symbol, int], example: int
    ) -> None:
        self.scales, self.clamps = scales, Clamps(scales, example)
        self.frame = self._find_frame(graph)
        self.ops: dict[Node, TimeOp] = {}
        """The nodes that act along time."""
        self.warm_up: dict[Node, int] = {}
        """The frames that must have come before a node can start."""
        self.needing_whole_frames: set[Node] = set()
        """Nodes that compute something else if the signal ends within a frame."""
        self._delays: dict[Node, Fraction] = {}
        self._exact = Formulas({}, self.clamps.removed)
        self._overhangs: dict[Expression, list[int]] = {}
        super().__init__(graph, self._in_frames(self.frame))

    def signals(self, node: Node) -> list[Node]:
        """The inputs of `node` that carry time."""
        return [each for each in read_by_value(node) if isinstance(self.flows[each], Along)]

    def layout(self, node: Node) -> tuple[Along, Extent]:
        """Those of a node that carries time, or of its first result."""
        flow, value = self.flows[node], value_of(node)
        extent = self.extent(value if is_tensor(node) else value[0])
        assert isinstance(flow, Along) and extent is not None
        return flow, extent

    def rate(self, node: Node) -> int:
        """Where time shares an axis with a free size, a step spans that size."""
        flow, extent = self.layout(node)
        return int((extent.per_item if flow.run is None else flow.run).as_content_primitive()[0])

    def ready(self, node: Node) -> int:
        return math.floor(-self._delays[node] * self.rate(node))

    def length(self, node: Node) -> Expression:
        """The steps of the whole tensor, in terms of `LENGTH`."""
        value = value_of(node) if is_tensor(node) else value_of(node)[0]
        size = value.shape[self.layout(node)[0].axis].node.expr
        sizes = {
            s: LENGTH if n == 1 else Operation("*", (n, LENGTH)) for s, n in self.scales.items()
        }
        return to_expression(self.clamps.removed(size), sizes)

    def overhangs(self, node: Node) -> list[int]:
        """The steps that the whole tensor has beyond `rate` for each complete frame, for each
        length of the incomplete frame at the signal's end."""
        length, rate = self.length(node), self.rate(node)
        if length not in self._overhangs:
            totals = range(self.frame, 2 * self.frame)
            steps = (evaluate(length, {LENGTH.input: (total,)}) for total in totals)
            self._overhangs[length] = [int(count) - rate for count in steps]
        return self._overhangs[length]

    def growth_at_end(self, node: Node, shift: Shift) -> int:
        """The most steps that `node` adds after the end of its signal."""
        (x,) = self.signals(node)
        pairs = zip(self.overhangs(node), self.overhangs(x), strict=True)
        return max(after - before for after, before in pairs) - shift.before

    def counts_items(self, node: Node) -> bool:
        """`length % 4` counts too, though it is the same after every frame."""
        number = value_of(node)
        is_number = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and self._varies(number)

    def _in_frames(self, frame: int) -> Formulas:
        sizes = {symbol: scale * frame * ITEMS for symbol, scale in self.scales.items()}
        return Formulas(sizes, self.clamps.removed)

    def _find_frame(self, graph: torch.fx.Graph) -> int:
        """The shortest length at whose multiples no size in the graph is rounded."""
        tensors = (value_of(node) for node in graph.nodes if is_tensor(node))
        sizes = {str(size): size for tensor in tensors for size in tensor.shape}
        frame = 1
        while frame < _LONGEST_FRAME:
            formulas = map(self._in_frames(frame).of, sizes.values())
            rounded = {part for formula in formulas for part in formula.atoms(sympy.floor)}
            rates = (part.args[0].coeff(ITEMS).as_coeff_Mul()[0] for part in rounded)
            factor = math.lcm(*(rate.q for rate in rates))
            if factor == 1:
                break
            frame *= factor
        return frame

    def _has_items(self, tensor: torch.Tensor) -> bool:
        return any(map(self._varies, tensor.shape))

    def _varies(self, number: Any) -> bool:
        names = {symbol.name for symbol in self._exact.of(number).free_symbols}
        return any(symbol.name in names for symbol in self.scales)

    def _constant(self, number: Any) -> int | None:
        formula = self._exact.of(number)
        return int(formula) if formula.is_Integer else None

    def _flow_of(self, node: Node) -> Flow:
        inputs = read_by_value(node) if node.op == "call_function" else []
        flows = [flow for each in inputs if (flow := self.flows[each]) is not None]
        is_result = node.target is operator.getitem and node.args[0] in self._results
        if mixed := next((flow for flow in flows if isinstance(flow, Mixed)), None):
            return mixed
        if not is_result:
            if any(isinstance(flow, Last) for flow in flows) and not self._appends_last(node):
                is_alone = all(isinstance(flow, Last) for flow in flows)
                is_fixed = not any(map(self.counts_items, inputs))
                is_number = not isinstance(value_of(node), torch.Tensor | list | tuple)
                return Last() if is_alone and is_fixed and not is_number else Mixed(node)
            if inputs and (op := self._time_op(node)):
                self.ops[node] = op
                return self._along_time(node, op)
        flow = self.flows[node] = super()._flow_of(node)
        if isinstance(flow, Along):
            if flow.is_position or not all(map(self._is_linear, filter(self.counts_items, inputs))):
                return Mixed(node)
            self._delays[node] = self._common_delay(node)
            if "upsample" in op_name(node):
                self._note_uneven_stretch(node)
        return flow

    def _appends_last(self, node: Node) -> bool:
        """As in `cat([x, x[:, -1:]], 1)`. Only a flush reads that part, and by then it is final."""
        op = self._time_op(node)
        lasts = {each for each in read_by_value(node) if isinstance(self.flows[each], Last)}
        return isinstance(op, Shift) and lasts <= {*op.suffix} - {*op.prefix}

    def _is_linear(self, number: Node) -> bool:
        return not sympy.expand(self.formulas.of(number)).diff(ITEMS).has(ITEMS)

    def _common_delay(self, node: Node) -> Fraction:
        """An op that keeps steps apart waits for its latest input, and for a whole step."""
        signals = [] if node.op == "placeholder" else self.signals(node)
        varying = [each for each in signals if self.layout(each)[0].run is not None]
        if not varying:
            extent = self.layout(node)[1]
            delay = sympy.cancel(-extent.extra / extent.per_item)
            return Fraction(delay.p, delay.q)
        grid = math.gcd(*map(self.rate, (node, *varying)))
        return Fraction(math.ceil(max(self._delays[each] for each in varying) * grid), grid)

    def _note_uneven_stretch(self, node: Node) -> None:
        """Resizing to another tensor's length is by a whole factor only for whole frames."""
        x = self.signals(node)[0]
        if not self.is_sequence(x):
            self.needing_whole_frames.add(node)
            return
        factor = self.rate(node) // self.rate(x)
        if self.overhangs(node) != [factor * steps for steps in self.overhangs(x)]:
            self.needing_whole_frames.add(node)

    def is_sequence(self, node: Node) -> bool:
        """Whether the axis holds time, and nothing else."""
        return (
            is_tensor(node) and self.is_in_order(node) and self.layout(node)[1].per_item.is_Integer
        )

    def _time_op(self, node: Node) -> TimeOp | None:
        name, args, signals = op_name(node), arguments(node), self.signals(node)
        if name == "arange" and self._has_items(value_of(node)):
            start, step = args.get("start", 0), args.get("step", 1)
            is_fixed = not isinstance(start, Node) and not isinstance(step, Node)
            return Positions(start, step) if is_fixed else None
        if not signals or (name == "slice" and takes_all(args)):
            return None
        x = signals[0]
        if not all(map(self.is_sequence, signals)):
            return None
        axis = self.layout(x)[0].axis
        if name == "recurrence":  # a parallel scan, with time first
            return Recurrence(starts_at_zero=False) if axis == 0 else None
        if name in _LINEAR_UPSAMPLING and axis >= 2 and (extent := self.extent(value_of(node))):
            factor = extent.per_item / self.rate(x)
            is_local = factor == 1 or (factor.is_Integer and not args["align_corners"])
            return Interpolation(int(factor)) if is_local else None
        return time_op(node, x, axis, self._constant)

    def _along_time(self, node: Node, op: TimeOp) -> Flow:
        value, signals = value_of(node), self.signals(node)
        if isinstance(op, Excerpt):
            if op.start < 0:
                return Last()
            self._needs(node, signals[0], op.start + op.count)
            return None  # it stays the same for the rest of the stream
        result = value if is_tensor(node) else value[0]
        extent = self.extent(result)
        if extent is None or not self._has_fitting_inputs(node, op):
            return Mixed(node)
        run = extent.per_item
        if op_name(node) == "im2col" and isinstance(op, Window):
            # Rows and columns share an axis. If time is the column, it repeats for each row.
            run = run if op.place == 0 else sympy.Integer(self.rate(signals[0])) / op.stride
        if not run.is_Integer:
            return Mixed(node)
        flow = self.flows[node] = Along(extent.axis, run)
        delay = self._delay(node, op)
        if delay is None:
            return Mixed(node)
        self._delays[node] = delay
        if not is_tensor(node):
            self._results[node] = [flow, *(Last() for _ in value[1:])]
        return flow

    def _has_fitting_inputs(self, node: Node, op: TimeOp) -> bool:
        """Whether time enters the op only where its rule expects it."""
        args, signals, name = arguments(node), self.signals(node), op_name(node)
        carrying = [key for key, each in nodes_in(args) if each in signals]
        counted = {key for key, each in nodes_in(args) if self.counts_items(each)}
        if len({self.layout(each)[0].axis for each in signals}) > 1:
            return False
        if name in ("pad", "constant_pad_nd"):
            return sum(isinstance(n, Node) and self.counts_items(n) for n in args["pad"]) <= 1
        if not counted <= {"start", "end", "output_size"}:
            return False
        if isinstance(op, Recurrence) and name in OUR_OPS and OUR_OPS[name].states:
            return set(carrying) <= OUR_OPS[name].row_axes.keys()
        if isinstance(op, Overwrite) or name == "recurrence":
            return carrying in (["self", "src"], ["A", "X"])
        return len(carrying) <= 1

    def _delay(self, node: Node, op: TimeOp) -> Fraction | None:
        """None if the result's rate is not the one that the op's rule gives."""
        rate, signals = self.rate(node), self.signals(node)
        if isinstance(op, Positions):
            return Fraction(-min(self.overhangs(node)), rate)
        x = signals[0]
        ready, growth = min(map(self.ready, signals)), Fraction(1)
        if isinstance(op, Window):
            growth = Fraction(1, op.stride)
        elif isinstance(op, OverlapAdd | Interpolation):
            growth = Fraction(op.stride if isinstance(op, OverlapAdd) else op.factor)
        if op_name(node) == "im2col" and isinstance(op, Window):
            windows = self.rate(x) * growth
            return Fraction(-op.ready(ready)) / windows if windows.denominator == 1 else None
        if any(rate != self.rate(each) * growth for each in signals):
            return None
        assert not isinstance(op, Excerpt)
        if isinstance(op, Overwrite):
            whole, part = (arguments(node)[name] for name in ("self", "src"))
            ready = min(self.ready(whole), self.ready(part) + op.start)
        else:
            ready = op.ready(ready)
        ready = min(ready, *self.overhangs(node))

        if isinstance(op, Recurrence):
            self.warm_up[node] = -ready // rate + 1
        elif isinstance(op, Interpolation) and op.factor > 1:
            self._needs(node, x, 1)
        elif isinstance(op, Shift) and op.mode != "constant" and op.before > 0:
            steps = op.before + (op.before + 1 if op.mode == "reflect" else 1)
            self.warm_up[node] = -((ready - steps) // rate)
        if isinstance(op, Interpolation):
            self._note_uneven_stretch(node)
        return Fraction(-ready, rate)

    def _needs(self, node: Node, x: Node, steps: int) -> None:
        """`node` starts with the first `steps` of `x`."""
        self.warm_up[node] = -((self.ready(x) - steps) // self.rate(x))

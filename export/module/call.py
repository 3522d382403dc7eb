"""The arguments of one call of a module."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

from torch import Tensor
from torch.utils._pytree import tree_is_leaf, tree_leaves, tree_map_only


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts, in the order that a graph lists them."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def as_fields(result: object) -> object:
    """A dataclass that PyTorch cannot look into as a dict of its fields; anything else as it is."""
    if not is_dataclass(result) or isinstance(result, type) or not tree_is_leaf(result):
        return result
    return {each.name: getattr(result, each.name, None) for each in fields(result)}


def result_leaves(result: object) -> list[object]:
    """What a module returned in nested tuples, lists, dicts and dataclasses, in a graph's order."""
    leaves = []
    for leaf in tree_leaves(result):
        opened = as_fields(leaf)
        leaves += [leaf] if opened is leaf else result_leaves(opened)
    return leaves


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        """The graph's inputs. Everything else in a call is a constant of the graph."""
        return tensors_in((self.args, dict(self.kwargs)))

    def with_tensors(self, tensors: Iterable[Tensor]) -> Self:
        supply = iter(tensors)
        tree = (self.args, dict(self.kwargs))
        return type(self)(*tree_map_only(Tensor, lambda _: next(supply), tree))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.with_tensors(map(function, self.tensors))

    def copy(self) -> Self:
        """A call whose tensors alias nothing, so that a model may write to them."""
        return self.map(lambda tensor: tensor.detach().contiguous().clone())

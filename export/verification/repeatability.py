"""Refusing a model that is not a function of its inputs, as a graph must be."""

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ssmrt.export.errors import ExportError
from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import run_pytorch, to_array
from ssmrt.export.module.snapshot import Snapshot
from ssmrt.export.verification.cases import Case, fresh_case
from ssmrt.export.verification.comparison import largest_distance
from ssmrt.export.verification.submodules import first_to_differ, intermediates

_NEGLIGIBLE = 1e-6
_FAR = 1_000_003


def repeatable_cases(module: nn.Module, example: Call, before: Snapshot) -> list[Case]:
    """The example and, if PyTorch takes them, fresh values of its sizes.

    What `forward` changes in the module may be a cache or a log, but not a state: something that
    one call writes and a later one reads. `before` is a snapshot from before any call.
    """
    first_draws, later_draws = itertools.count(), itertools.count()
    with before.watching_writes():
        first = Case("the example", {}, example, run_pytorch(module, example, draws=first_draws))
    held = [_fingerprints(before)]
    cases = [first, *filter(None, [fresh_case(module, example, (), {})])]
    held.append(_fingerprints(before))
    is_repeated = _gives(module, first, seed=1, draws=later_draws)
    held.append(_fingerprints(before))
    changed = list(dict.fromkeys(name for stage in held for name in stage))
    moving = [name for name in changed if any(s.get(name) != held[0].get(name) for s in held)]

    if changed and next(first_draws) > next(later_draws):
        raise ExportError(
            f"the model draws noise on its first call and keeps it in `{changed[0]}`, while a file "
            "would draw it at every run; call the model once before exporting it"
        )
    if not is_repeated:
        before.restore()
        if changed and _gives(module, first, seed=1):
            raise _stateful(moving or changed)
        once, again = (intermediates(module, example, seed) for seed in range(2))
        raise ExportError(
            "the model is random in eval mode in a way that a file cannot follow, or changes "
            "itself as it runs: two runs on one input first differ in "
            f"{first_to_differ(module, once, again, _NEGLIGIBLE)}; draw there with torch.rand or "
            "torch.randn and no seed or generator of its own, or make that part deterministic"
        )
    # A slow average or a counter may be read and yet not have shown in three calls.
    suspects = [c for c in before.changes() if c.name in moving and c.key is not None]
    for change in suspects:
        change.replace(tree_map(_moved_far, change.value))
    if suspects and not _gives(module, cases[-1], seed=0):
        raise _stateful([change.name for change in suspects])
    return cases


def _gives(module: nn.Module, case: Case, seed: int, draws: Iterator[int] | None = None) -> bool:
    try:
        outputs = run_pytorch(module, case.call, seed, draws)
    except ExportError:
        return False
    return largest_distance(outputs, case.expected) <= _NEGLIGIBLE


def _fingerprints(before: Snapshot) -> Mapping[str, object]:
    """Those of everything that has changed, by name."""

    def fingerprint(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.shape, hash(to_array(leaf).tobytes())
        return leaf if isinstance(leaf, int | float | str) else type(leaf)

    return {c.name: [*map(fingerprint, tree_leaves(c.value))] for c in before.changes()}


def _moved_far(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return (
            ~leaf
            if leaf.dtype == torch.bool
            else leaf + (100 if leaf.is_floating_point() else _FAR)
        )
    if isinstance(leaf, bool):
        return not leaf
    return leaf + _FAR if isinstance(leaf, int | float) else leaf


def _stateful(names: list[str]) -> ExportError:
    return ExportError(
        f"the model keeps state between calls in {', '.join(f'`{name}`' for name in names[:3])}, "
        "which a file would freeze; make forward() take that state and return the new one, or "
        "pad with zeros and export with stream=True"
    )

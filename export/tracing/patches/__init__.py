"""Code that stands in for parts of a model while it is traced, and calls our ops.

The check of the finished file runs the model without these, on its authors' own code.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from unittest.mock import patch as mock

from torch import nn
from torch.distributions import Distribution

from ssmrt.export.tracing.patches.attention import ATTENTION, attention_patches
from ssmrt.export.tracing.patches.complex_ops import COMPLEX_OPS
from ssmrt.export.tracing.patches.constants import constant_readers
from ssmrt.export.tracing.patches.fourier import FOURIER
from ssmrt.export.tracing.patches.interception import intercepting
from ssmrt.export.tracing.patches.mambapy_blocks import mambapy_patches
from ssmrt.export.tracing.patches.parallel_scan import (
    parallel_scans_as_recurrences,
    recurrence_translations,
)
from ssmrt.export.tracing.patches.patch import Patch, patched
from ssmrt.export.tracing.patches.pooling import POOLING
from ssmrt.export.tracing.patches.respellings import RESPELLINGS
from ssmrt.export.tracing.patches.sampling import sampling
from ssmrt.export.tracing.patches.stft import STFT
from ssmrt.export.tracing.patches.symbolic_int import free_sizes, model_files
from ssmrt.export.tracing.patches.transformers_experts import experts_patches
from ssmrt.export.tracing.patches.transformers_mixers import transformers_patches

__all__ = [
    "Patch",
    "free_sizes",
    "model_files",
    "patched",
    "recurrence_translations",
    "substituted",
]


@contextmanager
def substituted(module: nn.Module) -> Iterator[None]:
    """Within the block, the scans and the attention of `module` are our ops."""
    finders = (attention_patches, experts_patches, mambapy_patches, transformers_patches)
    functions = {**ATTENTION, **COMPLEX_OPS, **FOURIER, **POOLING, **RESPELLINGS, **STFT}
    with ExitStack() as stack:
        stack.enter_context(patched([patch for find in finders for patch in find(module)]))
        stack.enter_context(intercepting(module, functions, constant_readers(module), sampling))
        stack.enter_context(_unvalidated_distributions())
        stack.enter_context(parallel_scans_as_recurrences())
        yield


def _unvalidated_distributions() -> AbstractContextManager[object]:
    """A distribution tests the values of its arguments, which a trace cannot see."""
    return mock.object(Distribution, "_validate_args", False)

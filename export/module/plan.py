"""Everything about an export but the module."""

from collections.abc import Sequence
from dataclasses import dataclass

from ssmrt.export.module.call import Call
from ssmrt.export.sizes.dimensions import Axis
from ssmrt.export.tracing.trace import Pass
from ssmrt.export.tracing.translations import Translations


@dataclass(frozen=True, kw_only=True)
class Plan:
    call: Call
    axes: Sequence[Axis]
    passes: Sequence[Pass]
    opset: int
    input_names: Sequence[str]
    output_names: Sequence[str]
    translations: Translations
    stream: bool
    inline: bool

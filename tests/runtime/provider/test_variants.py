"""Every option of every family. The common ones are in tests/export/checkpoint."""

import numpy as np
import pytest

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits
from tests.models import tiny_mamba_ssm, tiny_transformers

VARIANTS = [
    pytest.param(source, name, id=f"{source.__name__.rpartition('tiny_')[2]}-{name}")
    for source in (tiny_mamba_ssm, tiny_transformers)
    for name in source.VARIANTS
]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "name"), VARIANTS)
def test_every_variant_is_taken_and_gives_the_logits_of_its_bodies(source, name, device, tmp_path):
    def logits(device, step_tokens):
        limits = Limits(step_tokens=step_tokens, max_sequences=1)
        with Generator(tmp_path / "out", device, 1, limits=limits) as generator:
            return generator.logits(np.random.default_rng(0).integers(64, size=70).tolist())

    source.save(name, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out")
    expected = logits("portable", 70)
    for options, step_tokens in (("", 70), ("", 3), ("", 1), (",without=all", 1)):
        gap = logits(device + options, step_tokens) - expected
        assert np.linalg.norm(gap) < 1e-4 * np.linalg.norm(expected)

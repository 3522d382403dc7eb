import builtins
import importlib.util
import runpy
import sys
import warnings

import pytest
import torch

from ssmrt.export.mamba_stand_ins import stand_ins


def upstream_modules():
    prefixes = ("mamba_ssm", "causal_conv1d", "selective_scan_cuda", "triton")
    return {name: module for name, module in sys.modules.items() if name.startswith(prefixes)}


@pytest.fixture
def broken_copy(tmp_path, monkeypatch):
    """An installed or vendored mamba_ssm that fails on import."""
    (tmp_path / "mamba_ssm").mkdir()
    (tmp_path / "mamba_ssm/__init__.py").write_text("raise OSError('libcudart.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)


def test_a_broken_copy_without_classes_gives_way_to_the_stand_ins(broken_copy):
    with pytest.warns(UserWarning, match="libcudart"), stand_ins():
        from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel
    assert MambaLMHeadModel.__module__.startswith("ssmrt")


def test_a_copy_with_classes_is_ignored_only_on_request_and_inside_the_block(broken_copy, tmp_path):
    (tmp_path / "mamba_ssm/extra.py").write_text("class Mamba(object): ...")
    with pytest.raises(OSError, match="own_copy=False"), stand_ins():
        import mamba_ssm
    with stand_ins(own_copy=False):
        import mamba_ssm.ops.triton.layer_norm

        layer = mamba_ssm.Mamba(16)
        assert importlib.util.find_spec("mamba_ssm").origin == "ssmrt stand-in"
        with pytest.raises(ModuleNotFoundError, match=r"mamba_ssm\.extra"):
            import mamba_ssm.extra
    with pytest.raises(OSError, match="libcudart"):
        import mamba_ssm
    assert layer(torch.zeros(1, 3, 16)).shape == (1, 3, 16)


def test_leaving_restores_what_was_imported_before_even_nested_and_after_an_error(monkeypatch):
    for name in ("mamba_ssm", "mamba_ssm.extra", "selective_scan_cuda"):
        monkeypatch.setitem(sys.modules, name, type(sys)(name))
    before = upstream_modules(), builtins.__import__, torch.cuda.device.__init__
    with pytest.raises(KeyError, match="mine"), stand_ins():
        importlib.import_module("mamba_ssm")
        outer = upstream_modules()
        assert "mamba_ssm.extra" not in outer
        with stand_ins():
            from mamba_ssm import Mamba
        assert upstream_modules() == outer
        assert Mamba is outer["mamba_ssm"].Mamba
        raise KeyError("mine")
    assert (upstream_modules(), builtins.__import__, torch.cuda.device.__init__) == before


def test_a_name_without_a_stand_in_is_imported_and_fails_when_called():
    with stand_ins():
        from fla.ops.gla.chunk import chunk_gla
        from mamba_ssm import Mamba9
        from mamba_ssm.ops.triton.layernorm_gated import _layer_norm_bwd
        from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd

        for line in ("from fla.ops import chunk_gla", "import fla.ops.kda"):
            with pytest.raises(ImportError):  # a library must find its own fallback
                exec(line, {"__name__": "transformers.models.kimi"})

    class Derived(Mamba9, torch.nn.Module):
        pass

    assert not isinstance(torch.nn.ReLU(), Mamba9)
    missing = chunk_gla, Derived, _layer_norm_bwd, _chunk_scan_fwd
    names = "chunk_gla", "Mamba9", "_layer_norm_bwd", "_chunk_scan_fwd"
    for function, name in zip(missing, names, strict=True):
        with pytest.raises(NotImplementedError, match=rf"\.{name} has no stand-in"):
            function(torch.ones(1))


def test_a_mamba3_layer_says_which_decay_it_assumes_unless_it_was_told():
    with stand_ins():
        from mamba_ssm import Mamba3

        with pytest.warns(UserWarning, match='mamba3_decay="softplus"'):
            assert Mamba3(16, d_state=8, headdim=8).decay == "heavy_tail"
    with stand_ins(mamba3_decay="heavy_tail"), warnings.catch_warnings(action="error"):
        Mamba3(16, d_state=8, headdim=8)


KERNELS = """
import triton
import triton.language as tl
from packaging import version

RECENT = version.parse(triton.__version__) >= version.parse("2.2.0")
CONFIGS = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (4, 64)]

@triton.autotune(configs=[config for config in CONFIGS if config.num_warps <= 32], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    tl.store(x, 2 * tl.load(x))

SMALLEST = min(config.kwargs["BLOCK"] for config in double.configs)
"""


@pytest.mark.skipif(importlib.util.find_spec("triton") is not None, reason="Triton is installed")
def test_triton_kernels_can_be_defined_without_triton_but_not_launched(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    with stand_ins():
        kernel = runpy.run_path(tmp_path / "kernels.py")["double"]
        assert importlib.util.find_spec("triton") is None
        with pytest.raises(ImportError):
            exec("import triton", {"__name__": "torch.utils._triton"})
    with pytest.raises(RuntimeError, match="double is a Triton kernel"):
        kernel[(1,)](torch.zeros(1), 1)


def test_cuda_guard_lets_a_cpu_tensor_pass():
    x = torch.ones(2)
    with stand_ins(), torch.cuda.device(x.device):
        assert x.sum() == 2

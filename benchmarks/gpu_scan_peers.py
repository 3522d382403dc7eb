"""The Triton kernels of mamba_ssm, fla-core and vLLM, on the arguments of our ops.

Each function returns a call to time. Whatever a peer needs rearranged is rearranged beforehand, and
its autotuner starts afresh, since it would otherwise keep the first shape's choice.
"""

import gc
import importlib
import importlib.util
import os
import sys
import types
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.gpu_timing import seconds

VLLM_WINDOW = 16


def _mamba_ssm(module):
    """Import Triton kernels without the package's models, which need its CUDA extension."""
    if "mamba_ssm" not in sys.modules:
        found = importlib.util.find_spec("mamba_ssm")
        if found is None:
            raise SystemExit("install mamba-ssm and fla-core, or pass --no-peers")
        sys.modules["mamba_ssm"] = package = types.ModuleType("mamba_ssm")
        package.__path__ = found.submodule_search_locations
    return importlib.import_module(f"mamba_ssm.ops.triton.{module}")


def _vllm(module):
    """Import Triton kernels from an unpacked wheel, since vLLM needs a torch of its own."""
    ops = "vllm.model_executor.layers.mamba.ops"
    if ops not in sys.modules:
        found = importlib.util.find_spec("vllm")
        if found is None:
            raise SystemExit("put vLLM's unpacked wheel on PYTHONPATH, or pass --no-peers")
        folder = Path(next(iter(found.submodule_search_locations))).parent / ops.replace(".", "/")
        triton, gpu = importlib.import_module("triton"), torch.cuda.get_device_name()
        platform = mock.Mock(**{f"is_{kind}.return_value": False for kind in ("rocm", "cpu")})
        platform.is_device_capability_family.return_value = False
        stubs = {
            "vllm": {"__path__": []},
            "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": None},
            "vllm.logger": {"init_logger": mock.Mock()},
            "vllm.platforms": {"current_platform": platform},
            "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language},
            "vllm.utils.platform_utils": {
                "get_device_name_as_file_name": lambda: gpu.replace(" ", "_")
            },
            "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": -1},
            ops: {"__path__": [str(folder)]},
        }
        for name, members in stubs.items():
            vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
    return importlib.import_module(f"{ops}.{module}")


def _forget_tuning():
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    for found in gc.get_objects():
        if issubclass(type(found), autotuner):
            found.cache.clear()


def mamba_ssm_scan(x, dt, A, B, C, D, dt_bias):
    """With the faster of its two usual chunk sizes."""
    scan = _mamba_ssm("ssd_combined").mamba_chunk_scan_combined
    _forget_tuning()

    def with_chunks_of(size):
        options = {"dt_bias": dt_bias, "dt_softplus": True, "return_final_states": True}
        return lambda: scan(x, dt, A, B, C, size, D, **options)[0]

    return min(with_chunks_of(128), with_chunks_of(256), key=seconds)


def fla_scan(x, dt, A, B, C, D, dt_bias):
    """It has no softplus, step or skip, so the first two are done beforehand and D must be 0."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    scan = importlib.import_module("fla.ops.simple_gla").chunk_simple_gla
    _forget_tuning()
    delta = F.softplus(dt + dt_bias)
    q, k = (m.expand(-1, -1, x.shape[2], -1).contiguous() for m in (C, B))
    v, g = (x * delta[..., None]).to(x.dtype), delta * A
    return lambda: scan(q, k, v, g, scale=1.0, output_final_state=True)[0]


def fla_delta_rule(q, k, v, g, beta, A, dt_bias, beta_sigmoid):
    """Its gates are activated beforehand. It normalises q and k itself."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    scan = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    g, beta = A * F.softplus(g + dt_bias), beta.sigmoid() if beta_sigmoid else beta
    _forget_tuning()
    return lambda: scan(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)[0]


def _step_arguments(x, dt, A, B, C, D, dt_bias, state):
    dt, D, dt_bias = (u[..., None].expand(*u.shape, x.shape[-1]) for u in (dt[:, 0], D, dt_bias))
    A = A[:, None, None].expand(state.shape[1:])
    given = {"x": x[:, 0], "dt": dt, "A": A, "B": B[:, 0], "C": C[:, 0], "D": D}
    return given | {"state": state.clone(), "dt_bias": dt_bias, "dt_softplus": True}


def mamba_ssm_step(**ours):
    return partial(
        _mamba_ssm("selective_state_update").selective_state_update, **_step_arguments(**ours)
    )


def vllm_step(**ours):
    step, given = _vllm("mamba_ssm").selective_state_update, _step_arguments(**ours)
    y = torch.empty_like(given["x"])

    def run():
        step(**given, out=y)
        return y

    return run


def vllm_replay(**ours):
    """A whole window of steps on the same token, of which the last writes the state."""
    name = "selective_state_update_replayssm_output_only"
    step, given = getattr(_vllm(name), name), _step_arguments(**ours)
    x, B = given["x"], given["B"]
    given |= {
        "x_cache": x.new_zeros(*x.shape[:2], VLLM_WINDOW, x.shape[2]),
        "dt_cache": x.new_zeros(*x.shape[:2], VLLM_WINDOW, dtype=torch.float32),
        "B_cache": B.new_zeros(*B.shape[:2], VLLM_WINDOW, B.shape[2]),
        "bc_pre": B.new_zeros(*B.shape[:2], VLLM_WINDOW, dtype=torch.float32),
        "out": torch.empty_like(x),
    }
    positions = [x.new_full(x.shape[:1], at, dtype=torch.int32) for at in range(VLLM_WINDOW)]
    flushes = [position == VLLM_WINDOW - 1 for position in positions]

    def run():
        for position, flush in zip(positions, flushes, strict=True):
            step(**given, write_pos=position, is_flush=flush, max_cache_len=VLLM_WINDOW)
        return given["out"]

    return run


def mamba_ssm_siso(x, dt, A, trap, angles, B, C, B_bias, C_bias, D, dt_bias, z=None):
    scan = _mamba_ssm("mamba3.mamba3_siso_combined").mamba3_siso_combined
    _forget_tuning()
    delta, A = F.softplus(dt + dt_bias), A.float()
    log_decay = -torch.where(A < 0, 1 / (1 - A), 1 + A) * delta
    per_head = [u.mT.contiguous() for u in (log_decay, delta, trap)]
    angles = angles.expand(-1, -1, x.shape[2], -1)
    return lambda: scan(
        C[:, :, 0], B[:, :, 0], x, *per_head, C_bias[:, 0], B_bias[:, 0], angles, D, z
    )

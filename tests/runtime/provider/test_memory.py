"""The arena, the weights, and running out of room."""

import numpy as np
import pytest
import torch

from ssmrt.runtime import DeviceError, Generator, InferenceError, Limits, Sampling, Session
from ssmrt.runtime.native.library import describe_library
from tests.runtime.provider.graphs import Graph, compiled


def arena_bytes(graph, path, device, tokens):
    with Session(path, device) as session:
        session.run(graph.feeds(tokens))
        return session._backend.compiled.arena_bytes


@pytest.mark.parametrize(("tokens", "bucket"), [(1, 1), (17, 32), (32, 32), (33, 64)])
def test_a_chain_of_any_length_needs_two_buffers_of_its_bucket(tokens, bucket, device, tmp_path):
    graph = Graph(64)
    x = graph.x
    for _ in range(12):
        x = graph.linear(x, 64, 64)
    path = graph.save(tmp_path / "g.onnx", x)
    assert arena_bytes(graph, path, device, tokens) == 2 * bucket * 64 * 4


def test_a_tied_matrix_is_packed_once_and_the_host_copies_only_what_it_joins(device, tmp_path):
    graph = Graph(64)
    table = graph.constant(graph.weight(100, 64))
    x = graph.Gather(table, graph.input("ids", np.int64, ["ids"]))
    x = graph.Mul(graph.silu(graph.linear(x, 64, 64)), graph.linear(x, 64, 64))
    path = graph.save(tmp_path / "g.onnx", graph.Gemm(x, table, transB=1))
    rows = 2 * 64 + (0 if device == "ssmrt:host" else 100)
    assert compiled(path, device).packed_bytes == rows * 64 * 4


@pytest.mark.parametrize("cause", ["activations", "output"])
def test_running_out_of_memory_is_an_error_that_the_session_survives(cause, device, tmp_path):
    graph, size = Graph(), 2**23  # its square is more than any address space holds
    x = graph.Gather(np.ones((1, size), np.float32), graph.input("ids", np.int32, ["ids"]))
    y = graph.Slice(x, [0], [4], [1]) if cause == "activations" else x
    if (device, cause) == ("ssmrt:host", "output"):
        cause = "requested buffer"  # onnxruntime's own allocator
    with Session(graph.save(tmp_path / "g.onnx", y), device) as session:
        with pytest.raises(InferenceError, match=f"allocate memory for .*{cause}"):
            session.run(graph.feeds(1) | {"ids": np.zeros(size, np.int32)})
        assert (session.run(graph.feeds(1) | {"ids": [0]})[y] == 1).all()


def test_pools_that_do_not_fit_are_an_error(device, exported):
    limits = Limits(max_sequences=2**40, state_bytes=2**60)
    with pytest.raises(DeviceError, match="state pools cannot be allocated"):
        Generator(exported("mamba2"), device, limits=limits)


@pytest.mark.cuda
def test_a_gpu_past_the_last_is_refused_and_the_first_still_works(exported):
    count = describe_library().gpu_count
    for device in (f"cuda:{count}", f"ssmrt:cuda:{count}"):
        with pytest.raises(DeviceError, match=rf"has {count} GPU|no device 'cuda:{count}'"):
            Generator(exported("mamba2"), device)
    with Generator(exported("mamba2"), "cuda:0") as generator:
        assert np.isfinite(generator.logits("def ")).all()


@pytest.mark.cuda
@pytest.mark.slow
def test_a_step_that_finds_the_gpu_full_fails_alone(exported):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    greedy, limits = Sampling(max_tokens=8, temperature=0), Limits(step_tokens=1 << 25)
    with Generator(exported("mamba2"), "cuda", limits=limits) as generator:
        before = generator.generate("def ", greedy).text
        length = torch.cuda.mem_get_info()[1] // 4000  # a token's activations take more than that
        with pytest.raises(InferenceError, match="cannot allocate memory"):
            generator.generate([1] * length, greedy)
        assert generator.generate("def ", greedy).text == before

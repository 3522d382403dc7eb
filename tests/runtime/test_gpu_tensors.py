"""`Session` on tensors that stay on the GPU."""

import numpy as np
import pytest
import torch

from ssmrt.runtime import GpuTensor, InputError, Session
from tests.runtime.provider.graphs import BF16, Graph, assert_close
from tests.runtime.provider.test_steps import HYBRID, conversation, portable

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def torch_on_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")


@pytest.fixture
def relu(tmp_path):
    graph = Graph(dtype=BF16)
    return graph.save(tmp_path / "g.onnx", graph.Relu(graph.x))


@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
@pytest.mark.parametrize("device", ["cuda", "ssmrt:cuda", "cuda:nodes"])
def test_it_waits_for_the_producer_and_shares_its_output(device, stream, relu):
    with Session(relu, device) as session, torch.cuda.stream(getattr(torch.cuda, stream)()):
        x = torch.zeros(5, 16, dtype=torch.bfloat16, device="cuda")
        session.run({"x": x})
        torch.cuda._sleep(200_000_000)
        x.normal_()
        (y,) = session.run({"x": x}).values()
    assert isinstance(y, GpuTensor) and (y.shape, y.dtype) == ((5, 16), BF16)
    assert torch.from_dlpack(y).data_ptr() == y.value.data_ptr()
    assert torch.equal(torch.from_dlpack(y), x.relu())


@pytest.mark.parametrize("device", ["cuda", "cuda:nodes"])
def test_pools_are_fed_back_on_the_gpu_beside_indices_on_the_host(device):
    theirs = portable()
    pools = {name: torch.tensor(pool, device="cuda") for name, pool in theirs.pools.items()}
    with Session(HYBRID, device) as session:
        for feeds in conversation():
            results = session.run(feeds | pools)
            pools = {state.past: results[state.present] for state in session.states}
            logits = torch.from_dlpack(results["logits"]).cpu().numpy()
            assert_close([logits], [theirs.run(feeds)], 1e-4)
        with pytest.raises(InputError, match="slot"):
            session.run(feeds | pools | {"slots": torch.tensor([0, 1, 9], device="cuda").int()})


def test_a_tensor_that_cannot_be_shared_is_named(relu):
    x = torch.ones(16, 16, dtype=torch.bfloat16, device="cuda")
    with Session(relu, "cuda") as session:
        session.run({"x": x})  # so that its layout is remembered
        for tensor, message in ((x.float(), "convert it"), (x.T, "contiguous"), (x[0], "shape")):
            with pytest.raises(InputError, match=f"input 'x' .*{message}"):
                session.run({"x": tensor})
    with Session(HYBRID, "cpu") as session, pytest.raises(InputError, match="is on a GPU"):
        session.run(
            dict.fromkeys((spec.name for spec in session.inputs), np.zeros(1)) | {"slots": x}
        )

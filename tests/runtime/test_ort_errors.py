import pytest

from ssmrt.runtime.ort.errors import one_line

TEMPLATE = (
    "[with ERRTYPE = cublasStatus_t; bool THRW = true; SUCCTYPE = cublasStatus_t; "
    "std::conditional_t<THRW, void, common::Status> = void] "
)
PLACE = " ; GPU=0 ; hostname=vm ; file=/src/core/providers/cuda/cuda_stream_handle.cc ; line=79"


@pytest.mark.parametrize(
    ("cause", "call", "name"),
    [
        ("CUBLAS failure 3: the resource allocation failed", "(&cublas_handle_)", "cublasCreate"),
        ("CUDA failure 2: out of memory", "((void**)&p, size)", "cudaMalloc"),
    ],
)
def test_a_cuda_library_that_fails_is_named_without_its_template(cause, call, name):
    error = RuntimeError(f"{TEMPLATE * 2}{cause}{PLACE} ; expr={name}{call}; \n\n")
    assert one_line(error) == f"{cause}, in {name}"

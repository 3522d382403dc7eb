file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
add_library(ssmrt_cuda OBJECT ${sources} ../executor/cuda_device.cc)
target_compile_options(ssmrt_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
# A static runtime lets the library load where there is no CUDA.
set_target_properties(ssmrt ssmrt_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(ssmrt_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_libraries(ssmrt PRIVATE ssmrt_cuda)

# cuBLASLt's oldest supported header: what is built on it runs with any cuBLAS 12 or 13.
find_header(cublaslt_include cublasLt.h "libcublas-dev==12.0.1.189")
find_header(nvtx_include nvtx3/nvToolsExt.h "cuda-nvtx-dev==12.4.127")
target_include_directories(ssmrt_cuda SYSTEM PRIVATE "${cublaslt_include}" "${nvtx_include}")

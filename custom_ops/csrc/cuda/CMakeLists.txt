file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
add_library(ssmrt_cuda OBJECT ${sources} ../executor/cuda_device.cc)
target_compile_options(ssmrt_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
# A static runtime lets the library load where there is no CUDA.
set_target_properties(ssmrt ssmrt_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(ssmrt_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_libraries(ssmrt PRIVATE ssmrt_cuda)

# One unit, built for a short build and not for speed: the kernels do the work.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(ssmrt_graph OBJECT ${sources})
set_target_properties(ssmrt_graph PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(ssmrt_graph PRIVATE $<IF:$<BOOL:${SSMRT_SANITIZE}>,-O0,-O1>)
target_link_libraries(ssmrt PRIVATE ssmrt_graph)

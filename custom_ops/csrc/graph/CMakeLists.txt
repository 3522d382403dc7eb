# The compiler runs once for each model, so it is built as one unit, for a short build and not for
# speed.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "host_kernels.cc$")
add_library(ssmrt_graph OBJECT ${sources})
set_target_properties(ssmrt_graph PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(ssmrt_graph PRIVATE $<IF:$<BOOL:${SSMRT_SANITIZE}>,-O0,-O1>)
target_link_libraries(ssmrt PRIVATE ssmrt_graph)
target_sources(ssmrt PRIVATE host_kernels.cc)

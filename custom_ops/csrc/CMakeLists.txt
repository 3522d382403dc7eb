include_directories("${CMAKE_CURRENT_SOURCE_DIR}")

file(GLOB sources CONFIGURE_DEPENDS *.cc capi/*.cc ops/*.cc ort/*.cc tune/*.cc)
add_library(ssmrt SHARED ${sources})
# These files are small beside the headers that they include, so they are built as two units.
file(GLOB ort_sources CONFIGURE_DEPENDS ort/*.cc)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${ort_sources} PROPERTIES UNITY_GROUP ort)
set_target_properties(ssmrt PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# One file name on every platform.
set_target_properties(ssmrt PROPERTIES PREFIX lib SUFFIX .so
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
target_include_directories(ssmrt SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_compile_definitions(ssmrt PRIVATE SSMRT_VERSION="${PROJECT_VERSION}"
                           SSMRT_CUDA=$<BOOL:${SSMRT_WITH_CUDA}>)
find_package(Threads REQUIRED)
target_link_libraries(ssmrt PRIVATE Threads::Threads)

if(LINUX)
  # onnxruntime unloads the library with a session's options, while threads that ran its kernels
  # live on with thread-local scratch memory; hence nodelete.
  target_link_options(ssmrt PRIVATE "LINKER:-z,nodelete"
                      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

add_subdirectory(cpu)
add_subdirectory(graph)
if(SSMRT_WITH_CUDA)
  add_subdirectory(cuda)
endif()

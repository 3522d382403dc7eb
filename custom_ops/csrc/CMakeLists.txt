include_directories("${CMAKE_CURRENT_SOURCE_DIR}")
add_compile_definitions($<$<PLATFORM_ID:Windows>:SSMRT_BUILDING>)

file(GLOB sources CONFIGURE_DEPENDS *.cc capi/*.cc core/*.cc embed/*.cc ops/*.cc ort/*.cc tune/*.cc)
add_library(ssmrt SHARED ${sources})
# These files are small beside the headers that they include, so they are built as two units.
file(GLOB ort_sources CONFIGURE_DEPENDS embed/*.cc ort/*.cc)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${ort_sources} PROPERTIES UNITY_GROUP ort)
set_target_properties(ssmrt PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_target_properties(ssmrt PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}"
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
target_sources(ssmrt PRIVATE core/os/$<IF:$<PLATFORM_ID:Windows>,windows,posix>.cc)
target_include_directories(ssmrt SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_compile_definitions(ssmrt PRIVATE SSMRT_VERSION="${PROJECT_VERSION}"
                           SSMRT_CUDA=$<BOOL:${SSMRT_WITH_CUDA}>)
find_package(Threads REQUIRED)
target_link_libraries(ssmrt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(LINUX)
  # onnxruntime unloads the library with a session's options, while threads that ran its kernels
  # live on with thread-local scratch memory; hence nodelete.
  target_link_options(ssmrt PRIVATE "LINKER:-z,nodelete"
                      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
elseif(WIN32)
  # ssmrt.dll and ssmrt.lib, as Microsoft's tools name them, with MinGW's runtime inside.
  set_target_properties(ssmrt PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  target_link_options(ssmrt PRIVATE -static)
endif()

add_subdirectory(cpu)

# A few units, built for a short build and not for speed: the kernels do the work.
file(GLOB_RECURSE graph_sources CONFIGURE_DEPENDS compiler/*.cc executor/*.cc generation/*.cc)
list(FILTER graph_sources EXCLUDE REGEX "/cuda_device.cc$")
add_library(ssmrt_graph OBJECT ${graph_sources})
file(GLOB_RECURSE module_sources CONFIGURE_DEPENDS compiler/module/*.cc executor/module/*.cc)
file(GLOB lowering_sources CONFIGURE_DEPENDS compiler/module/lowering/*.cc)
file(GLOB rule_sources CONFIGURE_DEPENDS compiler/module/fusions/*.cc compiler/module/rewrites/*.cc)
foreach(group graph module lowering rule)
  set_source_files_properties(${${group}_sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(ssmrt_graph PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(ssmrt_graph PRIVATE $<IF:$<BOOL:${SSMRT_SANITIZE}>,-O0,-O1>)
target_link_libraries(ssmrt PRIVATE ssmrt_graph)

# The same, apart, because the JSON library's header is large.
file(GLOB file_sources CONFIGURE_DEPENDS files/*.cc)
add_library(ssmrt_files OBJECT ${file_sources})
set_target_properties(ssmrt_files PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(ssmrt_files SYSTEM PRIVATE "${JSON_INCLUDE_DIR}")
target_compile_options(ssmrt_files PRIVATE $<IF:$<BOOL:${SSMRT_SANITIZE}>,-O0,-O1>)
target_link_libraries(ssmrt PRIVATE ssmrt_files)

if(SSMRT_WITH_CUDA)
  add_subdirectory(cuda)
endif()

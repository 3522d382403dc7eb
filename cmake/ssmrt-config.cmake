# Defines ssmrt::ssmrt. If the application has an onnxruntime of its own, the target brings that with
# it. Otherwise the library finds one when it runs.

if(TARGET ssmrt::ssmrt)
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/ssmrt-targets.cmake")
if(CMAKE_CXX_COMPILER_LOADED)
  target_compile_features(ssmrt::ssmrt INTERFACE cxx_std_17)
endif()

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(ONNXRUNTIME_INCLUDE_DIR AND ONNXRUNTIME_LIBRARY)
  target_include_directories(ssmrt::ssmrt INTERFACE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(ssmrt::ssmrt INTERFACE "${ONNXRUNTIME_LIBRARY}")
endif()

# Defines ssmrt::ssmrt, which brings the application's own onnxruntime with it.

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(NOT ONNXRUNTIME_INCLUDE_DIR OR NOT ONNXRUNTIME_LIBRARY)
  set(ssmrt_FOUND FALSE)
  string(CONCAT ssmrt_NOT_FOUND_MESSAGE "onnxruntime was not found. Add its prefix to "
         "CMAKE_PREFIX_PATH, or set ONNXRUNTIME_INCLUDE_DIR and ONNXRUNTIME_LIBRARY.")
elseif(NOT TARGET ssmrt::ssmrt)
  include("${CMAKE_CURRENT_LIST_DIR}/ssmrt-targets.cmake")
  target_include_directories(ssmrt::ssmrt INTERFACE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(ssmrt::ssmrt INTERFACE "${ONNXRUNTIME_LIBRARY}")
  target_compile_features(ssmrt::ssmrt INTERFACE cxx_std_17)
endif()

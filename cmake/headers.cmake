# Finds ONNXRUNTIME_INCLUDE_DIR and HIGHWAY_INCLUDE_DIR. Nothing of either project is linked.

set(prefix "${SSMRT_HEADERS_PREFIX}")
if(NOT prefix)
  set(prefix "${CMAKE_BINARY_DIR}/headers")
  if(NOT EXISTS "${prefix}/complete")
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_headers.py" "${prefix}"
      RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "Could not fetch the headers of onnxruntime and Highway from "
                          "conda-forge. To build offline, set SSMRT_HEADERS_PREFIX.")
    endif()
    file(TOUCH "${prefix}/complete")
  endif()
endif()

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATHS "${prefix}/include"
          PATH_SUFFIXES onnxruntime onnxruntime/core/session
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h PATHS "${prefix}/include"
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)

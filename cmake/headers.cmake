# Finds the headers of other projects. Nothing of those projects is linked.

# Puts the headers of the conda-forge packages that follow `prefix` in prefix/include, once.
function(fetch_headers prefix)
  if(EXISTS "${prefix}/complete")
    return()
  endif()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_headers.py"
            "${prefix}" ${ARGN}
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    list(JOIN ARGN " and " packages)
    message(FATAL_ERROR "Could not fetch the headers of ${packages} from conda-forge. To build "
                        "offline, set SSMRT_HEADERS_PREFIX to a prefix that has them.")
  endif()
  file(TOUCH "${prefix}/complete")
endfunction()

# Sets `variable` to the folder with `header`: the CUDA toolkit's if it is there, or else that of
# SSMRT_HEADERS_PREFIX, or else that of the fetched `package`.
function(find_header variable header package)
  find_path(folder "${header}" PATHS ${CUDAToolkit_INCLUDE_DIRS} "${SSMRT_HEADERS_PREFIX}/include"
            NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT folder)
    string(REGEX MATCH "^[^=]+" name "${package}")
    fetch_headers("${CMAKE_BINARY_DIR}/${name}" "${package}")
    set(folder "${CMAKE_BINARY_DIR}/${name}/include")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

set(prefix "${SSMRT_HEADERS_PREFIX}")
if(NOT prefix)
  set(prefix "${CMAKE_BINARY_DIR}/headers")
  # The C API of 1.24 is the oldest that we support; a library built on it loads in later releases.
  fetch_headers("${prefix}" "onnxruntime-cpp==1.24.2[build=*cpu]" "libhwy==1.4.0")
endif()

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATHS "${prefix}/include"
          PATH_SUFFIXES onnxruntime onnxruntime/core/session
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h PATHS "${prefix}/include"
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
find_header(JSON_INCLUDE_DIR nlohmann/json.hpp "nlohmann_json==3.12.0")

cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ssmrt VERSION ${version} LANGUAGES CXX)

set(SSMRT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO when nvcc is found")
set(SSMRT_HEADERS_PREFIX "" CACHE PATH
    "A prefix with the headers of onnxruntime 1.24 and Highway 1.4; empty fetches them")
option(SSMRT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SSMRT_TESTS "Build the native tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The kernels use GNU extensions. On Windows, GCC spills AVX registers to a stack that it has not
# aligned, which crashes (its bug 54412).
if(WIN32 AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "For Windows, ssmrt needs Clang with MinGW-w64; see docs/installing.md.")
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(SSMRT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  add_link_options(${sanitizers})
endif()

include(cmake/headers.cmake)
include(cmake/cuda.cmake)
add_subdirectory(custom_ops/csrc)

if(SSMRT_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()

include(cmake/package.cmake)

# Resolves SSMRT_CUDA into SSMRT_WITH_CUDA, and enables the language.

set(SSMRT_WITH_CUDA ${SSMRT_CUDA})
if(SSMRT_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # nvcc may have been installed since the last look
  endif()
  check_language(CUDA)
  find_package(CUDAToolkit 12.0 QUIET)
  set(SSMRT_WITH_CUDA OFF)
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
    set(SSMRT_WITH_CUDA ON)
  endif()
endif()

if(SSMRT_WITH_CUDA)
  # Ampere's code also runs on Ada, and the driver compiles its PTX for anything newer than Hopper.
  set(SSMRT_CUDA_CODE "arch=compute_80,code=[sm_80,compute_80]" "arch=compute_90a,code=sm_90a"
      CACHE STRING "The -gencode targets of the CUDA kernels")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  foreach(code IN LISTS SSMRT_CUDA_CODE)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-gencode=${code}>")
  endforeach()
endif()
message(STATUS "ssmrt: CUDA kernels ${SSMRT_WITH_CUDA}")

add_executable(native_tests
    attention.cc call.cc convolutions.cc edges.cc experts.cc main.cc scan_backward.cc scans.cc)
target_include_directories(native_tests PRIVATE "${PROJECT_SOURCE_DIR}/custom_ops/csrc")
target_link_libraries(native_tests PRIVATE ssmrt)
# These tests wait mostly for the compiler, and it is the library that they examine.
target_compile_options(native_tests PRIVATE -O0 -fno-sanitize=all)
# Beside the library, which is where Windows looks for it.
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
if(SSMRT_SANITIZE)
  target_compile_options(ssmrt PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
endif()

set(levels neon)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(levels scalar avx2 avx512)
  if(LINUX)
    add_test(NAME wide_instructions_stay_in_their_level
             COMMAND sh "${CMAKE_CURRENT_SOURCE_DIR}/wide_instructions.sh" "${CMAKE_OBJDUMP}"
                     $<TARGET_FILE:ssmrt>)
  endif()
endif()
foreach(level IN LISTS levels)
  add_test(NAME kernels_${level} COMMAND native_tests ${level})
  set_tests_properties(kernels_${level} PROPERTIES
                       ENVIRONMENT "SSMRT_SIMD=${level};SSMRT_TUNING=off" SKIP_RETURN_CODE 77)
endforeach()

# qemu's default processor has the byte dot product, and this one lacks it.
if(CMAKE_CROSSCOMPILING_EMULATOR MATCHES "qemu-aarch64")
  add_test(NAME kernels_neon_without_dot_product COMMAND native_tests neon)
  set_tests_properties(kernels_neon_without_dot_product PROPERTIES
                       ENVIRONMENT "QEMU_CPU=cortex-a72;SSMRT_TUNING=off")
endif()

if(SSMRT_SANITIZE)
  add_subdirectory(../fuzz ../fuzz)
endif()

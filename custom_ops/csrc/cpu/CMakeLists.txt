set(plain_sources
    dispatch.cc gemm/tuned_gemm.cc moe/routing.cc replay.cc simd/float_mode.cc tasks.cc timer.cc)
target_sources(ssmrt PRIVATE ${plain_sources})

# Everything else is compiled once for each instruction set.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc)
list(REMOVE_ITEM kernel_sources ${plain_sources})
file(GLOB module_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" module/*.cc)
set_source_files_properties(${kernel_sources} PROPERTIES UNITY_GROUP ops)
set_source_files_properties(${module_sources} PROPERTIES UNITY_GROUP module)

# Builds the kernels for one Highway target as the Level `symbol`. No -m flag is passed: simd.h
# says why. Each build is two translation units, as Highway's headers take seconds to parse.
function(add_level symbol highway_target)
  set(name ssmrt_${symbol})
  add_library(${name} OBJECT ${kernel_sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(${name} PRIVATE ..)
  target_include_directories(${name} SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE
      SSMRT_LEVEL=${symbol} HWY_BASELINE_TARGETS=${highway_target}
      HWY_COMPILE_ONLY_STATIC HWY_HEADER_ONLY HWY_DISABLE_PCLMUL_AES ${ARGN})
  # The loops are vectorised and unrolled by hand, so -O3 only doubles the size and the build time.
  target_compile_options(${name} PRIVATE
      $<$<NOT:$<CONFIG:Debug>>:$<IF:$<BOOL:${SSMRT_SANITIZE}>,-Og,-O2>> -fno-math-errno)
  target_link_libraries(ssmrt PRIVATE ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_level(kBaselineLevel HWY_SSE2)
  add_level(kAvx2Level HWY_AVX2)
  # A sanitized build runs only where it is made, and this level takes the longest to compile.
  if(SSMRT_SANITIZE)
    include(CheckCXXSourceRuns)
    check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx512f"); }]] HAS_AVX512)
  endif()
  if(HAS_AVX512 OR NOT SSMRT_SANITIZE)
    add_level(kAvx512Level HWY_AVX3)
  else()
    target_compile_definitions(ssmrt PRIVATE SSMRT_WITHOUT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_level(kBaselineLevel HWY_NEON_WITHOUT_AES)
else()
  add_level(kBaselineLevel HWY_EMU128 HWY_BROKEN_EMU128=0)
endif()

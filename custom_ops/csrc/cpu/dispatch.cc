// Chooses the widest instruction set that the processor has and SSMRT_SIMD allows, once.
#include <cstdio>
#include <string>

#include "core/os.h"
#include "cpu/kernels.h"
#include "cpu/level.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ssmrt::cpu {
namespace {

struct Choice {
  const char* name;
  const Level& kernels;
  bool byte_dot_product;
};

// The width in bits that SSMRT_SIMD allows. A name from another architecture caps by its width.
int allowed_width() {
  const std::string cap = os::environment_variable("SSMRT_SIMD");
  if (cap == "scalar" || cap == "neon") return 128;
  if (cap == "avx2") return 256;
  if (!cap.empty() && cap != "avx512") {
    std::fputs("ssmrt: ignoring SSMRT_SIMD, which must be scalar, avx2, avx512 or neon\n", stderr);
  }
  return 512;
}

// The baseline is whatever every processor of the architecture has: SSE2 on x86-64, NEON on Arm.
Choice choose() {
  [[maybe_unused]] const int width = allowed_width();
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#ifndef SSMRT_WITHOUT_AVX512
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (avx512 && width >= 512)
    return {"avx512", kAvx512Level, __builtin_cpu_supports("avx512vnni") != 0};
#endif
  unsigned eax, ebx, ecx, edx;
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
  if (avx2 && width >= 256) return {"avx2", kAvx2Level, avx_vnni};
#endif
#if defined(__aarch64__) && defined(__linux__)
  return {"neon", kBaselineLevel, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0};
#elif defined(__aarch64__) && defined(__APPLE__)
  return {"neon", kBaselineLevel, true};
#elif defined(__aarch64__)
  return {"neon", kBaselineLevel, false};
#else
  return {"scalar", kBaselineLevel, false};
#endif
}

const Choice& chosen() {
  static const Choice choice = choose();
  return choice;
}

}  // namespace

const char* simd_level() { return chosen().name; }
bool has_byte_dot_product() { return chosen().byte_dot_product; }

#define SSMRT_DISPATCH(Op, kernel) \
  void run(const Op& op, const Context& context) { chosen().kernels.kernel(op, context); }
SSMRT_CPU_KERNELS(SSMRT_DISPATCH)
SSMRT_CPU_MODULE_KERNELS(SSMRT_DISPATCH)
#undef SSMRT_DISPATCH

std::vector<char> pack(const Filter& filter) { return chosen().kernels.pack_filter(filter); }

}  // namespace ssmrt::cpu

// Chooses the widest instruction set that the processor has and SSMRT_SIMD allows, once.
#include <cstdio>
#include <string>
#include <utility>

#include "core/os.h"
#include "cpu/kernels.h"
#include "cpu/level.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ssmrt::cpu {
namespace {

struct Choice {
  const char* name;
  const Level& kernels;
  bool byte_dot_product;
  bool byte_matrix_product = false;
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
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  const bool dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return {"neon", kBaselineLevel, dot_product, dot_product && (getauxval(AT_HWCAP2) & kI8mm)};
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

#if defined(__x86_64__)
// CPUID's EAX and EDX for a subleaf of the extended features. Zeros unless AVX-512 is in use.
std::pair<unsigned, unsigned> extended_features(unsigned subleaf) {
  unsigned eax = 0, ebx, ecx, edx = 0;
  if (chosen().name == std::string("avx512")) __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx);
  return {eax, edx};
}

bool find_bf16_dot_product() { return extended_features(1).first & 1 << 5; }
bool is_amd() { return __builtin_cpu_is("amd"); }

// The system must save the tiles, and Linux does so only for a process that has asked.
bool enable_amx() {
  constexpr unsigned kTilesAndBf16 = 1 << 24 | 1 << 22, kTileData = 18, kTileState = 3 << 17;
  if ((extended_features(0).second & kTilesAndBf16) != kTilesAndBf16) return false;
  unsigned saved, upper_half;
  asm volatile("xgetbv" : "=a"(saved), "=d"(upper_half) : "c"(0));
  if ((saved & kTileState) != kTileState) return false;
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return saved >> kTileData & 1;
#endif
}
#else
bool find_bf16_dot_product() { return false; }
bool is_amd() { return false; }
bool enable_amx() { return false; }
#endif

}  // namespace

const char* simd_level() { return chosen().name; }
bool has_byte_dot_product() { return chosen().byte_dot_product; }
bool has_byte_matrix_product() { return chosen().byte_matrix_product; }

bool has_bf16_dot_product() {
  static const bool kHas = find_bf16_dot_product();
  return kHas;
}

bool bf16_dot_product_beats_fma() { return has_bf16_dot_product() && is_amd(); }

bool has_amx() {
  static const bool kHas = enable_amx();
  return kHas;
}

#define SSMRT_DISPATCH(Op, kernel) \
  void run(const Op& op, const Context& context) { chosen().kernels.kernel(op, context); }
SSMRT_CPU_KERNELS(SSMRT_DISPATCH)
SSMRT_CPU_MODULE_KERNELS(SSMRT_DISPATCH)
#undef SSMRT_DISPATCH

std::vector<char> pack(const Filter& filter) { return chosen().kernels.pack_filter(filter); }

}  // namespace ssmrt::cpu

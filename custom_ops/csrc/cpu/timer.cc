#include "cpu/timer.h"

#include <chrono>
#include <cstring>
#include <fstream>
#include <new>

#include "cpu/kernels.h"

namespace ssmrt::cpu {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");  // other systems go by the instruction set alone
  for (std::string line; std::getline(info, line);) {
    const size_t value = line.find(": ");
    const bool names_it = line.rfind("model name", 0) == 0 || line.rfind("CPU part", 0) == 0;
    if (names_it && value != std::string::npos) return line.substr(value + 2);
  }
  return "CPU";
}

}  // namespace

std::string Timer::name() const {
  static const std::string kProcessor = processor_name() + ", " + simd_level() + ", threads ";
  return kProcessor + std::to_string(threads_);
}

std::shared_ptr<void> Timer::allocate(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{64};  // as onnxruntime's tensors
  return {std::memset(::operator new(bytes, kAlignment), 0xff, bytes),
          [](void* data) { ::operator delete(data, kAlignment); }};
}

void Timer::read(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

double Timer::time(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace ssmrt::cpu

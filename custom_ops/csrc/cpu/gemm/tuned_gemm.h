// A compiled graph's GEMM on the CPU, with the tuner's choice of kernel.
#pragma once

#include <optional>

#include "cpu/kernels.h"

namespace ssmrt::cpu {

// It asks the tuner only on its first run, so a replayed step chooses nothing.
class TunedGemm final : Chooser {
 public:
  explicit TunedGemm(const Gemm& gemm) : gemm_(gemm) {}

  void operator()(Context context);

 private:
  size_t choose(const Offer* offers, size_t count) override;

  Gemm gemm_;
  Context context_{};
  std::optional<size_t> chosen_;
};

}  // namespace ssmrt::cpu

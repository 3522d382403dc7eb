// Division by a number that is fixed for a launch, as one multiplication and one shift.
#pragma once

#include <cstdint>

namespace ssmrt::cuda {

// Exact for divisors from 1 to 2^31 - 1 and dividends from 0 to 2^31 - 1.
class FastDivmod {
 public:
  FastDivmod() = default;
  explicit FastDivmod(int64_t value) : value_(static_cast<int>(value)) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  __host__ __device__ __forceinline__ int value() const { return value_; }

  __device__ __forceinline__ int quotient(int dividend) const {
    return (__umulhi(dividend, multiplier_) + dividend) >> shift_;
  }

  // Replaces `index` by the quotient and returns the remainder. Repeated calls split a flat index
  // into its coordinates, the innermost first.
  __device__ __forceinline__ int divmod(int& index) const {
    const int whole = index;
    index = quotient(whole);
    return whole - index * value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace ssmrt::cuda

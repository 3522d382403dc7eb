// The tuning bucket of a problem. Problems in one bucket are assumed to have the same fastest
// kernel. Its text is the key in the tuning cache.
#pragma once

#include <string>

#include "core/arguments.h"

namespace ssmrt {

class Bucket {
 public:
  explicit Bucket(DType activations) : text_(name_of(activations)) {}

  // For a size that the model fixes.
  Bucket& exact(const char* name, int64_t size) { return add(name + ("=" + std::to_string(size))); }
  // For a size that varies from call to call. It counts as the next power of two.
  Bucket& rounded(const char* name, int64_t size) {
    int64_t limit = 1;
    while (limit < size) limit *= 2;
    return add(name + ("<=" + std::to_string(limit)));
  }
  Bucket& rounded(const Sequences& sequences) {
    return rounded("sequences", sequences.count)
        .rounded("length", sequences.max_length)
        .rounded("tokens", sequences.tokens);
  }
  // Names the weights' type unless it is that of the activations.
  Bucket& weights(DType type, DType activations) {
    return type == activations ? *this : add("weights=" + std::string(name_of(type)));
  }
  Bucket& flag(const char* name, bool is_set) { return is_set ? add(name) : *this; }

  const std::string& text() const { return text_; }

 private:
  static const char* name_of(DType type) {
    return type == DType::kFloat32 ? "fp32" : type == DType::kFloat16 ? "fp16" : "bf16";
  }
  Bucket& add(const std::string& part) {
    text_ += " " + part;
    return *this;
  }

  std::string text_;
};

}  // namespace ssmrt

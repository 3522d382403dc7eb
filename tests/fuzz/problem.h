// One call of an op: drawn valid by the op's recipe, and then perhaps given faults.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "fuzz.h"
#include "registry.h"

namespace ssmrt::fuzz {

using Sizes = std::vector<int64_t>;
using Bytes = std::vector<unsigned char>;

// A draw that would take too much memory or time. It is dropped.
struct Oversized {};

// The product of sizes, which stops at INT64_MAX.
int64_t product(const Sizes& sizes);
Sizes operator+(Sizes outer, const Sizes& inner);

struct Argument {
  DType type = DType::kAbsent;
  Sizes shape;
  int64_t row = 0, gap = 0;  // elements in a token's row, and between rows
  Sizes indices;             // the first values of an index input
};

class Problem {
 public:
  Problem(const RegisteredOp& op, Random& random);

  // From 1 to `most`, mostly small or near a power of two. In a vast problem it may be enormous.
  int64_t size(int64_t most);
  // A number of tokens or sequences. In a vast problem it is often 0, which leaves tensors empty.
  int64_t count(int64_t most);
  // Drops the problem if it takes more multiply-adds than its share.
  void costs(const Sizes& factors) const;

  // An optional input is left out half of the time, unless it is `put`.
  void put(std::string_view name, const Sizes& shape);
  void offer(std::string_view name, const Sizes& shape);
  // The same for an input whose tokens may lie apart.
  void offer_rows(std::string_view name, const Sizes& tokens, const Sizes& row);
  void put_indices(std::string_view name, const Sizes& shape, Sizes values);
  void set(std::string_view name, AttributeValue value);

  Argument& input(std::string_view name);
  // The memory of an input, of exactly its size.
  Bytes fill(const Argument& argument);
  std::string describe() const;

  const RegisteredOp& op;
  Random& random;
  const bool vast;
  std::vector<Argument> inputs;
  std::vector<Attribute> attributes;

 private:
  size_t position(std::string_view name) const;

  const int64_t most_work_;
  const DType activations_;
  const bool wild_values_;
};

inline constexpr int64_t kMostBytes = 1 << 20;  // in one tensor

// Gives `problem` inputs and attributes that its op must take, unless the problem is vast.
void follow_recipe(Problem& problem);
void add_fault(Problem& problem);

}  // namespace ssmrt::fuzz

// A value of a module: a strided view of a buffer. Transposing, slicing, flipping, broadcasting and
// most reshapes only change the view.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "compiler/source.h"

namespace ssmrt::module {

using Ints = std::vector<int64_t>;

// Kernels do not have these two types. Sizes are computed in one, and filters stored in the other.
using graph::kFloat64;
inline constexpr DType kInt8{3};

int64_t bytes_of(DType type);
bool is_real(DType type);     // fp32, fp16 or bf16
bool is_integer(DType type);  // or bool
bool kernels_take(DType type);

// Throws InvalidArgument if a size is negative, or if arithmetic on the sizes could overflow.
int64_t count_of(const Ints& shape);
std::string text_of(const Ints& shape);
// 0, 1, ... up to `end`, which is left out.
Ints iota(int64_t end, int64_t first = 0);

struct View {
  int buffer = -1;
  DType type = DType::kAbsent;
  int64_t offset = 0;
  Ints shape, strides;  // in elements

  // Without gaps, with its axes in memory in `order`, outermost first.
  static View dense(int buffer, DType type, const Ints& shape, const Ints& order);

  explicit operator bool() const { return buffer >= 0; }
  // Strides of axes of size 1 play no part.
  bool operator==(const View& other) const;
  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t elements() const;
  // Without counting the repeats of a broadcast.
  int64_t distinct_elements() const;
  // The axes from the largest stride to the smallest. Those that have no say keep their places.
  Ints order() const;
  // Whether it has no gaps or repeats, in any order of axes; and in their own order.
  bool is_dense() const;
  bool is_contiguous() const;
  bool has_contiguous_rows() const { return shape.back() == 1 || strides.back() == 1; }
  bool runs_forwards() const;

  View permuted(const Ints& axes) const;
  // The inverse of `permuted`.
  View unpermuted(const Ints& axes) const;
  View sliced(int64_t axis, int64_t first, int64_t count, int64_t step = 1) const;
  View flipped(int64_t axis) const { return sliced(axis, shape[axis] - 1, shape[axis], -1); }
  // With a new axis, along which it repeats.
  View with_axis(int64_t axis, int64_t size = 1) const;
  View without_axis(int64_t axis, int64_t index = 0) const;
  // With leading axes of size 1, up to this rank.
  View with_rank(int64_t least) const;
  // By numpy's rules. Throws InvalidArgument if it does not fit.
  View broadcast(const Ints& target) const;
  // Absent if the strides do not allow it. The counts of elements must be equal.
  std::optional<View> reshaped(const Ints& target) const;
  // The order of axes for a copy that can be so reshaped, and that moves the elements least.
  Ints order_for(const Ints& target) const;
};

Ints broadcast_shape(const Ints& a, const Ints& b);

// Orders the axes of views of one shape as the first lies in memory, and joins neighbours where
// all the views allow it. At least one axis remains.
void merge_axes(const std::vector<View*>& views);

// `from` and `onto` have one shape, so each element of the one has its counterpart in the other.
// The result names the counterparts of the elements of `view`, which is in the buffer of `from`.
// It is absent if no strides can. Every fusion across a reshape or a transpose rests on this.
std::optional<View> remap(const View& from, const View& onto, const View& view);

}  // namespace ssmrt::module

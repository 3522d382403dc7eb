#include "compiler/module/view.h"

#include <numeric>

namespace ssmrt::module {
namespace {

// Sorts the positions that have a key by it, largest first. Those whose key is 0 stay in place.
Ints order_by(const Ints& keys) {
  Ints order = iota(keys.size());
  for (size_t a = 0; a < order.size(); ++a) {
    for (size_t b = a + 1; keys[a] && b < order.size(); ++b) {
      if (keys[order[b]] > keys[order[a]]) std::swap(order[a], order[b]);
    }
  }
  return order;
}

// Calls visit(first, end, first_target, end_target) for each smallest run of axes that a reshape
// turns into a run of the target's. A run starts and ends with an axis that is longer than 1.
template <class Visit>
void for_each_run(const Ints& shape, const Ints& target, const Visit& visit) {
  for (size_t a = 0, b = 0;;) {
    while (a < shape.size() && shape[a] == 1) ++a;
    while (b < target.size() && target[b] == 1) ++b;
    if (a == shape.size()) return;
    const size_t first = a, first_target = b;
    int64_t count = shape[a++], target_count = target[b++];
    while (count != target_count) {
      count < target_count ? count *= shape[a++] : target_count *= target[b++];
    }
    visit(first, a, first_target, b);
  }
}

}  // namespace

int64_t bytes_of(DType type) { return type == kFloat64 ? 8 : type == kInt8 ? 1 : size_of(type); }

bool is_real(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16;
}

bool is_integer(DType type) {
  return type == DType::kInt64 || type == DType::kInt32 || type == DType::kBool ||
         type == DType::kUInt8 || type == kInt8;
}

bool kernels_take(DType type) { return is_real(type) || (is_integer(type) && type != kInt8); }

int64_t count_of(const Ints& shape) {
  double bound = 1;  // an empty tensor takes no memory, so nothing else bounds its other sizes
  for (int64_t size : shape) bound *= size < 0 ? 0x1p56 : std::max<int64_t>(size, 1);
  if (bound >= 0x1p56) throw InvalidArgument("no tensor can have the shape " + text_of(shape));
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string text_of(const Ints& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "(" + sizes + ")";
}

Ints iota(int64_t end, int64_t first) {
  Ints numbers(std::max<int64_t>(end - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

View View::dense(int buffer, DType type, const Ints& shape, const Ints& order) {
  View view{buffer, type, 0, shape, Ints(shape.size())};
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    view.strides[*axis] = stride;
    stride *= shape[*axis];
  }
  return view;
}

bool View::operator==(const View& other) const {
  if (buffer != other.buffer || offset != other.offset || shape != other.shape) return false;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

int64_t View::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t View::distinct_elements() const {
  int64_t count = 1;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (strides[axis] || shape[axis] == 0) count *= shape[axis];
  }
  return count;
}

Ints View::order() const {
  Ints keys(shape.size());
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1) keys[axis] = std::abs(strides[axis]);
  }
  return order_by(keys);
}

// Views come from dense buffers by steps that never make two indices meet, except by a stride of 0.
bool View::is_dense() const {
  int64_t span = 1;
  for (int64_t axis = 0; axis < rank(); ++axis) span += (shape[axis] - 1) * std::abs(strides[axis]);
  return span == elements() && span == distinct_elements();
}

bool View::is_contiguous() const {
  int64_t stride = 1;
  for (int64_t axis = rank() - 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && strides[axis] != stride) return elements() == 0;
  }
  return true;
}

bool View::runs_forwards() const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] < 0) return false;
  }
  return true;
}

View View::permuted(const Ints& axes) const {
  View view = *this;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    view.shape[axis] = shape[axes[axis]];
    view.strides[axis] = strides[axes[axis]];
  }
  return view;
}

View View::unpermuted(const Ints& axes) const {
  View view = *this;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    view.shape[axes[axis]] = shape[axis];
    view.strides[axes[axis]] = strides[axis];
  }
  return view;
}

View View::sliced(int64_t axis, int64_t first, int64_t count, int64_t step) const {
  View view = *this;
  view.shape[axis] = count;
  if (count > 0) view.offset += first * strides[axis];
  if (count > 1) view.strides[axis] *= step;
  return view;
}

View View::with_axis(int64_t axis, int64_t size) const {
  View view = *this;
  view.shape.insert(view.shape.begin() + axis, size);
  view.strides.insert(view.strides.begin() + axis, 0);
  if (size != 1) count_of(view.shape);
  return view;
}

View View::without_axis(int64_t axis, int64_t index) const {
  View view = *this;
  view.offset += index * strides[axis];
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

View View::with_rank(int64_t least) const {
  View view = *this;
  const int64_t missing = std::max<int64_t>(least - rank(), 0);
  view.shape.insert(view.shape.begin(), missing, 1);
  view.strides.insert(view.strides.begin(), missing, 0);
  return view;
}

View View::broadcast(const Ints& target) const {
  if (shape == target) return *this;
  count_of(target);
  View view = with_rank(target.size());
  for (size_t axis = 0; axis < target.size(); ++axis) {
    if (view.shape[axis] != 1) continue;
    view.shape[axis] = target[axis];
    view.strides[axis] = 0;
  }
  if (view.shape == target) return view;
  throw InvalidArgument("the shape " + text_of(shape) + " does not broadcast to " +
                        text_of(target));
}

std::optional<View> View::reshaped(const Ints& target) const {
  View view{buffer, type, offset, target, Ints(target.size())};
  if (elements() == 0) return view;
  bool fits = true;
  for_each_run(shape, target, [&](size_t first, size_t end, size_t to_first, size_t to_end) {
    int64_t stride = strides[end - 1];
    for (size_t axis = end; axis-- > first; stride *= shape[axis]) {
      fits &= shape[axis] == 1 || strides[axis] == stride;
    }
    stride = strides[end - 1];
    for (size_t axis = to_end; axis-- > to_first; stride *= target[axis]) {
      view.strides[axis] = stride;
    }
  });
  return fits ? std::optional(std::move(view)) : std::nullopt;
}

// The axes of each run stay together, and the runs keep their order in memory. So an image whose
// channels are last still has them last after a pixel shuffle.
Ints View::order_for(const Ints& target) const {
  if (elements() <= 1) return iota(rank());
  Ints firsts, keys;
  for_each_run(shape, target, [&](size_t first, size_t end, size_t, size_t) {
    int64_t least = 0;
    for (size_t axis = first; axis < end; ++axis) {
      const int64_t stride = shape[axis] > 1 ? std::abs(strides[axis]) : 0;
      if (stride && (!least || stride < least)) least = stride;
    }
    firsts.push_back(firsts.empty() ? 0 : first);
    keys.push_back(least);
  });
  firsts.push_back(rank());
  Ints order;
  for (int64_t run : order_by(keys)) {
    for (int64_t axis = firsts[run]; axis < firsts[run + 1]; ++axis) order.push_back(axis);
  }
  return order;
}

Ints broadcast_shape(const Ints& a, const Ints& b) {
  if (a.size() < b.size()) return broadcast_shape(b, a);
  Ints shape = a;
  auto size = shape.end() - b.size();
  for (int64_t other : b) {
    if (*size == 1) *size = other;
    if (other != 1 && other != *size) {
      throw InvalidArgument("the shapes " + text_of(a) + " and " + text_of(b) +
                            " do not broadcast");
    }
    ++size;
  }
  return shape;
}

void merge_axes(const std::vector<View*>& views) {
  const Ints& sizes = views[0]->shape;
  Ints shape, kept;  // each run of axes is named by its innermost
  for (int64_t axis : views[0]->order()) {
    if (sizes[axis] == 1) continue;
    const auto continues = [&](const View* view) {
      return view->strides[kept.back()] == view->strides[axis] * sizes[axis];
    };
    if (!kept.empty() && std::all_of(views.begin(), views.end(), continues)) {
      shape.back() *= sizes[axis];
      kept.back() = axis;
    } else {
      shape.push_back(sizes[axis]);
      kept.push_back(axis);
    }
  }
  Ints strides;
  for (View* view : views) {
    strides.clear();
    for (int64_t axis : kept) strides.push_back(view->strides[axis]);
    view->shape = shape;
    view->strides = strides;
    if (shape.empty()) view->shape = view->strides = {1};
  }
}

std::optional<View> remap(const View& given_from, const View& given_onto, const View& view) {
  if (view == given_from) return given_onto;
  View from = given_from, onto = given_onto;
  for (int64_t axis = 0; axis < from.rank(); ++axis) {
    if (from.strides[axis] < 0) from = from.flipped(axis), onto = onto.flipped(axis);
  }
  merge_axes({&from, &onto});

  // Each axis of `view` must move along one axis of `from`, and stay within it.
  View result{onto.buffer, onto.type, onto.offset, view.shape, Ints(view.shape.size())};
  Ints least(from.shape.size());
  int64_t rest = view.offset - from.offset;
  for (int64_t along = 0; along < from.rank(); ++along) {
    least[along] = rest / from.strides[along];
    rest %= from.strides[along];
    result.offset += least[along] * onto.strides[along];
  }
  if (rest) return std::nullopt;
  Ints most = least;
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    const int64_t stride = view.strides[axis];
    if (view.shape[axis] == 1 || stride == 0) continue;
    int64_t along = 0;
    while (along + 1 < from.rank() && from.strides[along] > std::abs(stride)) ++along;
    if (stride % from.strides[along]) return std::nullopt;
    const int64_t step = stride / from.strides[along];
    (step < 0 ? least : most)[along] += step * (view.shape[axis] - 1);
    result.strides[axis] = step * onto.strides[along];
  }
  for (int64_t along = 0; along < from.rank(); ++along) {
    if (least[along] < 0 || most[along] >= from.shape[along]) return std::nullopt;
  }
  return result;
}

}  // namespace ssmrt::module

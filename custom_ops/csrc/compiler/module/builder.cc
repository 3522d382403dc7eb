#include "compiler/module/builder.h"

#include <cmath>
#include <new>

#include "compiler/memory_plan.h"
#include "compiler/module/evaluate.h"

namespace ssmrt::module {
namespace {

// A result up to this size takes the host less time once than a kernel's launch takes in each run.
constexpr int64_t kMostKnownElements = 1 << 14;
constexpr int64_t kMostKnownBytes = int64_t{1} << 32;

// The step between the indices, if they are evenly spaced.
std::optional<int64_t> common_step(const Ints& indices) {
  const int64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  for (size_t at = 2; at < indices.size(); ++at) {
    if (indices[at] - indices[at - 1] != step) return std::nullopt;
  }
  return step;
}

// Absent if the strides do not allow it.
std::optional<AlongAxes> join_along(const View& x, const Ints& axes, const Ints& order) {
  AlongAxes split;
  for (int64_t axis : order) {
    const bool is_chosen = std::count(axes.begin(), axes.end(), axis);
    const bool follows_chosen = count_of(sizes_at(x.shape, split.chosen)) > 1;
    (is_chosen ? split.chosen : follows_chosen ? split.inner : split.outer).push_back(axis);
  }
  const auto count = [&](const Ints& group) { return count_of(sizes_at(x.shape, group)); };
  const auto view = x.permuted(split.order())
                        .reshaped({count(split.outer), count(split.chosen), count(split.inner)});
  if (!view || !view->runs_forwards()) return std::nullopt;
  split.view = *view;
  return split;
}

}  // namespace

Ints sizes_at(const Ints& shape, const Ints& axes) {
  Ints sizes;
  sizes.reserve(axes.size());
  for (int64_t axis : axes) sizes.push_back(shape[axis]);
  return sizes;
}

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ints AlongAxes::order() const { return joined(joined(outer, chosen), inner); }

std::optional<AlongAxes> split_along(const View& x, const Ints& axes) {
  return join_along(x, axes, x.order());
}

std::optional<double> Builder::scalar(const View& view) const {
  if (!program[view].host || view.distinct_elements() != 1) return std::nullopt;
  const double value = read_reals(program, {view.buffer, view.type, view.offset, {}, {}})[0];
  if (is_integer(view.type) && std::abs(value) >= 0x1p53) return std::nullopt;
  return value;
}

View Builder::allocate(Place place, DType type, const Ints& shape, const Ints& order) {
  Buffer buffer{place, type, count_of(shape)};
  if (place == Place::kKnown) {
    const int64_t bytes = buffer.elements * bytes_of(type);
    if ((bytes_left_ -= bytes) < 0) throw RunTooLarge();
    char* const memory = bytes > kMostKnownBytes ? nullptr : new (std::nothrow) char[bytes];
    if (!memory) throw graph::OutOfMemory("a constant", static_cast<double>(bytes));
    buffer.host.reset(memory, std::default_delete<char[]>());
  }
  program.buffers.push_back(std::move(buffer));
  return View::dense(static_cast<int>(program.buffers.size()) - 1, type, shape, order);
}

View Builder::temporary(DType type, const Ints& shape, const Ints& order) {
  return allocate(Place::kArena, type, shape, order);
}

View Builder::result(DType type, const Ints& shape, const Ints& order,
                     const std::vector<View>& sources) {
  const bool will_know =
      (must_know || count_of(shape) <= kMostKnownElements) &&
      std::all_of(sources.begin(), sources.end(), [&](const View& x) { return is_known(x); });
  return allocate(will_know ? Place::kKnown : Place::kArena, type, shape, order);
}

View Builder::known(DType type, const Ints& shape) {
  return allocate(Place::kKnown, type, shape, iota(shape.size()));
}

View Builder::constant(DType type, const Ints& shape, const Ints& values) {
  const View view = known(type, shape);
  write(program, view, values);
  return view;
}

View Builder::constant(DType type, const Ints& shape, const std::vector<double>& values) {
  const View wide = known(is_real(type) ? DType::kFloat32 : type, shape);
  write(program, wide, values);
  return cast(wide, type);
}

View Builder::filled(DType type, const Ints& shape, double value) {
  return constant(type, {}, std::vector<double>{value}).broadcast(shape);
}

void Builder::add(Step step) {
  bool writes = false, is_result_known = false;
  for_each_view(step, [&](const View& view, bool is_written) {
    writes |= is_written && view.elements() > 0;
    is_result_known |= is_written && program[view].host;
  });
  if (!writes) return;
  if (auto* map = std::get_if<ElementwiseStep>(&step); map && map->y.rank() > kMaxAxes) {
    return add_in_slices(*map);
  }
  if (!is_result_known) return program.steps.push_back(std::move(step));
  if (const auto* lookup = std::get_if<GatherStep>(&step)) return evaluate(program, *lookup);
  evaluate(program, std::get<ElementwiseStep>(std::move(step)));
}

// Tile and Resize add axes, and may have more than the kernel takes. This removes the shortest.
void Builder::add_in_slices(const ElementwiseStep& step) {
  const Ints& shape = step.y.shape;
  const int64_t axis = std::min_element(shape.begin(), shape.end()) - shape.begin();
  for (int64_t index = 0; index < shape[axis]; ++index) {
    Step slice = step;
    for_each_view(slice, [&](View& view, bool) { view = view.without_axis(axis, index); });
    add(std::move(slice));
  }
}

// Among equals, a computed one: its layout was chosen, where an input's or a weight's was given.
const View& Builder::largest(const std::vector<View>& views) const {
  const auto rank = [&](const View& view) {
    return std::pair(view.distinct_elements(), program[view].place == Place::kArena);
  };
  return *std::max_element(views.begin(), views.end(),
                           [&](const View& a, const View& b) { return rank(a) < rank(b); });
}

View Builder::map(DType type, std::vector<View> inputs, std::vector<Instruction> instructions) {
  Ints shape = inputs[0].shape;
  for (const View& input : inputs) {
    if (input.shape != shape) shape = broadcast_shape(shape, input.shape);
  }
  for (View& input : inputs) {
    if (input.shape != shape) input = input.broadcast(shape);
  }
  const View y = result(type, shape, largest(inputs).order(), inputs);
  // A bool is exact in fp32 too, where it can share a chain with the floats around it.
  const auto is_number = [](const View& x) { return is_integer(x.type) && x.type != DType::kBool; };
  const bool on_integers = is_number(inputs[0]) && (is_integer(type) || !instructions.empty());
  add(ElementwiseStep{std::move(inputs), y, std::move(instructions), on_integers});
  return y;
}

View Builder::binary(Opcode opcode, const View& a, const View& b, DType type) {
  if (type == DType::kAbsent) type = a.type;
  for (const bool swapped : {false, true}) {
    if (const auto value = scalar(swapped ? a : b)) {
      const View x = (swapped ? b : a).broadcast(broadcast_shape(a.shape, b.shape));
      return map(type, {x}, {with_constant(opcode, *value, swapped)});
    }
  }
  if (a == b) return map(type, {a}, {with_input(opcode, 0)});
  return map(type, {a, b}, {with_input(opcode, 1)});
}

View Builder::select(const View& condition, const View& a, const View& b) {
  return map(a.type, {a, b, condition}, {{Opcode::kSelect, 1, false, 2}});
}

View Builder::cast(const View& x, DType type) {
  if (x.type == type) return x;
  if (type == DType::kBool) {
    return map(type, {x}, {with_constant(Opcode::kEqual, 0), with_constant(Opcode::kEqual, 0)});
  }
  if (!kernels_take(x.type) && size_of(type) == 2) return cast(cast(x, DType::kFloat32), type);
  return map(type, {x}, {});
}

void Builder::copy(const View& from, const View& to) {
  const bool on_integers = is_integer(from.type) && from.type != DType::kBool;
  add(ElementwiseStep{{from.broadcast(to.shape)}, to, {}, on_integers && is_integer(to.type)});
}

View Builder::copied(const View& x, const Ints& order) {
  const View y = result(x.type, x.shape, order, {x});
  copy(x, y);
  return y;
}

View Builder::reshape(const View& x, const Ints& shape) {
  if (count_of(shape) != x.elements()) {
    throw InvalidArgument("the shape " + text_of(x.shape) + " cannot become " + text_of(shape));
  }
  if (auto view = x.reshaped(shape)) return *std::move(view);
  return copied(x, x.order_for(shape)).reshaped(shape).value();
}

View Builder::with_contiguous_rows(const View& x) {
  return x.has_contiguous_rows() && x.runs_forwards() ? x : copied(x, iota(x.rank()));
}

AlongAxes Builder::along(const View& x, const Ints& axes) {
  if (auto split = split_along(x, axes)) return *std::move(split);
  // In the copy, the chosen axes lie together where the innermost of them was.
  Ints order, chosen;
  for (int64_t axis : x.order()) {
    (std::count(axes.begin(), axes.end(), axis) ? chosen : order).push_back(axis);
    if (chosen.size() == axes.size()) order = joined(order, std::exchange(chosen, {}));
  }
  return join_along(copied(x, order), axes, order).value();
}

View Builder::concat(const std::vector<View>& parts, int64_t axis) {
  Ints shape = parts[0].shape;
  int64_t length = 0;
  for (const View& part : parts) {
    if (part.rank() == parts[0].rank()) length += shape[axis] = part.shape[axis];
    if (part.shape != shape) {
      throw InvalidArgument("the shapes " + text_of(parts[0].shape) + " and " +
                            text_of(part.shape) + " cannot be joined");
    }
    count_of({length});
  }
  shape[axis] = length;
  for (const View& part : parts) {
    if (part.shape[axis] == length) return part;
  }
  const View y = result(parts[0].type, shape, largest(parts).order(), parts);
  int64_t first = 0;
  for (const View& part : parts) {
    copy(part, y.sliced(axis, first, part.shape[axis]));
    first += part.shape[axis];
  }
  return y;
}

View Builder::gather(const View& x, int64_t axis, const View& indices) {
  const int64_t length = x.shape[axis], count = indices.elements();
  Ints shape = x.shape;
  shape.erase(shape.begin() + axis);
  shape.insert(shape.begin() + axis, indices.shape.begin(), indices.shape.end());
  if (is_known(indices)) {
    Ints values = read_integers(program, indices);
    for (int64_t& index : values) {
      if (index < -length || index >= length) {
        throw InvalidArgument("the index " + std::to_string(index) +
                              " is out of range for an axis of size " + std::to_string(length));
      }
      if (index < 0) index += length;
    }
    if (const auto step = common_step(values)) {
      return reshape(x.sliced(axis, count ? values[0] : 0, count, *step), shape);
    }
  }
  if (count_of(shape) == 0) return known(x.type, shape);
  if (length == 0) throw InvalidArgument("it takes elements from an empty axis");

  const AlongAxes from = along(x, {axis});
  Ints sizes = x.shape;
  sizes[axis] = count;
  const Ints order = from.order();
  const View y = result(x.type, sizes, order, {from.view, indices});
  const View to =
      y.permuted(order).reshaped({from.view.shape[0], count, from.view.shape[2]}).value();
  View flat = reshape(indices, {count});
  if (!flat.runs_forwards()) flat = copied(flat, {0});
  add(GatherStep{from.view, flat, to});
  return y.reshaped(shape).value();
}

View Builder::gather(const View& x, int64_t axis, const Ints& indices) {
  return gather(x, axis, constant(DType::kInt64, {static_cast<int64_t>(indices.size())}, indices));
}

}  // namespace ssmrt::module

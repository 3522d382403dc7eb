// Lookups and masks. All become Gather or Select; only Gather itself takes computed indices.
#include "compiler/module/operators.h"

namespace ssmrt::module {
namespace {

int64_t checked_index(int64_t index, int64_t size) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  throw InvalidArgument("the index " + std::to_string(index) +
                        " is out of range for an axis of size " + std::to_string(size));
}

void lower_gather(const Site& in) {
  in.define(in.build.gather(in[0], in.axis(in.node.integer("axis", 0), in[0].rank()), in[1]));
}

void lower_gather_elements(const Site& in) {
  const View& x = in[0];
  const Ints& shape = in[1].shape;
  const int64_t chosen = in.axis(in.node.integer("axis", 0), x.rank());
  in.require(in[1].rank() == x.rank(), "its inputs differ in rank");
  Ints flat = in.integers(1);
  for (size_t at = 0; at < flat.size(); ++at) {
    int64_t rest = at, position = 0, stride = 1;
    for (int64_t axis = x.rank() - 1; axis >= 0; rest /= shape[axis], stride *= x.shape[axis--]) {
      const int64_t index = axis == chosen ? flat[at] : rest % shape[axis];
      position += checked_index(index, x.shape[axis]) * stride;
    }
    flat[at] = position;
  }
  in.define(in.build.reshape(in.build.gather(in.build.reshape(x, {x.elements()}), 0, flat), shape));
}

// GatherND and ScatterND see x as rows: its first axes, which the last axis of the indices names,
// are joined into one.
struct IndexedRows {
  View x;      // (rows, the remaining axes...)
  Ints rows;   // for each tuple of indices
  Ints shape;  // of the rows that are named
};

IndexedRows indexed_rows(const Site& in) {
  const View& x = in[0];
  in.require(in[1].rank() > 0, "its indices must have an axis");
  const int64_t depth = in[1].shape.back();
  in.require(depth > 0 && depth <= x.rank(), "its indices name too many axes or none");
  const Ints indices = in.integers(1), rest(x.shape.begin() + depth, x.shape.end());
  Ints rows(indices.size() / depth);
  for (size_t at = 0; at < indices.size(); ++at) {
    const int64_t size = x.shape[at % depth];
    rows[at / depth] = rows[at / depth] * size + checked_index(indices[at], size);
  }
  const int64_t count = count_of(Ints(x.shape.begin(), x.shape.begin() + depth));
  return {in.build.reshape(x, joined({count}, rest)), rows,
          joined(Ints(in[1].shape.begin(), in[1].shape.end() - 1), rest)};
}

void lower_gather_nd(const Site& in) {
  const IndexedRows named = indexed_rows(in);
  in.define(in.build.reshape(in.build.gather(named.x, 0, named.rows), named.shape));
}

const char* gather_nd_declines(const Query& in) {
  return in.node.integer("batch_dims", 0) ? "it has batch axes" : nullptr;
}

// Each row of the result is looked up among the rows of x followed by the updates. An assignment to
// a slice, which is the usual case, is only a concatenation.
void lower_scatter_nd(const Site& in) {
  Builder& build = in.build;
  const auto [x, rows, shape] = indexed_rows(in);
  in.require(in[2].shape == shape, "its updates have the wrong shape");
  const int64_t count = x.shape[0], changed = rows.size(), first = changed ? rows[0] : 0;
  Ints sizes = x.shape;
  sizes[0] = changed;
  const View updates = build.reshape(in[2], sizes);
  if (rows == iota(first + changed, first)) {
    const View after = x.sliced(0, first + changed, count - first - changed);
    return in.define(
        build.reshape(build.concat({x.sliced(0, 0, first), updates, after}, 0), in[0].shape));
  }
  in.require(count < INT32_MAX, "its input is too large");
  Ints sources = iota(count);
  for (int64_t at = 0; at < changed; ++at) sources[rows[at]] = count + at;
  in.define(build.reshape(build.gather(build.concat({x, updates}, 0), 0, sources), in[0].shape));
}

const char* scatter_nd_declines(const Query& in) {
  return in.node.text("reduction", "none") == "none" ? nullptr : "it has a reduction";
}

void lower_trilu(const Site& in) {
  Builder& build = in.build;
  const View& x = in[0];
  in.require(x.rank() >= 2, "its input must have two axes");
  if (x.elements() == 0) return in.define(x);
  const int64_t rows = x.shape.end()[-2], columns = x.shape.back();
  in.require(std::max(rows, columns) < INT32_MAX, "its input is too large");
  in.require(!in.node.has(1) || in[1].elements() == 1, "k must be a scalar");
  const int64_t k = std::clamp(in.node.has(1) ? in.integers(1)[0] : 0, -rows, columns);
  const View diagonal = build.constant(DType::kInt32, {rows, 1}, iota(rows + k, k));
  const View column = build.constant(DType::kInt32, {columns}, iota(columns));
  const bool is_upper = in.node.integer("upper", 1);
  const View keeps = build.binary(Opcode::kLessOrEqual, is_upper ? diagonal : column,
                                  is_upper ? column : diagonal, DType::kBool);
  in.define(build.select(keeps, x, build.filled(x.type, {}, 0)));
}

}  // namespace

Operators indexing_operators() {
  return {
      {"Gather", lower_gather, kEvaluates},
      {"GatherElements", lower_gather_elements, kEvaluates, port_set({1})},
      {"GatherND", lower_gather_nd, kEvaluates, port_set({1}), gather_nd_declines},
      {"ScatterND", lower_scatter_nd, kEvaluates, port_set({1}), scatter_nd_declines},
      {"Trilu", lower_trilu, kEvaluates, port_set({1})},
  };
}

}  // namespace ssmrt::module

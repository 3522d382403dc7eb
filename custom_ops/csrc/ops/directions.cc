#include "ops/directions.h"

#include "core/binder.h"

namespace ssmrt {

Directions Directions::bind(const Binder& in, const Shape& tokens) {
  const auto& orders = in.attribute<std::vector<int64_t>>("orders");
  in.require(!orders.empty() && orders.size() <= kMost, "orders must have from 1 to ", kMost,
             " entries, but has ", orders.size());
  Directions directions{tokens.rank() == 3 ? tokens[1] : 1, tokens[tokens.rank() - 1], 0};
  for (size_t i = 0; i < orders.size(); ++i) {
    in.require(orders[i] >= 0 && orders[i] <= 7, "orders must be from 0 to 7, but holds ",
               orders[i]);
    directions.orders |= static_cast<uint32_t>(orders[i]) << 4 * i;
  }
  return directions;
}

Shape Directions::token_axes(const Binder& in) {
  const Shape& x = in.shape("x");
  in.require(x.rank() == 3 || x.rank() == 4,
             "x must be (batch, length, channels) or (batch, rows, columns, channels), but is ", x);
  return Shape(x.begin(), x.rank() - 1);
}

Sequences Directions::sequences(const Shape& tokens) {
  return {tokens[0], tokens.elements(), Shape(tokens.begin() + 1, tokens.rank() - 1).elements()};
}

}  // namespace ssmrt

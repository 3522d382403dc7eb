// Changes that may make a valid call invalid. They know an op only through its schema.
#include <cmath>
#include <limits>

#include "problem.h"

namespace ssmrt::fuzz {
namespace {

int64_t near_or_extreme(Random& random, int64_t value) {
  const int64_t small = value % (1 << 20), power = int64_t{1} << random.below(63);
  return random.pick<int64_t>({small - 1, small + 1, small - 1, small + 1, 2 * small, small / 2, 0,
                               1, -1, power, power - 1, INT32_MAX, INT32_MIN, INT64_MAX,
                               INT64_MIN});
}

void change(Random& random, int64_t& value) { value = near_or_extreme(random, value); }

void change(Random& random, float& value) {
  constexpr float kMost = std::numeric_limits<float>::max();
  value = random.pick({0.0f, -1.0f, 1e-44f, 1e20f, kMost, -kMost, INFINITY, -INFINITY, NAN});
}

void change(Random& random, std::string& value) {
  value = random.pick<std::string>({"", value + '\0', "%s%n", "\xff\n", std::string(5000, 'x')});
}

void change(Random& random, Sizes& values) {
  if (values.empty() || random.one_in(8)) return values.push_back(random.below(3));
  if (random.one_in(8)) return values.resize(random.below(values.size()));
  change(random, values[random.below(values.size())]);
}

void change_shape(Random& random, Argument& argument) {
  argument.gap = 0;
  Sizes& shape = argument.shape;
  if (random.one_in(10)) return shape.resize(random.below(10), 1);
  if (shape.empty() || !random.one_in(3)) return change(random, shape);
  // An empty tensor can claim any size for its other axes at no cost.
  for (int64_t& size : shape) size = random.one_in(2) ? near_or_extreme(random, size) : size;
  shape[random.below(shape.size())] = 0;
}

void change_index(Random& random, Sizes& indices) {
  int64_t& index = indices[random.below(indices.size())];
  index = random.one_in(4) ? indices[random.below(indices.size())] : near_or_extreme(random, index);
}

}  // namespace

void add_fault(Problem& problem) {
  Random& random = problem.random;
  const int64_t kind = random.below(10);
  if (kind < 3) {
    AttributeValue& value = problem.attributes[random.below(problem.attributes.size())].value;
    return std::visit([&](auto& held) { change(random, held); }, value);
  }
  std::vector<Argument*> listings;
  for (Argument& argument : problem.inputs) {
    if (!argument.indices.empty()) listings.push_back(&argument);
  }
  if (kind < 6 && !listings.empty()) {
    return change_index(random, listings[random.below(listings.size())]->indices);
  }
  const size_t index = random.below(problem.inputs.size());
  Argument& argument = problem.inputs[index];
  if (argument.type == DType::kAbsent) {
    argument = problem.inputs[random.below(problem.inputs.size())];
    argument.type = problem.op.schema.inputs[index].type(problem.inputs[0].type);
  } else if (kind == 9) {
    argument.type = static_cast<DType>(random.one_in(2) ? 0 : random.below(18));
  } else {
    change_shape(random, argument);
  }
}

}  // namespace ssmrt::fuzz

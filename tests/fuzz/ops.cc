// Runs a problem on each kernel that takes it, and checks what the sanitizers cannot see.
#include <cstring>
#include <optional>

#include "cpu/kernels.h"
#include "problem.h"
#include "tune/tuner.h"

namespace ssmrt::fuzz {
namespace {

// A host whose tensors have exactly their size, so that a sanitizer sees any overrun.
class Host final : public Call {
 public:
  // Outputs start as `filler` bytes, or with `in_place` as the input that they replace.
  Host(const Problem& problem, std::vector<Bytes> inputs, unsigned char filler, bool in_place)
      : inputs(std::move(inputs)), problem_(problem), filler_(filler), in_place_(in_place) {}

  const std::vector<Attribute>& attributes() const override { return problem_.attributes; }

  Tensor input(size_t index) override {
    const Argument& argument = problem_.inputs[index];
    if (argument.type == DType::kAbsent) return {};
    return {address(inputs[index]), argument.type,
            Shape(argument.shape.data(), argument.shape.size()),
            argument.gap ? argument.row + argument.gap : 0};
  }

  void* output(size_t index, DType type, const Shape& shape) override {
    if (const auto replaced = input_replaced_by(index); replaced && in_place_) {
      return address(inputs[*replaced]);
    }
    const int64_t bytes = product(Sizes(shape.begin(), shape.end()) + Sizes{size_of(type)});
    if (bytes > kMostBytes) throw Oversized{};
    // A backward pass asks for one of its outputs twice.
    Bytes& memory = outputs.try_emplace(index, bytes, filler_).first->second;
    require(static_cast<int64_t>(memory.size()) == bytes, "an output was asked for in two sizes");
    return address(memory);
  }

  std::optional<size_t> input_replaced_by(size_t output) const {
    const Schema& schema = problem_.op.schema;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool named = schema.outputs[output].name == "new_" + std::string(schema.inputs[i].name);
      if (named && problem_.inputs[i].type != DType::kAbsent) return i;
    }
    return std::nullopt;
  }

  // Tasks run one at a time, backwards, which keeps a case repeatable.
  void run(int threads) {
    const auto backwards = [](const void*, size_t count, void (*task)(void*, size_t), void* data) {
      while (count > 0) task(data, --count);
    };
    problem_.op.run_on_cpu(*this, {backwards, nullptr, threads});
  }

  std::vector<Bytes> inputs;
  std::map<size_t, Bytes> outputs;

 private:
  // An empty tensor points just past an allocation.
  static void* address(Bytes& bytes) {
    static Bytes other(16);
    return bytes.empty() ? other.data() + other.size() : bytes.data();
  }

  const Problem& problem_;
  unsigned char filler_;
  bool in_place_;
};

// The kernels that take the problem; one without a name if the op has no choice.
std::vector<std::string> kernels_of(const tune::KernelLog& log) {
  if (log.choices.empty()) return {""};
  std::vector<std::string> names;
  for (const Offer& offer : log.choices[0].offers) {
    if (!offer.declined) names.push_back(offer.name);
  }
  return names;
}

void check_rows_of_other_slots(Problem& problem, size_t pool, const Bytes& before,
                               const Bytes& after) {
  const auto& ports = problem.op.schema.inputs;
  if (before.empty() || ports[ports.size() - 2].name != "slots") return;
  const Argument& slots = problem.input("slots");
  if (slots.type == DType::kAbsent) return;
  const int64_t rows = problem.inputs[pool].shape[0], size = before.size() / rows;
  const auto first = slots.indices.begin(), last = first + slots.shape[0];
  for (int64_t row = 0; row < rows; ++row) {
    const bool same = std::memcmp(&before[row * size], &after[row * size], size) == 0;
    require(same || std::count(first, last, row), "the row of another slot changed");
  }
}

// The results must not depend on what the outputs held before, nor on whether state is in place.
void check_kernel(Problem& problem, const std::vector<Bytes>& inputs, bool is_valid) {
  const int threads = problem.random.pick({1, 2, 3, 7, 64, 1024});
  note("on " + std::to_string(threads) + " threads");
  Host apart(problem, inputs, 0x00, false), in_place(problem, inputs, 0xff, true);
  apart.run(threads);
  require(apart.inputs == inputs, "an input changed");
  in_place.run(threads);
  for (const auto& [index, bytes] : apart.outputs) {
    const std::optional<size_t> pool = in_place.input_replaced_by(index);
    require(bytes == (pool ? in_place.inputs[*pool] : in_place.outputs[index]),
            "output " + std::to_string(index) + " differs from one run to the next");
    if (pool && is_valid) check_rows_of_other_slots(problem, *pool, inputs[*pool], bytes);
  }
}

const char* run_problem(Problem& problem) {
  Random& random = problem.random;
  follow_recipe(problem);
  const int faults = random.pick({0, 0, 1, 1, 1, 3});
  for (int i = 0; i < faults; ++i) add_fault(problem);
  std::vector<Bytes> inputs;
  for (const Argument& argument : problem.inputs) inputs.push_back(problem.fill(argument));
  note(problem.describe());

  const bool is_valid = faults == 0 && !problem.vast;
  Host host(problem, inputs, 0xff, true);
  tune::prefer_kernel("");
  tune::begin_kernel_log(false);
  try {
    host.run(1);
  } catch (const InvalidArgument& error) {
    const std::string message = error.what();
    note(message);
    require(!is_valid, "a valid call was refused");
    const auto printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
    require(message.size() < 500 && std::all_of(message.begin(), message.end(), printable),
            "the message is not one short line");
    require(host.inputs == inputs, "a refused call changed its state");
    return "refused";
  }
  for (const std::string& kernel : kernels_of(tune::end_kernel_log())) {
    note("kernel " + kernel);
    tune::prefer_kernel(kernel);
    check_kernel(problem, inputs, is_valid);
  }
  return "ran";
}

}  // namespace

const char* fuzz_op(Random& random) {
  const size_t forward = registered_ops().size();
  const size_t index = random.below(forward + backward_ops().size());
  const RegisteredOp& op =
      index < forward ? registered_ops()[index] : backward_ops()[index - forward];
  while (true) {
    try {
      Problem problem(op, random);
      return run_problem(problem);
    } catch (const Oversized&) {
      note("(too large, so drawn again)");
    }
  }
}

}  // namespace ssmrt::fuzz

#include "tune/measure.h"

#include <cmath>

#include "core/floats.h"

namespace ssmrt::tune {
namespace {

// Candidates are timed in alternation, so that a slow period of the machine affects them all alike.
constexpr int kRounds = 5;
constexpr double kSecondsPerRound = 1e-3;
constexpr int kMaxRepeats = 50;
// A candidate this much slower than the best after one round is not timed again.
constexpr double kHopeless = 2;

using Values = std::vector<std::vector<float>>;  // of each output

class ScratchCall final : public Call {
 public:
  ScratchCall(const Schema& schema, Call& call, ScratchOutputs& outputs)
      : schema_(schema), call_(call), outputs_(outputs) {}

  const std::vector<Attribute>& attributes() const override { return call_.attributes(); }
  Tensor input(size_t index) override { return call_.input(index); }
  const Packing* packing() const override { return call_.packing(); }
  const Ring* ring() const override { return call_.ring(); }
  void* output(size_t index, DType type, const Shape& shape) override {
    const bool holds_angles = schema_.outputs[index].name == "new_angle_state";
    return outputs_.allocate({type, shape.elements(), holds_angles});
  }

 private:
  const Schema& schema_;
  Call& call_;
  ScratchOutputs& outputs_;
};

// Chooses the candidate with a given index, or else the general kernel, and records all the offers.
struct Forced final : Chooser {
  explicit Forced(std::optional<size_t> wanted) : wanted(wanted) {}
  size_t choose(const Offer* given, size_t count) override {
    if (offers.empty()) offers.assign(given, given + count);
    return wanted.value_or(count - 1);
  }

  std::optional<size_t> wanted;
  std::vector<Offer> offers;
};

// Relative L2 error over the elements that the general kernel leaves finite.
double error(const std::vector<float>& actual, const std::vector<float>& expected,
             const ScratchOutputs::Output& output) {
  constexpr double kTwoPi = 6.283185307179586;
  double difference = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(expected[i])) continue;
    if (std::isnan(actual[i]) && output.is_optional && output.is_optional(i)) continue;
    double gap = double{actual[i]} - expected[i];
    if (output.holds_angles) gap = std::remainder(gap, kTwoPi);
    difference += gap * gap;
    size += output.holds_angles ? 1 : double{expected[i]} * expected[i];
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

// This is several times the type's rounding error, and far below the error of a misplaced element.
double tolerance_of(DType type) {
  return type == DType::kBFloat16 ? 2e-2 : type == DType::kFloat16 ? 4e-3 : 1e-4;
}

bool agree(const ScratchOutputs& outputs, const Values& expected, double tolerance) {
  const Values actual = outputs.read();
  for (size_t i = 0; i < expected.size(); ++i) {
    const double limit = std::max(tolerance, tolerance_of(outputs[i].type));
    if (!(error(actual[i], expected[i], outputs[i]) <= limit)) return false;
  }
  return true;
}

struct Contender {
  size_t offer;
  size_t timing;
  double seconds = INFINITY;
};

void time_all(std::vector<Contender>& contenders, const BoundProblem& run, Timer& timer) {
  double best = INFINITY;
  for (int round = 0; round <= kRounds; ++round) {  // round 0 sets the number of repeats
    for (Contender& contender : contenders) {
      if (round > 1 && contender.seconds > kHopeless * best) continue;
      const int repeats = std::clamp<double>(kSecondsPerRound / contender.seconds, 1, kMaxRepeats);
      Forced forced(contender.offer);
      const double seconds = timer.time([&] {
        for (int i = 0; i < repeats; ++i) run(forced);
      });
      contender.seconds = std::min(contender.seconds, seconds / repeats);
      best = std::min(best, contender.seconds);
    }
  }
}

}  // namespace

void* ScratchOutputs::allocate(Output output) {
  const int64_t bytes = std::max<int64_t>(output.count, 1) * size_of(output.type);
  return outputs_.emplace_back(std::move(output), timer_.allocate(bytes)).second.get();
}

Values ScratchOutputs::read() const {
  Values all;
  for (const auto& [output, memory] : outputs_) {
    std::vector<float>& values = all.emplace_back(output.count);
    if (output.count == 0) continue;
    if (output.type == DType::kFloat32) {
      timer_.read(values.data(), memory.get(), 4 * output.count);
      continue;
    }
    std::vector<uint16_t> bits(output.count);
    timer_.read(bits.data(), memory.get(), 2 * output.count);
    for (int64_t i = 0; i < output.count; ++i) values[i] = upcast_bits(bits[i], output.type);
  }
  return all;
}

std::vector<Timing> measure_candidates(const std::function<BoundProblem(ScratchOutputs&)>& bind,
                                       DType activations, bool is_quantized, Timer& timer) {
  // Kernels on quantised weights may round their inputs to 8 bits, which is about as coarse as
  // bf16.
  const double tolerance = tolerance_of(is_quantized ? DType::kBFloat16 : activations);
  ScratchOutputs reference(timer);
  const BoundProblem problem = bind(reference);
  Forced general(std::nullopt);
  problem(general);
  if (general.offers.empty()) return {};
  const Values expected = reference.read();

  const auto is_right = [&](size_t offer) {
    ScratchOutputs outputs(timer);
    const BoundProblem checked = bind(outputs);
    try {
      Forced forced(offer);
      checked(forced);
      return agree(outputs, expected, tolerance);
    } catch (const std::runtime_error&) {
      return false;  // it could not be launched
    }
  };
  std::vector<Timing> timings;
  std::vector<Contender> contenders;
  for (size_t i = 0; i < general.offers.size(); ++i) {
    if (general.offers[i].declined) continue;
    if (i + 1 == general.offers.size() || is_right(i)) contenders.push_back({i, timings.size()});
    timings.push_back({general.offers[i].name, std::nullopt});
  }
  time_all(contenders, problem, timer);
  for (const Contender& contender : contenders)
    timings[contender.timing].microseconds = 1e6 * contender.seconds;
  return timings;
}

std::vector<Timing> measure_candidates(const Schema& schema, Call& call,
                                       const std::function<BoundProblem(Call&)>& bind,
                                       Timer& timer) {
  const auto bind_outputs = [&](ScratchOutputs& outputs) {
    ScratchCall scratch(schema, call, outputs);
    return bind(scratch);
  };
  const bool is_quantized =
      std::any_of(schema.inputs.begin(), schema.inputs.end(),
                  [](const Port& port) { return port.holds == Holds::kBytes; });
  return measure_candidates(bind_outputs, call.input(0).type, is_quantized, timer);
}

}  // namespace ssmrt::tune

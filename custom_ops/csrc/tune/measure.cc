#include "tune/measure.h"

#include <cmath>

#include "core/floats.h"

namespace ssmrt::tune {
namespace {

// Candidates take turns, so that a slow spell of the machine does not fall on one of them.
constexpr int kRounds = 5;
constexpr double kSecondsPerRound = 1e-3;
constexpr int kMostRepeats = 50;
// A candidate this much slower than the best after one round is not timed again.
constexpr double kHopeless = 2;

using Values = std::vector<std::vector<float>>;  // of each output

class ScratchCall final : public Call {
 public:
  ScratchCall(Call& call, Timer& timer) : call_(call), timer_(timer) {}

  const std::vector<Attribute>& attributes() const override { return call_.attributes(); }
  Tensor input(size_t index) override { return call_.input(index); }
  void* output(size_t index, DType type, const Shape& shape) override {
    outputs_.resize(std::max(outputs_.size(), index + 1));
    const int64_t count = shape.elements();
    outputs_[index] = {timer_.allocate(std::max<int64_t>(count, 1) * size_of(type)), type, count};
    return outputs_[index].memory.get();
  }

  Values values() const {
    Values all;
    for (const Output& output : outputs_) {
      std::vector<float>& values = all.emplace_back(output.count);
      if (output.count == 0) continue;
      if (output.type == DType::kFloat32) {
        timer_.read(values.data(), output.memory.get(), 4 * output.count);
        continue;
      }
      std::vector<uint16_t> bits(output.count);
      timer_.read(bits.data(), output.memory.get(), 2 * output.count);
      for (int64_t i = 0; i < output.count; ++i) values[i] = widen_bits(bits[i], output.type);
    }
    return all;
  }

 private:
  struct Output {
    std::shared_ptr<void> memory;
    DType type = DType::kFloat32;
    int64_t count = 0;
  };
  Call& call_;
  Timer& timer_;
  std::vector<Output> outputs_;
};

// Takes the offer at a given place, or the general kernel, and keeps the list.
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
double error(const std::vector<float>& actual, const std::vector<float>& expected, bool angles) {
  constexpr double kTurn = 6.283185307179586;
  double difference = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(expected[i])) continue;
    double gap = double{actual[i]} - expected[i];
    if (angles) gap = std::remainder(gap, kTurn);
    difference += gap * gap;
    size += angles ? 1 : double{expected[i]} * expected[i];
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

bool agree(const Schema& schema, DType type, const Values& actual, const Values& expected) {
  // Several times the rounding of the type, and far below the effect of a misplaced element.
  // Kernels on quantised weights may round their inputs to 8 bits, which is about as coarse as
  // bf16.
  const bool coarse = type == DType::kBFloat16 ||
                      std::any_of(schema.inputs.begin(), schema.inputs.end(),
                                  [](const Port& port) { return port.holds == Holds::kBytes; });
  const double tolerance = coarse ? 2e-2 : type == DType::kFloat16 ? 4e-3 : 1e-4;
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool angles = schema.outputs[i].name == "new_angle_state";
    if (!(error(actual[i], expected[i], angles) <= tolerance)) return false;
  }
  return true;
}

struct Entrant {
  size_t offer;
  size_t timing;
  double seconds = INFINITY;
};

void race(std::vector<Entrant>& entrants, const std::function<void(Chooser&)>& run, Timer& timer) {
  double best = INFINITY;
  for (int round = 0; round <= kRounds; ++round) {  // the first round sizes the others
    for (Entrant& entrant : entrants) {
      if (round > 1 && entrant.seconds > kHopeless * best) continue;
      const int repeats = std::clamp<double>(kSecondsPerRound / entrant.seconds, 1, kMostRepeats);
      Forced forced(entrant.offer);
      const double seconds = timer.time([&] {
        for (int i = 0; i < repeats; ++i) run(forced);
      });
      entrant.seconds = std::min(entrant.seconds, seconds / repeats);
      best = std::min(best, entrant.seconds);
    }
  }
}

}  // namespace

std::vector<Timing> measure_candidates(const Schema& schema, Call& call, const Bind& bind,
                                       Timer& timer) {
  ScratchCall scratch(call, timer);
  Forced general(std::nullopt);
  bind(scratch)(general);
  if (general.offers.empty()) return {};
  const Values expected = scratch.values();

  const auto is_right = [&](size_t offer) {
    try {
      Forced forced(offer);
      bind(scratch)(forced);
      return agree(schema, call.input(0).type, scratch.values(), expected);
    } catch (const std::runtime_error&) {
      return false;  // it could not be launched
    }
  };
  std::vector<Timing> timings;
  std::vector<Entrant> entrants;
  for (size_t i = 0; i < general.offers.size(); ++i) {
    if (general.offers[i].declined) continue;
    if (i + 1 == general.offers.size() || is_right(i)) entrants.push_back({i, timings.size()});
    timings.push_back({general.offers[i].name, std::nullopt});
  }
  race(entrants, bind(scratch), timer);
  for (const Entrant& entrant : entrants)
    timings[entrant.timing].microseconds = 1e6 * entrant.seconds;
  return timings;
}

}  // namespace ssmrt::tune

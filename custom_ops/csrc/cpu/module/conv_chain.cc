// A chain of convolutions, such as an inverted residual block or an MLP. A task takes one band of
// rows through every layer, so the wide tensors between them never leave its L2 cache. The rows
// that two bands share are computed by both.
#include "ops/module/conv_chain.h"

#include "core/bucket.h"
#include "cpu/module/conv.h"
#include "cpu/module/kernels.h"
#include "cpu/module/layer_norm.h"
#include "cpu/module/microkernel.h"
#include "cpu/timer.h"
#include "tune/tuner.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Of the tensors between the layers. The rest of the cache is for the weights, x and y.
constexpr int64_t kBandFloats = 80 << 10;

class Bands {
 public:
  Bands(const ConvChain& chain, const Context& context) : layers_(chain.producers) {
    layers_.push_back(chain.last);
    // A sequence has one row, so its bands are of columns.
    const auto has_rows = [](const Conv& op) {
      return op.filter.rows.input * op.filter.rows.output > 1;
    };
    axis_ = std::any_of(layers_.begin(), layers_.end(), has_rows) ? 1 : 2;
    int64_t between = 0;
    for (const Conv& op : chain.producers) between += window_of(op.filter).output * line_floats(op);
    const int64_t lines = window_of(chain.last.filter).output;
    // Tiles of pixels have six rows, which bands of columns should not cut.
    unit_ = axis_ == 1 ? 1 : kTileRows;
    split_ = split_evenly(ceil_div(lines, unit_), kBandFloats * lines / (between * unit_),
                          chain.last.batch, context.threads);
  }

  // How often each output of the first layer is computed, on average.
  double redundancy() const {
    double rows = 0;
    for (int64_t band = 0; band < split_.parts; ++band) rows += lines_of(band, 0).size();
    return rows / window_of(layers_[0].filter).output;
  }
  int64_t count() const { return layers_.back().batch * split_.parts; }

  void compute(int64_t task, const LayerNorm* norm) const {
    const int64_t image = task / split_.parts, band = task % split_.parts;
    const size_t last = layers_.size() - 1;
    int64_t floats = 0;
    for (size_t i = 0; i < last; ++i)
      floats += padded(lines_of(band, i).size() * line_floats(layers_[i]));
    float* next = scratch_of_thread(Scratch::kBands, floats);
    Untuned chooser;
    const Context alone{nullptr, nullptr, 1, &chooser};

    Strided x;
    for (size_t i = 0; i <= last; ++i) {
      Conv op = layers_[i];
      Window& window = axis_ == 1 ? op.filter.rows : op.filter.columns;
      const Range lines = lines_of(band, i), inputs = inputs_under(window, lines);
      const auto part = [&](Strided tensor, Range own) HWY_ATTR {
        if (tensor.data)
          tensor.data =
              plane_of(tensor, image * tensor.strides[0] + own.begin * tensor.strides[axis_], 0, 0)
                  .data;
        return tensor;
      };
      op.batch = 1;
      op.norm = nullptr;
      op.x = i == 0 ? part(op.x, inputs) : x;
      op.y = part(op.y, lines);
      op.residual = part(op.residual, lines);
      window.pad += inputs.begin - lines.begin * window.stride;
      window.input = inputs.size();
      window.output = lines.size();
      if (i < last) {
        const int64_t width = op.filter.outputs;
        x = op.y = {next, DType::kFloat32, {0, op.filter.columns.output * width, width, 1}};
        next += padded(lines.size() * line_floats(op));
      }
      convolve(op, alone);
    }
    if (!norm) return;
    const Filter& filter = layers_[last].filter;
    const int64_t width = axis_ == 1 ? filter.columns.output : 1,
                  first = image * window_of(filter).output;
    const Range lines = lines_of(band, last);
    normalise_rows(*norm, {(first + lines.begin) * width, (first + lines.end) * width});
  }

  // Whether every band reads some of its input, and not padding alone.
  bool have_inputs() const {
    return std::all_of(layers_.begin(), layers_.end(), [&](const Conv& op) {
      const Window& window = window_of(op.filter);
      return window.pad >= 0 && window.dilation == 1 && window.pad < window.taps &&
             (window.output - 1) * window.stride - window.pad < window.input;
    });
  }

 private:
  const Window& window_of(const Filter& filter) const {
    return axis_ == 1 ? filter.rows : filter.columns;
  }
  int64_t line_floats(const Conv& op) const {
    return (axis_ == 1 ? op.filter.columns.output : 1) * op.filter.outputs;
  }

  static Range inputs_under(const Window& window, Range outputs) {
    return {std::max<int64_t>(outputs.begin * window.stride - window.pad, 0),
            std::min(window.input, (outputs.end - 1) * window.stride - window.pad + window.taps)};
  }

  // The outputs of one layer that a band needs.
  Range lines_of(int64_t band, size_t layer) const {
    Range lines = split_[band].scaled(unit_, window_of(layers_.back().filter).output);
    for (size_t i = layers_.size() - 1; i > layer; --i)
      lines = inputs_under(window_of(layers_[i].filter), lines);
    return lines;
  }

  std::vector<Conv> layers_;
  int axis_;
  int64_t unit_;
  Split split_;
};

struct ChainProblem {
  const ConvChain& chain;
  const Bands bands;
};

void run_in_bands(const ChainProblem& problem, const Context& context) {
  const Conv& last = problem.chain.last;
  const LayerNorm* norm = ConvProblem(last).norm;
  parallel_for(context, context.threads, problem.bands.count(),
               [&](int64_t task) { problem.bands.compute(task, norm); });
  if (last.norm && !norm) run(*last.norm, context);
}

std::optional<Declined> bands_decline(const ChainProblem& problem, const Context&) {
  if (!problem.bands.have_inputs()) return Declined::kShape;
  return std::nullopt;
}

bool bands_suit(const ChainProblem& problem, const Context& context) {
  return problem.bands.count() >= context.threads && problem.bands.redundancy() < 1.6;
}

void run_in_turn(const ChainProblem& problem, const Context& context) {
  for (const Conv& op : problem.chain.producers) run(op, context);
  run(problem.chain.last, context);
}

}  // namespace

void conv_chain(const ConvChain& chain, const Context& context) {
  static constexpr Candidate<ChainProblem, Context> kCandidates[] = {
      {"bands", run_in_bands, bands_decline, bands_suit},
      {"layer_by_layer", run_in_turn},
  };
  const Filter& filter = chain.last.filter;
  const auto bucket = [&] {
    return Bucket(filter.type)
        .exact("layers", chain.producers.size() + 1)
        .exact("inputs", filter.inputs)
        .exact("outputs", filter.outputs)
        .rounded("pixels", ConvProblem(chain.last).pixels)
        .text();
  };
  Timer timer(context.threads);
  tune::Tuner tuner("ConvChain", bucket, timer);
  run_best(kCandidates, ChainProblem{chain, Bands(chain, context)}, context, tuner);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

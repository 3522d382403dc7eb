// The depthwise kernel with SIMD lanes along the columns. A task owns one rectangle of outputs in
// several channels. For each channel it copies the inputs and their padding to scratch, with the
// columns sorted by their remainder modulo the stride, so that every tap reads whole vectors.
// Strips (see stencil.h) run down the columns, or along the row of a 1-D convolution.
#include "cpu/conv/depthwise_tilings.h"
#include "cpu/conv/stencil.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

bool is_one_row(const DepthwiseConv& op) {
  return op.rows.input == 1 && op.rows.output == 1 && op.rows.taps == 1 && op.rows.pad == 0;
}

// Along a row, taps that lie a vector apart read the same inputs for neighbouring outputs. The
// whole filter is then one line of the stencil; otherwise each tap is a line.
bool shares_loads(const DepthwiseConv& op) {
  const DepthwiseConv::Axis& axis = op.columns;
  return is_one_row(op) && axis.stride == 1 && kLanes % axis.dilation == 0 &&
         2 * axis.taps * axis.dilation > 3 * kLanes;
}

// Staged columns of one remainder.
int64_t phase_width(const DepthwiseConv::Axis& columns, int64_t outputs) {
  return padded(ceil_div(reach(columns, padded(outputs)), columns.stride));
}

class PlaneRectangle {
 public:
  PlaneRectangle(const DepthwiseConv& op, Range rows, Range columns)
      : op_(op),
        rows_(rows),
        columns_(columns),
        input_rows_(inputs_of(op.rows, rows)),
        input_columns_(inputs_of(op.columns, columns)),
        phase_width_(phase_width(op.columns, columns.size())),
        padded_(input_rows_.size(), phase_width_ * op.columns.stride + kLanes),
        sorted_(op.columns.stride > 1 ? input_rows_.size() : 0,
                phase_width_ * op.columns.stride + kLanes),
        out_(rows.size(), columns.size()),
        stencil_(is_one_row(op) ? along_row(op, ceil_div(columns.size(), kLanes))
                                : Stencil(op.rows, rows.begin, rows.size(), input_rows_.begin,
                                          padded_.pitch(), op.columns.taps)) {
    fill(padded_[0], input_rows_.size() * padded_.pitch(), 0.0f);
    for (int64_t tap = 0; tap < (shares_loads(op) ? 1 : op.columns.taps); ++tap) {
      const int64_t shift = tap * op.columns.dilation;
      lines_.push_back({shift % op.columns.stride * phase_width_ + shift / op.columns.stride, tap});
    }
  }

  void convolve(int64_t image, int64_t channel) const {
    stage(image, channel);
    const float* input = op_.columns.stride > 1 ? sorted_[0] : padded_[0];
    for (int64_t f = channel * op_.multiplier; f < (channel + 1) * op_.multiplier; ++f) {
      const float* weights = op_.weight + f * op_.rows.taps * op_.columns.taps;
      const int64_t out_pitch = is_one_row(op_) ? kLanes : out_.pitch();
      const int64_t across = is_one_row(op_) ? 1 : columns_.size();
      for (int64_t strip = 0; strip < stencil_.strips(); ++strip) {
        for (int64_t c = 0; c < across; c += kLanes) {
          stencil_.apply_shared(
              strip,
              {input + c, weights, lines_.data(), static_cast<int64_t>(lines_.size()),
               out_[0] + strip * kStrip * out_pitch + c, out_pitch},
              advanced(op_.bias, f));
        }
      }
      activate(op_.activation, out_[0], out_.pitch(), rows_.size(), padded(columns_.size()));
      write(image, f);
    }
  }

 private:
  static Stencil along_row(const DepthwiseConv& op, int64_t vectors) {
    if (shares_loads(op)) {
      const DepthwiseConv::Axis floats{INT64_MAX,           vectors, op.columns.taps, kLanes,
                                       op.columns.dilation, 0};
      return Stencil(floats, 0, vectors, 0, 1, 1);
    }
    return Stencil({vectors, vectors, 1, 1, 1, 0}, 0, vectors, 0, kLanes, 0);
  }

  void stage(int64_t image, int64_t channel) const {
    const int64_t count = input_columns_.size(), height = input_rows_.size(),
                  width = op_.columns.input;
    if (height == 0) return;
    const int64_t left =
        count > 0 ? input_columns_.begin + op_.columns.pad - columns_.begin * op_.columns.stride
                  : 0;
    if (op_.channels_last) {
      const Input x(op_.type, op_.x, op_.channels);
      HWY_ALIGN float element[kLanes];
      for (int64_t r = 0; r < height; ++r) {
        const int64_t pixel =
            (image * op_.rows.input + input_rows_.begin + r) * width + input_columns_.begin;
        for (int64_t i = 0; i < count; ++i)
          padded_[r][left + i] = *x.view(pixel + i, channel, 1, element);
      }
    } else {
      const int64_t first = (image * op_.channels + channel) * op_.rows.input + input_rows_.begin;
      Input(op_.type, op_.x, width)
          .read(first, height, input_columns_.begin, count, padded_[0] + left, padded_.pitch());
    }
    for (int64_t r = 0; op_.columns.stride > 1 && r < height; ++r)
      sort_columns(padded_[r], sorted_[r]);
  }

  void sort_columns(const float* from, float* to) const {
    const int64_t stride = op_.columns.stride, width = phase_width_;
    if (stride == 2) {
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec low = load(from + 2 * i), high = load(from + 2 * i + kLanes);
        store(hn::ConcatEven(kTag, high, low), to + i);
        store(hn::ConcatOdd(kTag, high, low), to + width + i);
      }
      return;
    }
    for (int64_t phase = 0; phase < stride; ++phase) {
      for (int64_t i = 0; i < width; ++i) to[phase * width + i] = from[i * stride + phase];
    }
  }

  void write(int64_t image, int64_t filter) const {
    const int64_t filters = op_.channels * op_.multiplier, width = op_.columns.output;
    if (!op_.channels_last) {
      const int64_t first = (image * filters + filter) * op_.rows.output + rows_.begin;
      return Output(op_.type, op_.y, width)
          .write(first, rows_.size(), columns_.begin, columns_.size(), out_[0], out_.pitch());
    }
    const Output y(op_.type, op_.y, filters);
    for (int64_t r = 0; r < rows_.size(); ++r) {
      const int64_t pixel = (image * op_.rows.output + rows_.begin + r) * width + columns_.begin;
      for (int64_t i = 0; i < columns_.size(); ++i) {
        float* place = y.place(pixel + i, filter, out_[r] + i);
        *place = out_[r][i];
        y.commit(pixel + i, filter, 1, place);
      }
    }
  }

  const DepthwiseConv& op_;
  const Range rows_, columns_, input_rows_, input_columns_;
  const int64_t phase_width_;
  const Tile padded_, sorted_, out_;
  const Stencil stencil_;
  std::vector<StencilLine> lines_;
};

// A rectangle has about 4096 outputs, so that it and its inputs stay in the L1 cache.
int64_t most_columns(const DepthwiseConv& op) {
  return std::min<int64_t>(is_one_row(op) ? 4096 : 128, padded(op.columns.output));
}
int64_t most_strips(const DepthwiseConv& op) {
  return std::max<int64_t>(1, 4096 / (most_columns(op) * kStrip));
}

}  // namespace

std::optional<Declined> across_space_declines(const DepthwiseConv& op, const Context&) {
  const int64_t width = phase_width(op.columns, most_columns(op)) * op.columns.stride;
  const int64_t height = std::min(op.rows.input, reach(op.rows, most_strips(op) * kStrip));
  if (width > kMostStagedFloats / height) return Declined::kTooLarge;
  // With a huge stride or dilation, it would copy far more columns than the taps read.
  if (width > 64 * most_columns(op) * op.columns.taps) return Declined::kShape;
  return std::nullopt;
}

void convolve_across_space(const DepthwiseConv& op, const Context& context) {
  // With the channels last, an image's planes share cache lines and so stay with one thread.
  const int64_t planes = op.batch * op.channels, together = op.channels_last ? op.channels : 1;
  const int64_t sets = planes / together, threads = threads_for(op, context);
  const int64_t sharing = sets >= 4 * threads ? 1 : threads;  // threads to a plane
  const Split vectors = split_evenly(ceil_div(op.columns.output, kLanes), most_columns(op) / kLanes,
                                     sets, is_one_row(op) ? sharing : 1);
  const Split strips = split_evenly(ceil_div(op.rows.output, kStrip), most_strips(op),
                                    sets * vectors.parts, sharing);
  const Split groups = split_evenly(sets, sets, vectors.parts * strips.parts, threads);

  parallel_for(context, threads, groups.parts * strips.parts * vectors.parts, [&](int64_t task) {
    const PlaneRectangle rectangle(
        op, strips[task / vectors.parts % strips.parts].scaled(kStrip, op.rows.output),
        vectors[task % vectors.parts].scaled(kLanes, op.columns.output));
    const Range own = groups[task / vectors.parts / strips.parts].scaled(together, planes);
    for (int64_t plane = own.begin; plane < own.end; ++plane) {
      rectangle.convolve(plane / op.channels, plane % op.channels);
    }
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

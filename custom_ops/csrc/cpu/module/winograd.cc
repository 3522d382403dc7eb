// The dense 3x3 Conv by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// A task owns some tiles of 4x4 outputs. It transforms the 6x6 inputs under each, multiplies each
// of the 36 components with its own matrix of weights, and transforms the sums back. SIMD lanes run
// along the channels, and both transformed tensors stay in the L2 cache.
#include "cpu/module/conv.h"
#include "cpu/module/microkernel.h"
#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kOutputSide = 4, kInputSide = 6, kComponents = kInputSide * kInputSide;

// The interpolation points are 0, +-kNear, +-kFar and infinity. These round less than 1 and 2.
constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

HWY_INLINE Vec plus_scaled(Vec x, float factor, Vec other) {
  return hn::MulAdd(splat(factor), other, x);
}

// One axis of each transform. `read(i)` gives the values, and `write(i, value)` takes the results.
template <class Read, class Write>
HWY_INLINE void transform_inputs(const Read& read, const Write& write) {
  const auto d = bundle<kInputSide>(read);
  const Vec near_even = plus_scaled(d[4], -kFar2, d[2]), near_odd = plus_scaled(d[3], -kFar2, d[1]);
  const Vec far_even = plus_scaled(d[4], -kNear2, d[2]), far_odd = plus_scaled(d[3], -kNear2, d[1]);
  write(0, plus_scaled(plus_scaled(d[4], -kNear2 - kFar2, d[2]), kNear2 * kFar2, d[0]));
  write(1, plus_scaled(near_even, kNear, near_odd));
  write(2, plus_scaled(near_even, -kNear, near_odd));
  write(3, plus_scaled(far_even, kFar, far_odd));
  write(4, plus_scaled(far_even, -kFar, far_odd));
  write(5, plus_scaled(plus_scaled(d[5], -kNear2 - kFar2, d[3]), kNear2 * kFar2, d[1]));
}

template <class Read, class Write>
HWY_INLINE void transform_sums(const Read& read, const Write& write) {
  const auto m = bundle<kInputSide>(read);
  const Vec near_even = hn::Add(m[1], m[2]), near_odd = hn::Sub(m[1], m[2]);
  const Vec far_even = hn::Add(m[3], m[4]), far_odd = hn::Sub(m[3], m[4]);
  write(0, hn::Add(hn::Add(m[0], near_even), far_even));
  write(1, plus_scaled(hn::Mul(near_odd, splat(kNear)), kFar, far_odd));
  write(2, plus_scaled(hn::Mul(near_even, splat(kNear2)), kFar2, far_even));
  write(3, plus_scaled(plus_scaled(m[5], kNear2 * kNear, near_odd), kFar2 * kFar, far_odd));
}

// What tap `tap` of one axis contributes to a component of the transformed filter.
constexpr double filter_transform(int component, int tap) {
  if (component == kInputSide - 1) return tap == 2;
  constexpr double kPoints[] = {0, kNear, -kNear, kFar, -kFar};
  double value = tap == 0   ? 1
                 : tap == 1 ? kPoints[component]
                            : kPoints[component] * kPoints[component];
  for (int other = 0; other < kInputSide - 1; ++other) {
    if (other != component) value /= kPoints[component] - kPoints[other];
  }
  return value;
}

int64_t tile_count(const Conv& op) {
  return op.batch * ceil_div(op.filter.rows.output, kOutputSide) *
         ceil_div(op.filter.columns.output, kOutputSide);
}

class WinogradTiles {
 public:
  WinogradTiles(const ConvProblem& problem, Range tiles)
      : problem_(problem),
        op_(problem.op),
        tiles_(tiles),
        pitch_(padded(op_.filter.inputs)),
        input_size_(pitch_for(tiles.size() * pitch_)),
        sum_size_(pitch_for(tiles.size() * kTileColumns)),
        inputs_(
            scratch_of_thread(Scratch::kTask, kComponents * (input_size_ + sum_size_) + pitch_)),
        sums_(inputs_ + kComponents * input_size_),
        zeros_(sums_ + kComponents * sum_size_) {
    fill(zeros_, pitch_, 0.0f);
    for (int64_t tile = 0; tile < tiles.size(); ++tile) read_tile(tile);
  }

  void compute(const Panels& panels, Range own) const {
    const float* weights = static_cast<const float*>(op_.packed) + 9 * panels.floats();
    const int64_t count = tiles_.size();
    for (int64_t panel = own.begin; panel < own.end; ++panel) {
      const Range channels = panels.columns_of(panel);
      const int64_t width = padded(channels.size()), size = panels.depth * width;
      for (int component = 0; component < kComponents; ++component) {
        TileProduct product{};
        product.a = {inputs_ + component * input_size_, pitch_};
        product.b = weights + kComponents * panels.offset(channels, 0) + component * size;
        product.depth = panels.depth;
        product.columns = product.out_pitch = width;
        product.out = sums_ + component * sum_size_;
        product.prefetch(product.b + size, width, count);
        multiply_tiles(product, count);
      }
      for (int64_t tile = 0; tile < count; ++tile) write_tile(tile, channels);
    }
  }

 private:
  struct Corner {
    int64_t image, row, column;  // of the output
  };

  Corner corner_of(int64_t tile) const {
    const int64_t down = ceil_div(op_.filter.rows.output, kOutputSide);
    const int64_t across = ceil_div(op_.filter.columns.output, kOutputSide);
    const int64_t index = tiles_.begin + tile, line = index / across;
    return {line / down, line % down * kOutputSide, index % across * kOutputSide};
  }

  void read_tile(int64_t tile) const {
    const Window &down = op_.filter.rows, &across = op_.filter.columns;
    const Corner corner = corner_of(tile);
    const int64_t* strides = op_.x.strides;
    const float* x = static_cast<const float*>(op_.x.data) + corner.image * strides[0];
    const float* pixels[kInputSide][kInputSide];
    for (int r = 0; r < kInputSide; ++r) {
      const int64_t row = corner.row - down.pad + r;
      for (int c = 0; c < kInputSide; ++c) {
        const int64_t column = corner.column - across.pad + c;
        const bool is_inside = row >= 0 && row < down.input && column >= 0 && column < across.input;
        pixels[r][c] = is_inside ? x + row * strides[1] + column * strides[2] : zeros_;
      }
    }
    const int64_t apart = input_size_, channels = op_.filter.inputs;
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t at = vector_start(channel, channels);
      Vec half[kInputSide][kInputSide];
      for (int r = 0; r < kInputSide; ++r) {
        transform_inputs([&](int c) SSMRT_INLINE_LAMBDA { return load(pixels[r][c] + at); },
                         [&](int c, Vec value) SSMRT_INLINE_LAMBDA { half[c][r] = value; });
      }
      float* to = inputs_ + tile * pitch_ + at;
      for (int c = 0; c < kInputSide; ++c, to += kInputSide * apart) {
        transform_inputs([&](int r) SSMRT_INLINE_LAMBDA { return half[c][r]; },
                         [&](int r, Vec value)
                             SSMRT_INLINE_LAMBDA { store(value, to + r * apart); });
      }
    }
  }

  void write_tile(int64_t tile, Range channels) const {
    const int64_t width = padded(channels.size()), apart = sum_size_;
    const Window &down = op_.filter.rows, &across = op_.filter.columns;
    const Corner corner = corner_of(tile);
    const int64_t rows = std::min<int64_t>(kOutputSide, down.output - corner.row);
    const auto pixels_of = [&](int64_t r) HWY_ATTR {
      const int64_t first =
          (corner.image * down.output + corner.row + r) * across.output + corner.column;
      return Range{first, first + std::min<int64_t>(kOutputSide, across.output - corner.column)};
    };
    alignas(kLineBytes) float outputs[kOutputSide][kOutputSide * kTileColumns];
    for (int64_t at = 0; at < width; at += kLanes) {
      Vec half[kOutputSide][kInputSide];
      const float* from = sums_ + tile * width + at;
      for (int c = 0; c < kInputSide; ++c, from += kInputSide * apart) {
        transform_sums([&](int r) SSMRT_INLINE_LAMBDA { return load(from + r * apart); },
                       [&](int r, Vec value) SSMRT_INLINE_LAMBDA { half[r][c] = value; });
      }
      const Vec bias = load_or(op_.bias, channels.begin + at, channels.size() - at, 0);
      for (int r = 0; r < kOutputSide; ++r) {
        transform_sums([&](int c) SSMRT_INLINE_LAMBDA { return half[r][c]; },
                       [&](int c, Vec value) SSMRT_INLINE_LAMBDA {
                         store(hn::Add(value, bias), outputs[r] + c * width + at);
                       });
      }
    }
    for (int64_t r = 0; r < rows; ++r) problem_.finish(outputs[r], width, pixels_of(r), channels);
  }

  const ConvProblem& problem_;
  const Conv& op_;
  const Range tiles_;
  const int64_t pitch_, input_size_, sum_size_;
  float *const inputs_, *const sums_;  // for each component (columns, then rows), (tiles, channels)
  float* const zeros_;
};

}  // namespace

// For each panel, the 36 components follow each other.
void append_winograd(const Filter& filter, std::vector<char>& bytes) {
  const int64_t inputs = filter.inputs, start = static_cast<int64_t>(bytes.size());
  const Panels panels(inputs, filter.outputs);
  bytes.resize(start + kComponents * panels.floats() * sizeof(float));
  float* packed = reinterpret_cast<float*>(&bytes[start]);
  for (int component = 0; component < kComponents; ++component) {
    double factors[9];
    for (int tap = 0; tap < 9; ++tap) {
      factors[tap] = filter_transform(component % kInputSide, tap / 3) *
                     filter_transform(component / kInputSide, tap % 3);
    }
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const Range channels = panels.columns_of(panel);
      const int64_t width = padded(channels.size());
      float* to = packed + kComponents * panels.offset(channels, 0) + component * inputs * width;
      for (int64_t c = 0; c < channels.size(); ++c) {
        const float* weights = filter.weight + (channels.begin + c) * 9 * inputs;
        for (int64_t k = 0; k < inputs; ++k) {
          double sum = 0;
          for (int tap = 0; tap < 9; ++tap) sum += factors[tap] * weights[tap * inputs + k];
          to[k * width + c] = static_cast<float>(sum);
        }
      }
    }
  }
}

// With fewer tiles, fetching the larger filter costs more than the multiplications save.
bool suits_winograd(const ConvProblem& problem, const Context&) {
  const int64_t tiles = tile_count(problem.op);
  return tiles >= 12 && 2 * problem.pixels >= tiles * kOutputSide * kOutputSide;
}

bool convolve_winograd(const ConvProblem& problem, const Context& context) {
  const Panels panels(problem.filter.inputs, problem.filter.outputs);
  const int64_t count = tile_count(problem.op), floats = kComponents * panels.floats();
  const int64_t threads = useful_threads(context, (count + 12.0) * floats);
  // A filter that does not stay in the L2 cache is shared by more tiles.
  const int64_t most = floats <= 1 << 18 ? 3 : 8;
  const Split rows = split_evenly(ceil_div(count, kTileRows), most, 1, threads);
  const Split columns =
      split_evenly(panels.count(), panels.count(), rows.parts, rows.parts < threads ? threads : 1);
  parallel_for(context, threads, rows.parts * columns.parts, [&](int64_t task) {
    WinogradTiles(problem, rows[task / columns.parts].scaled(kTileRows, count))
        .compute(panels, columns[task % columns.parts]);
  });
  return false;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

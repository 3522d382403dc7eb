#include <algorithm>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {

void causal_conv1d() {
  const Type type = any_type();
  Batch batch = Batch::draw();
  batch.offsets.back() = batch.tokens += pick({0, 0, 130});  // more than one task's run
  const int64_t C = pick({1, 19, 48, 150}), W = pick({1, 2, 4, 4, 9});
  const Array x = drawn(type, {batch.tokens, C}), weight = drawn(kFp32, {C, W});
  const Array bias = maybe(drawn(kFp32, {C})), pool = batch.pool({W - 1, C});
  const char* activation = coin() ? "silu" : "none";

  Values y(x.size()), state = batch.start(pool);
  for (int64_t b = 0; b < batch.count; ++b) {
    const auto tail = state.begin() + batch.slots[b] * (W - 1) * C;
    Values seen(tail, tail + (W - 1) * C);
    for (int64_t i = batch.offsets[b] * C; i < batch.offsets[b + 1] * C; ++i) {
      seen.push_back(x[i]);
      double sum = bias.value_or(i % C, 0);
      for (int64_t k = 0; k < W; ++k)
        sum += weight[i % C * W + k] * seen[seen.size() - 1 - (W - 1 - k) * C];
      y[i] = activated(activation, sum);
    }
    std::copy(seen.end() - (W - 1) * C, seen.end(), tail);
  }
  Call{"CausalConv1d",
       {x, weight, bias, pool, indices(batch.offsets), indices(batch.slots),
        indices(batch.past_lengths)},
       {{"activation", activation}}}
      .check({{type, x.shape, y}, {kFp32, pool.shape, state, 3}});
}

namespace {

struct Axis {
  // `spare` is the room beyond one output.
  static Axis draw(int64_t spare) {
    Axis axis{pick({1, 2, 3, 3, 9}),
              pick({1, 1, 2, 3}),
              pick({1, 1, 2}),
              pick({0, 1, 6}),
              pick({0, 1, 6}),
              0,
              0};
    const int64_t reach = (axis.taps - 1) * axis.dilation + 1, pads = axis.before + axis.after;
    axis.input = std::max<int64_t>(1, reach - pads) + spare;
    axis.output = (axis.input + pads - reach) / axis.stride + 1;
    return axis;
  }
  // The input that a tap meets, or -1 in the padding.
  int64_t source(int64_t at, int64_t tap) const {
    const int64_t position = at * stride - before + tap * dilation;
    return position >= 0 && position < input ? position : -1;
  }

  int64_t taps, stride, dilation, before, after, input, output;
};

}  // namespace

void depthwise_conv() {
  const Type type = any_type();
  const bool last = coin(), one_row = pick({0, 0, 1});
  const int64_t images = pick({1, 1, 2}), C = pick({1, 3, 16, 19}), multiplier = pick({1, 1, 2}),
                F = C * multiplier;
  const Axis rows = one_row ? Axis{1, 1, 1, 0, 0, 1, 1} : Axis::draw(pick({0, 3, 15}));
  const Axis columns = Axis::draw(one_row ? pick({0, 20, 300}) : pick({0, 6, 18}));
  const auto shape = [&](int64_t channels, int64_t height, int64_t width) {
    return last ? Sizes{images, height, width, channels} : Sizes{images, channels, height, width};
  };
  const auto index = [&](const Sizes& of, int64_t image, int64_t c, int64_t row, int64_t column) {
    return last ? ((image * of[1] + row) * of[2] + column) * of[3] + c
                : ((image * of[1] + c) * of[2] + row) * of[3] + column;
  };
  const Array x = drawn(type, shape(C, rows.input, columns.input));
  const Array weight = drawn(kFp32, {F, rows.taps, columns.taps}), bias = maybe(drawn(kFp32, {F}));
  const char* activation = any_activation();

  const Sizes out = shape(F, rows.output, columns.output);
  const int64_t pixels = rows.output * columns.output, taps = rows.taps * columns.taps;
  Values y(images * F * pixels);
  for (int64_t i = 0; i < images * F * pixels; ++i) {
    const int64_t image = i / pixels / F, f = i / pixels % F, row = i % pixels / columns.output,
                  column = i % columns.output;
    double sum = bias.value_or(f, 0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t r = rows.source(row, tap / columns.taps),
                    c = columns.source(column, tap % columns.taps);
      if (r >= 0 && c >= 0)
        sum += weight[f * taps + tap] * x[index(x.shape, image, f / multiplier, r, c)];
    }
    y[index(out, image, f, row, column)] = activated(activation, sum);
  }
  Call{"DepthwiseConv",
       {x, weight, bias},
       {{"strides", Sizes{rows.stride, columns.stride}},
        {"dilations", Sizes{rows.dilation, columns.dilation}},
        {"pads", Sizes{rows.before, columns.before, rows.after, columns.after}},
        {"channels_last", last},
        {"activation", activation}}}
      .check({{type, out, y}}, {"across_channels", "across_space", "direct"});
}

}  // namespace ssmrt::testing

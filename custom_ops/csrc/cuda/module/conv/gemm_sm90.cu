// The host's side of the wgmma convolution: what it takes, its tiling and its tensor maps.
#include "cuda/module/conv/gemm_sm90.cuh"

#include <cstdlib>

namespace ssmrt::cuda::conv {
namespace sm90 {
namespace {

constexpr int kWidths[] = {32, 64, 96, 128, 192};

template <class T>
constexpr void (*kKernels[])(Params) = {gemm_sm90<T, kWidths[0]>, gemm_sm90<T, kWidths[1]>,
                                        gemm_sm90<T, kWidths[2]>, gemm_sm90<T, kWidths[3]>,
                                        gemm_sm90<T, kWidths[4]>};

std::optional<Curve> curve_of(Function function) {
  if (function == Function::kNone) return Curve::kLine;
  if (function == Function::kRelu || function == Function::kRelu6) return Curve::kClamp;
  if (function == Function::kHardSwish) return Curve::kHardSwish;
  if (TanhGate::computes(function)) return Curve::kTanhGate;
  return std::nullopt;
}

int64_t steps_of(const Filter& filter) {
  return taps_of(filter) * ceil_div(filter.inputs, kTileSide);
}

// In im2col mode, the windows' corners run from -pad to this far past the last input.
int64_t last_corner(const Window& window) {
  return (window.output - 1) * window.stride - window.pad - (window.input - 1);
}

bool fits_im2col(const Conv& conv) {
  const Filter& filter = conv.filter;
  for (const Window& window : {filter.rows, filter.columns}) {
    if (std::max(std::abs(window.pad), std::abs(last_corner(window))) > 127) return false;
    if (window.stride > 8 || (window.taps - 1) * window.dilation > 255) return false;
  }
  // Some drivers describe tensors under 128 KB wrongly in this mode.
  return conv.batch * filter.rows.input * filter.columns.input * filter.inputs >= 64 << 10 &&
         (conv.batch == 1 || conv.x.strides[0] > 0) &&
         (filter.rows.input == 1 || conv.x.strides[1] > 0) &&
         (filter.columns.input == 1 || conv.x.strides[2] > 0);
}

CUtensorMap x_map(const Conv& conv, int height) {
  const Filter& filter = conv.filter;
  if (const std::optional<int64_t> stride = matrix_stride(conv)) {
    return make_matrix_tensor_map({conv.x.data, *stride}, pixels_of(conv), filter.inputs, height);
  }
  const Window &rows = filter.rows, &columns = filter.columns;
  const auto bytes = [&](int axis, int64_t size) -> cuuint64_t {
    return 2 * (size > 1 ? conv.x.strides[axis] : filter.inputs);
  };
  return make_im2col_tensor_map(
      conv.x.data,
      {cuuint64_t(filter.inputs), cuuint64_t(columns.input), cuuint64_t(rows.input),
       cuuint64_t(conv.batch)},
      {bytes(2, columns.input), bytes(1, rows.input), bytes(0, conv.batch)},
      {int(-columns.pad), int(-rows.pad)}, {int(last_corner(columns)), int(last_corner(rows))},
      {1, cuuint32_t(columns.stride), cuuint32_t(rows.stride), 1}, height);
}

// A box is 32 rows, of which row 8 q + 2 j + i arrives as row 8 j + 2 q + i.
CUtensorMap weights_map(const Conv& conv) {
  const cuuint64_t k = conv.filter.inputs * taps_of(conv.filter);
  const cuuint64_t last_box = round_up(conv.filter.outputs, kPackedRows) - kPackedRows;
  return make_tensor_map(conv.packed, CU_TENSOR_MAP_DATA_TYPE_UINT16, {k, 2, 4, last_box / 2 + 4},
                         {2 * k, 16 * k, 4 * k}, {kTileSide, 2, 4, 4}, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

struct Tiling {
  int choice;  // in kWidths
  int consumers, height;
  int64_t column_tiles, row_tiles, row_step;
  Ring ring;
  int shared_bytes;
  double cycles;
};

std::optional<Tiling> make_tiling(const Conv& conv, Weights weights, int choice, int consumers,
                                  int blocks_on_sm, const Device& device) {
  const bool is_resident = weights == Weights::kResident;
  const int64_t width = kWidths[choice], steps = steps_of(conv.filter);
  if (conv.input_scale.data && !can_scale(width)) return std::nullopt;
  Tiling tiling{choice, consumers, is_resident ? 64 : 64 * consumers};
  tiling.column_tiles = ceil_div(conv.filter.outputs, width);
  tiling.row_tiles = ceil_div(pixels_of(conv), tiling.height);
  const int64_t slots = blocks_on_sm * device.sm_count;
  const int64_t tiles = ceil_div(tiling.row_tiles, std::max<int64_t>(slots / tiling.column_tiles, 1));
  tiling.row_step = ceil_div(tiling.row_tiles, tiles);
  if (is_resident && consumers > tiles) return std::nullopt;

  const int64_t kept = kWeightsOffset + (is_resident ? steps * width * 128 : 0);
  const int stage_bytes = (tiling.height + (is_resident ? 0 : width)) * 128;
  const int64_t room = (device.shared_memory + 1024) / blocks_on_sm - 1024 - kept;
  const int64_t stages = std::min({room / stage_bytes, tiles * steps, int64_t{Ring::kMaxStages}});
  if (stages < std::min<int64_t>(tiles * steps, 3)) return std::nullopt;
  tiling.ring = {static_cast<int>(stages), stage_bytes};
  tiling.shared_bytes = stages * stage_bytes + kept;

  const double sharing = ceil_div(tiling.column_tiles * tiling.row_step, device.sm_count);
  const double mma = std::max(2 * width, 64 + width) * tiling.height / 64.0;
  const double main_loop = steps * std::max(mma, stage_bytes / 64.0);
  const double epilogue = 100 + width * (conv.function == Function::kNone ? 3 : 6);
  const double busy = is_resident ? std::max(main_loop, epilogue) : main_loop + consumers * epilogue;
  const double latency = (main_loop + 2 * epilogue + 1000) / (is_resident ? consumers : 1);
  tiling.cycles = tiles * std::max(sharing * busy, latency) + (is_resident ? kept / 128 + 2 * epilogue : 0);
  return tiling;
}

std::optional<Tiling> choose_tiling(const Conv& conv, Weights weights, const Device& device) {
  if (const char* s = getenv("SM_W")) {
    const int choice = atoi(s), blocks = atoi(getenv("SM_B"));
    if (!has_output_vectors(conv, conv.y) && choice > 1) return std::nullopt;
    return make_tiling(conv, weights, choice, atoi(getenv("SM_C")), blocks, device);
  }
  std::optional<Tiling> best;
  for (int choice = 0; choice < static_cast<int>(std::size(kWidths)); ++choice) {
    const bool is_narrow = kWidths[choice] <= 64;
    if (!is_narrow && !has_output_vectors(conv, conv.y)) break;
    for (int consumers = 1; consumers <= kMaxConsumers; ++consumers) {
      for (int blocks_on_sm = is_narrow ? 2 : 1; blocks_on_sm > 0; --blocks_on_sm) {
        const auto next = make_tiling(conv, weights, choice, consumers, blocks_on_sm, device);
        if (next && (!best || next->cycles < best->cycles)) best = next;
      }
    }
  }
  return best;
}

}  // namespace
}  // namespace sm90

std::optional<Declined> gemm_sm90_declines(const Conv& conv, Weights weights,
                                           const Device& device) {
  using namespace sm90;
  if (!device.hopper) return Declined::kArchitecture;
  if (conv.filter.type == DType::kFloat32) return Declined::kType;
  if (conv.filter.groups > 1 || !curve_of(conv.function)) {
    return Declined::kOption;
  }
  const bool is_linear = conv.function == Function::kNone;
  if (conv.residual.data && (!is_linear || conv.input_norm.is_present)) return Declined::kOption;
  if (!has_output_vectors(conv, conv.residual)) return Declined::kAlignment;
  if (!has_output_vectors(conv, conv.y) && !is_linear) return Declined::kAlignment;
  const std::optional<int64_t> stride = matrix_stride(conv);
  if (stride ? *stride <= 0 : !fits_im2col(conv)) return Declined::kShape;
  if (!choose_tiling(conv, weights, device)) return Declined::kTooLarge;
  return std::nullopt;
}

bool resident_weights_suit(const Conv& conv, const Device& device) {
  const auto streamed = sm90::choose_tiling(conv, Weights::kStreamed, device);
  return !streamed ||
         sm90::choose_tiling(conv, Weights::kResident, device)->cycles <= streamed->cycles;
}

void run_gemm_sm90(const Conv& conv, Weights weights, const Context& context) {
  using namespace sm90;
  const Filter& filter = conv.filter;
  const Tiling tiling = *choose_tiling(conv, weights, context.device());
  const Params params{weights_map(conv),
                      x_map(conv, tiling.height),
                      PixelGrid(conv),
                      Axis(filter.rows),
                      Axis(filter.columns),
                      OutputRows(conv, conv.y),
                      OutputRows(conv, conv.residual),
                      conv.bias,
conv.input_scale.data,
conv.input_scale.strides[0],
                      conv.input_norm,
1.0f / filter.inputs,
                      *curve_of(conv.function),
                      TanhGate::of(conv.function),
                      conv.function == Function::kRelu6 ? 6 : INFINITY,
                      has_output_vectors(conv, conv.y),
                      !matrix_stride(conv),
                      weights == Weights::kResident,
                      narrow(filter.outputs),
                      narrow(filter.inputs),
                      narrow(steps_of(filter)),
                      FastDivmod(ceil_div(filter.inputs, kTileSide)),
                      FastDivmod(filter.columns.taps),
                      FastDivmod(tiling.column_tiles),
                      tiling.consumers,
                      tiling.height,
                      narrow(tiling.row_tiles),
                      narrow(tiling.row_step),
                      tiling.ring};
  with_16_bit_type(filter.type, [&](auto type) {
    launch_pdl(kKernels<decltype(type)>[tiling.choice], tiling.column_tiles * tiling.row_step,
               128 * tiling.consumers + producer_threads(kWidths[tiling.choice]),
               tiling.shared_bytes, context, params);
  });
}

}  // namespace ssmrt::cuda::conv

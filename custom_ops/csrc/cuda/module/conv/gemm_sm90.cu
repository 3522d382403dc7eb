// The host's side of the wgmma convolution: what it takes, its tiling and its tensor maps.
#include "cuda/module/conv/gemm_sm90.cuh"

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

// Of every 32 rows, row 8 q + 2 j + i arrives as row 8 j + 2 q + i. The axes are K, i, q, j and the
// number of the 32.
CUtensorMap weights_map(const Conv& conv, cuuint32_t width) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t k = conv.filter.inputs * taps_of(conv.filter);
  const cuuint64_t sizes[] = {k, 2, 4, 4, cuuint64_t(ceil_div(conv.filter.outputs, kPackedRows))};
  const cuuint64_t strides[] = {2 * k, 16 * k, 4 * k, 64 * k};
  const cuuint32_t box[] = {kTileSide, 2, 4, 4, width / kPackedRows}, steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(conv.packed),
                        sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA, describing a layer's weights: the driver refused their layout");
  }
  return map;
}

struct Tiling {
  int choice;  // in kWidths
  int consumers, blocks_on_sm, split_bits;
  int height = 0, stages = 0, stage_bytes = 0, sums_offset = 0, shared_bytes = 0;
  int64_t steps = 0, column_tiles = 0, row_tiles = 0, row_step = 0;
  int64_t tiles = 0;  // of a block

  int64_t blocks() const { return column_tiles * row_step << split_bits; }
};

// Fills in what follows from the first four members. False if they do not suit the problem.
bool complete(Tiling& tiling, const Conv& conv, bool is_resident, const Device& device) {
  const int64_t width = kWidths[tiling.choice], splits = 1 << tiling.split_bits;
  tiling.height = is_resident ? 64 : 64 * tiling.consumers;
  tiling.steps = steps_of(conv.filter) / splits;
  tiling.column_tiles = ceil_div(conv.filter.outputs, width);
  tiling.row_tiles = ceil_div(pixels_of(conv), tiling.height);
  const int64_t slots = tiling.blocks_on_sm * device.sm_count / splits;
  tiling.tiles = ceil_div(tiling.row_tiles, std::max<int64_t>(slots / tiling.column_tiles, 1));
  tiling.row_step = ceil_div(tiling.row_tiles, tiling.tiles);
  if (is_resident && tiling.consumers > tiling.tiles) return false;
  if (splits > 1 && (tiling.tiles > 1 || steps_of(conv.filter) % splits)) return false;

  const int64_t sums_offset = kKeptOffset + (is_resident ? tiling.steps * width * 128 : 0);
  const int64_t kept = sums_offset + (splits - 1) * width * 256 / splits;
  const int64_t room = (device.shared_memory + 1024) / tiling.blocks_on_sm - 1024 - kept;
  const int64_t all = tiling.tiles * tiling.steps;
  tiling.stage_bytes = (tiling.height + (is_resident ? 0 : width)) * 128;
  const int64_t stages = std::min({room / tiling.stage_bytes, all, int64_t{kMaxStages}});
  if (stages < std::min<int64_t>(all, 3)) return false;
  tiling.stages = stages;
  tiling.sums_offset = sums_offset;
  tiling.shared_bytes = stages * tiling.stage_bytes + kept;
  return true;
}

// A model of a tiling's time. Its constants are fitted to timings of every tiling on an H200, for
// 60 layers of vision models at batch 1 and 64, where its choices are 2% slower than the best.
double expected_cycles(const Tiling& tiling, bool is_resident, const Device& device) {
  const double width = kWidths[tiling.choice], consumers = tiling.consumers;
  const double step = std::max(2 * width, 1.8 * (64 + width)) * tiling.height / 64;
  const double loop = tiling.steps * std::max(step, tiling.stage_bytes / 112.0),
               epilogue = 350 + width;
  // For one tile: how long it keeps the SM busy, and how long a block takes on its own.
  const double busy = is_resident ? std::max(loop, epilogue) + 0.4 * std::min(loop, epilogue)
                                  : loop + 1.8 * consumers * epilogue;
  const double latency = (loop + 3.1 * epilogue + 560) / (is_resident ? consumers : 1);
  const double sharing = ceil_div(tiling.blocks(), device.sm_count);
  const double ends =
      is_resident ? 1.2 * tiling.steps * width + 3.1 * epilogue * (1 - 1 / consumers) : 0;
  // Fewer blocks leave more room for the next kernel to start early.
  const double crowding = 20.5 * std::min<int64_t>(tiling.blocks(), device.sm_count);
  return tiling.tiles * std::max(sharing * busy, latency) + ends + crowding +
         (tiling.split_bits ? 330 : 0);
}

struct Choice {
  Tiling tiling;
  double cycles;
};

std::optional<Choice> choose_tiling(const Conv& conv, Weights weights, const Device& device) {
  const bool is_resident = weights == Weights::kResident,
             has_vectors = has_output_vectors(conv, conv.y);
  std::optional<Choice> best;
  const auto attempt = [&](Tiling tiling) {
    if (!complete(tiling, conv, is_resident, device)) return;
    const double cycles = expected_cycles(tiling, is_resident, device);
    if (!best || cycles < best->cycles) best = {tiling, cycles};
  };
  for (int choice = 0; choice < static_cast<int>(std::size(kWidths)); ++choice) {
    const int width = kWidths[choice];
    if ((!has_vectors && !can_be_unaligned(width)) || (conv.input_scale.data && !can_scale(width)))
      break;
    for (int blocks_on_sm = width <= 64 ? 2 : 1; blocks_on_sm > 0; --blocks_on_sm) {
      for (int consumers = 1; consumers <= kMaxConsumers; ++consumers)
        attempt({choice, consumers, blocks_on_sm, 0});
      if (!kHasStoreAsync || !can_split(width) || conv.input_norm.is_present) continue;
      for (int split_bits : {1, 2}) attempt({choice, 1, blocks_on_sm, split_bits});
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
  const Tiling tiling = choose_tiling(conv, weights, context.device())->tiling;
  const Params params{weights_map(conv, kWidths[tiling.choice]),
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
                      narrow(tiling.steps),
                      tiling.split_bits,
                      FastDivmod(ceil_div(filter.inputs, kTileSide)),
                      FastDivmod(filter.columns.taps),
                      FastDivmod(tiling.column_tiles),
                      tiling.consumers,
                      tiling.height,
                      narrow(tiling.row_tiles),
                      narrow(tiling.row_step),
                      tiling.stages,
                      tiling.stage_bytes,
                      tiling.sums_offset};
  with_16_bit_type(filter.type, [&](auto type) {
    launch_pdl_clusters(kKernels<decltype(type)>[tiling.choice], row_of(tiling.blocks()),
                        tiling.split_bits ? 1 << tiling.split_bits : 0,
                        128 * tiling.consumers + producer_threads(kWidths[tiling.choice]),
                        tiling.shared_bytes, context, params);
  });
}

}  // namespace ssmrt::cuda::conv

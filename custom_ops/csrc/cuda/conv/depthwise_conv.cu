// The candidates of DepthwiseConv, and the sizes of their tiles.
#include "cuda/conv/depthwise_conv.h"

#include <algorithm>

#include "cuda/conv/depthwise/across_channels.cuh"
#include "cuda/conv/depthwise/across_space.cuh"
#include "cuda/conv/depthwise/banded.cuh"
#include "cuda/conv/depthwise/direct.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace depthwise {
namespace {

int64_t planes_of(const DepthwiseConv& op) { return op.channels * op.multiplier; }

int64_t outputs_of(const DepthwiseConv& op) {
  return op.batch * planes_of(op) * op.rows.output * op.columns.output;
}

// The tilings index one image, and number their blocks, in 32 bits.
bool too_large_to_tile(const DepthwiseConv& op) {
  const auto extent = [](const DepthwiseConv::Axis& axis) {
    return static_cast<double>(std::max(axis.input, reach(axis, axis.output)));
  };
  return planes_of(op) * extent(op.rows) * extent(op.columns) > 0x1p30 || op.batch > 1 << 30;
}

// The size of the fewest equal parts of `whole` that are no larger than `most`.
int64_t even_part(int64_t whole, int64_t most) { return ceil_div(whole, ceil_div(whole, most)); }

// Calls visit(Strip) for the op's filter, if there is one. A wide strip reads 8 bytes at a time; on
// an H100 that gained 4 to 16% on four shapes at batch 64.
template <bool kWide, class Visit>
bool with_strip(const DepthwiseConv& op, Visit visit) {
  const auto attempt = [&](auto strip) {
    using S = decltype(strip);
    const auto fits = [](const DepthwiseConv::Axis& axis) {
      return axis.taps == S::kTaps && axis.stride == S::kStride && axis.dilation == 1;
    };
    return fits(op.rows) && fits(op.columns) && (visit(strip), true);
  };
  if constexpr (kWide) {
    return attempt(Strip<3, 1, 4, 4, 2, 3>()) || attempt(Strip<3, 2, 4, 4, 1, 3>());
  } else {
    return attempt(Strip<3, 1, 2, 7, 2, 4>()) || attempt(Strip<3, 2, 2, 4, 1, 4>()) ||
           attempt(Strip<5, 1, 1, 7, 1, 4>()) || attempt(Strip<5, 2, 1, 4, 1, 4>()) ||
           attempt(Strip<7, 1, 1, 7, 1, 3>());
  }
}

template <bool kWide>
std::optional<Declined> channels_decline(const DepthwiseConv& op, const Context&) {
  if (kWide && op.type == DType::kFloat32) return Declined::kType;
  if (!op.channels_last || op.multiplier != 1) return Declined::kOption;
  int64_t channels = 0, columns = 0;
  with_strip<kWide>(op, [&](auto strip) { channels = strip.kChannels, columns = strip.kColumns; });
  if (!channels || op.channels % channels) return Declined::kShape;
  if (!aligned(channels * size_of(op.type), op.x, op.y)) return Declined::kAlignment;
  const int64_t strips = op.batch * ceil_div(op.columns.output, columns);
  if (too_large_to_tile(op) || strips * op.channels > 1 << 28) return Declined::kTooLarge;
  return std::nullopt;
}

// With few channels, a warp's lanes would read scattered sectors.
bool channels_suit(const DepthwiseConv& op, const Context&) { return op.channels >= 8; }

// Each band reads kOpen - 1 more steps than it writes. This chooses the band height that gives the
// busiest SM the fewest steps.
template <class S>
int64_t choose_band_rows(const DepthwiseConv& op, int64_t blocks, const Device& device) {
  int64_t best = op.rows.output;
  double least = INFINITY;
  for (int64_t bands = 1; bands <= std::min<int64_t>(op.rows.output, 256); bands += 1 + bands / 8) {
    const int64_t rows = ceil_div(op.rows.output, bands);
    const int64_t each = ceil_div(blocks * ceil_div(op.rows.output, rows), device.sm_count);
    // An SM that is not full hides less latency; a block's start costs about two steps.
    const double cost = (each + round_up(each, S::kResident)) * (rows + S::kOpen + 1.0);
    if (cost < least) least = cost, best = rows;
    if (each > 8 * S::kResident) break;
  }
  return best;
}

template <class T, class S>
void run_strips(const DepthwiseConv& op, const Context& context) {
  const int64_t across = op.channels / S::kChannels;
  const int64_t lanes = across % 32 ? std::min(across, round_up(even_part(across, 80), 8)) : 32;
  const int64_t runs = ceil_div(across, lanes), strips = ceil_div(op.columns.output, S::kColumns);
  const auto blocks = [&](int64_t bands) {
    return runs * ceil_div(op.batch * bands * strips * lanes, kStripThreads);
  };
  const int rows = choose_band_rows<S>(op, blocks(1), context.device());
  const int64_t bands = ceil_div(op.rows.output, rows);
  const StripPlan plan{FastDivmod(runs), FastDivmod(lanes), FastDivmod(strips), FastDivmod(bands),
                       rows};
  launch_pdl(depthwise_conv_channels<T, S>, blocks(bands), kStripThreads,
             lanes * S::kChannels * S::kTaps * S::kTaps * sizeof(float), context, op, plan);
}

template <bool kWide>
void run_channels(const DepthwiseConv& op, const Context& context) {
  with_strip<kWide>(op, [&](auto strip) {
    const auto run = [&](auto type) { run_strips<decltype(type), decltype(strip)>(op, context); };
    if constexpr (kWide) {
      with_16_bit_type(op.type, run);
    } else {
      with_type(op.type, run);
    }
  });
}

// A patch, and the shared memory that it takes.
struct PatchShape {
  int64_t planes, rows, columns;

  int64_t count(const DepthwiseConv& op) const {
    return op.batch * ceil_div(planes_of(op), planes) * ceil_div(op.rows.output, rows) *
           ceil_div(op.columns.output, columns);
  }
};

struct SpaceLayout {
  int64_t input_rows, taps_pitch, pitch, filters_at, bytes;

  SpaceLayout(const DepthwiseConv& op, const PatchShape& shape) {
    const int64_t lines = shape.planes * op.columns.stride;
    input_rows = reach(op.rows, shape.rows);
    taps_pitch = round_up(ceil_div(op.columns.taps, op.columns.stride), 4);
    pitch = (shape.columns + taps_pitch) | 4;
    filters_at = lines * input_rows * pitch;
    const int64_t results = shape.planes * ((shape.rows * (shape.columns | 8)) | 8);
    bytes = 4 * std::max(filters_at + lines * op.rows.taps * taps_pitch, results);
  }
};

constexpr int64_t kSpaceBytes = 48 << 10;
constexpr PatchShape kSmallestPatch{1, 1, 8};

std::optional<Declined> space_declines(const DepthwiseConv& op, const Context&) {
  if (op.columns.stride > 2 || op.columns.dilation > 1) return Declined::kOption;
  if (too_large_to_tile(op) || SpaceLayout(op, kSmallestPatch).bytes > kSpaceBytes ||
      kSmallestPatch.count(op) > INT32_MAX * int64_t{8}) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

// A large filter needs a large rectangle, to amortise its halo. A small one with the channels last
// needs many planes, to read whole sectors. The patch then shrinks until it fits shared memory and
// the blocks fill the GPU.
PatchShape choose_space_patch(const DepthwiseConv& op, const Device& device) {
  const int64_t strips = ceil_div(op.columns.output, 8), threads = 256;
  const bool deep = op.channels_last && op.rows.taps * op.columns.taps < 100;
  const int64_t planes = deep ? even_part(planes_of(op), 16) : 1;
  const int64_t most = (deep ? threads : kMostSpaceThreads) / planes;
  const int64_t across = even_part(strips, op.rows.output < 4 ? most / 2 : deep ? 2 : 8);
  const int64_t rows = even_part(op.rows.output, std::min<int64_t>(most / across, 64));
  PatchShape shape{even_part(planes_of(op), std::max(planes, threads / (rows * across))), rows,
                   8 * across};
  const auto too_few = [&] {
    return shape.count(op) < 2 * device.sm_count &&
           shape.planes * shape.rows * shape.columns >= 8 * 128;
  };
  while (SpaceLayout(op, shape).bytes > kSpaceBytes || too_few()) {
    if (shape.planes > 1 && (!deep || shape.rows == 1)) {
      shape.planes = ceil_div(shape.planes, 2);
    } else if (shape.rows > 1) {
      shape.rows = ceil_div(shape.rows, 2);
    } else {
      shape.columns = round_up(shape.columns / 2, 8);
    }
  }
  return shape;
}

void run_space(const DepthwiseConv& op, const Context& context) {
  const PatchShape shape = choose_space_patch(op, context.device());
  const SpaceLayout layout(op, shape);
  const SpacePlan plan{Patches(op, shape.planes, shape.rows, shape.columns),
                       op.columns.stride == 2,
                       static_cast<int>(layout.input_rows),
                       static_cast<int>(layout.pitch),
                       static_cast<int>(layout.taps_pitch),
                       static_cast<int>(layout.filters_at),
                       FastDivmod(op.rows.taps),
                       FastDivmod(op.columns.taps)};
  const int64_t threads = round_up(shape.planes * shape.rows * shape.columns / 8, 32);
  with_type(op.type, [&](auto type) {
    launch(depthwise_conv_space<decltype(type)>, shape.count(op), threads, layout.bytes, context,
           op, plan);
  });
}

struct BandedLayout {
  int64_t plane_pitch, tables_at, bytes;

  BandedLayout(const DepthwiseConv& op, const PatchShape& shape) {
    const bool wide = op.columns.taps > Band<2>::kMostTaps;
    const int64_t pitch = wide ? Band<3>::kPitch : Band<2>::kPitch;
    const int64_t table_pitch = wide ? Band<3>::kTablePitch : Band<2>::kTablePitch;
    // With the channels last, neighbouring lanes store to different planes, so those start 8 banks
    // apart.
    plane_pitch = round_up(reach(op.rows, round_up(shape.rows, 16)) * pitch, 64) + 16;
    tables_at = 2 * shape.planes * plane_pitch;
    bytes = tables_at + 4 * shape.planes * op.rows.taps * table_pitch;
  }
};

std::optional<Declined> banded_declines(const DepthwiseConv& op, const Context& context) {
  if (op.type == DType::kFloat32) return Declined::kType;
  if (op.rows.stride > 1 || op.columns.stride > 1 || op.columns.dilation > 1) {
    return Declined::kOption;
  }
  if (op.rows.output < 4) return Declined::kTooSmall;
  if (too_large_to_tile(op) || op.columns.taps > Band<3>::kMostTaps ||
      BandedLayout(op, {1, 64, 64}).bytes > context.device().shared_memory) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

bool banded_suits(const DepthwiseConv& op, const Context&) {
  return op.columns.taps >= 9 && op.rows.output >= 12;
}

void run_banded(const DepthwiseConv& op, const Context& context) {
  const int64_t rows = std::min(op.rows.output, 16 * even_part(ceil_div(op.rows.output, 16), 4));
  const int64_t slabs = ceil_div(rows, 16), warps = op.channels_last ? 16 : 8;
  PatchShape shape{even_part(planes_of(op), warps / slabs), rows,
                   8 * even_part(ceil_div(op.columns.output, 8), 8)};
  const Device& device = context.device();
  while (shape.planes > 1 && (BandedLayout(op, shape).bytes > device.shared_memory / 2 ||
                              shape.count(op) < 2 * device.sm_count)) {
    shape.planes /= 2;
  }
  const BandedLayout layout(op, shape);
  const BandedPlan plan{Patches(op, shape.planes, shape.rows, shape.columns),
                        static_cast<int>(layout.plane_pitch), static_cast<int>(layout.tables_at)};
  with_16_bit_type(op.type, [&](auto type) {
    using T = decltype(type);
    launch(op.columns.taps > Band<2>::kMostTaps ? depthwise_conv_banded<T, 3>
                                                : depthwise_conv_banded<T, 2>,
           shape.count(op), 32 * shape.planes * slabs, layout.bytes, context, op, plan);
  });
}

void run_direct(const DepthwiseConv& op, const Context& context) {
  const int64_t outputs = outputs_of(op), blocks = ceil_div(outputs, 256);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    if (outputs <= INT32_MAX) {
      launch(depthwise_conv_direct<T, uint32_t>, blocks, 256, 0, context, op, outputs);
    } else {
      launch(depthwise_conv_direct<T, int64_t>, blocks, 256, 0, context, op, outputs);
    }
  });
}

constexpr Candidate<DepthwiseConv, Context> kCandidates[] = {
    {"wide_channels", run_channels<true>, channels_decline<true>, channels_suit},
    {"channels", run_channels<false>, channels_decline<false>, channels_suit},
    {"banded", run_banded, banded_declines, banded_suits},
    {"space", run_space, space_declines},
    {"direct", run_direct},
};

}  // namespace
}  // namespace depthwise

void run(const DepthwiseConv& op, const Context& context) {
  run_best(depthwise::kCandidates, op, context);
}

void run(const DepthwiseConv& op, Chooser& chooser, const Context& context) {
  run_best(depthwise::kCandidates, op, context, chooser);
}

}  // namespace ssmrt::cuda

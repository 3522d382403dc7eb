// The candidates of a compiled module's convolutions and linear layers.
#include "core/bucket.h"
#include "cuda/module/conv/candidates.h"
#include "cuda/module/kernels.h"
#include "cuda/runtime/nvtx.h"
#include "cuda/runtime/timer.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {
namespace conv {

std::optional<int64_t> pixel_stride(const Strided& tensor, int64_t batch, int64_t rows,
                                    int64_t columns) {
  const int64_t* strides = tensor.strides;
  const int64_t stride = strides[columns > 1 ? 2 : rows > 1 ? 1 : 0];
  if (rows > 1 && strides[1] != columns * stride) return std::nullopt;
  if (batch > 1 && strides[0] != rows * columns * stride) return std::nullopt;
  return stride;
}

namespace {

template <BlockTile kTile>
void run_implicit(const Conv& conv, const Context& context) {
  run_implicit_gemm(conv, kTile, context);
}

template <BlockTile kTile>
std::optional<Declined> implicit_declines(const Conv& conv, const Context&) {
  if (conv.input_scale.data && !implicit_gemm_scales(conv, kTile)) return Declined::kTooLarge;
  return std::nullopt;
}

// Whether tiles of this size are mostly used, and give each SM kHalves / 2 blocks.
template <int kRows, int kColumns, int kHalves>
bool fills_gpu(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const int64_t outputs = filter.outputs / filter.groups, across = (outputs - 1) / kColumns + 1;
  return across * kColumns - outputs < std::max<int64_t>(32, outputs / 4) &&
         pixels_of(conv) / kRows * across * filter.groups >=
             kHalves * context.device().sm_count / 2;
}

template <Weights kWeights>
void run_sm90(const Conv& conv, const Context& context) {
  run_gemm_sm90(conv, kWeights, context);
}

template <Weights kWeights>
std::optional<Declined> sm90_declines(const Conv& conv, const Context& context) {
  return gemm_sm90_declines(conv, kWeights, context.device());
}

// Each of its steps has more latency than a round of the implicit GEMM, which wins on small layers.
bool sm90_suits(const Conv& conv, const Context&) {
  const Filter& filter = conv.filter;
  const bool is_deep = !conv.input_scale.data && filter.inputs * taps_of(filter) > 1024;
  return is_deep || pixels_of(conv) * filter.outputs >= 80000;
}

bool resident_suits(const Conv& conv, const Context& context) {
  return sm90_suits(conv, context) && resident_weights_suit(conv, context.device());
}

// Hopper has its own kernels for 16 bits, and TF32 is no faster than fp32 on consumer cards.
bool cublaslt_suits(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Device& device = context.device();
  const bool has_fast_tf32 = device.architecture % 10 == 0 && device.architecture < 120;
  if (filter.type == DType::kFloat32 ? has_fast_tf32 : device.hopper) return false;
  return pixels_of(conv) >= 1024 && std::min(filter.inputs, filter.outputs) >= 256;
}

constexpr Candidate<Conv, Context> kDenseCandidates[] = {
    {"resident_gemm_sm90", run_sm90<Weights::kResident>, sm90_declines<Weights::kResident>,
     resident_suits},
    {"streamed_gemm_sm90", run_sm90<Weights::kStreamed>, sm90_declines<Weights::kStreamed>,
     sm90_suits},
    {"cublaslt", run_cublaslt, cublaslt_declines, cublaslt_suits},
    {"implicit_gemm_128x64", run_implicit<BlockTile::k128x64>,
     implicit_declines<BlockTile::k128x64>, fills_gpu<128, 64, 3>},
    {"implicit_gemm_64x32", run_implicit<BlockTile::k64x32>, implicit_declines<BlockTile::k64x32>,
     fills_gpu<64, 32, 4>},
    {"implicit_gemm_16x32", run_implicit<BlockTile::k16x32>},
};

bool patch_suits(const Conv& conv, const Context& context) {
  return conv.filter.rows.taps == 1 ||
         pixels_of(conv) * conv.filter.outputs <= 8192 * context.device().sm_count;
}

constexpr Candidate<Conv, Context> kDepthwiseCandidates[] = {
    {"depthwise_patch", run_depthwise_patch, depthwise_patch_declines, patch_suits},
    {"depthwise_op", run_depthwise_op},
};

std::string bucket_of(const Conv& conv) {
  const Filter& filter = conv.filter;
  Bucket bucket(filter.type);
  bucket.exact("inputs", filter.inputs).exact("outputs", filter.outputs);
  if (filter.groups > 1) bucket.exact("groups", filter.groups);
  if (!is_pointwise(filter)) {
    bucket.exact("taps", taps_of(filter)).exact("stride", filter.columns.stride);
  }
  bucket.rounded("pixels", pixels_of(conv)).flag("function", conv.function != Function::kNone);
  bucket.flag("norm", conv.input_norm.is_present);
  return bucket.flag("residual", conv.residual.data).flag("scale", conv.input_scale.data).text();
}

// Launches whatever the dense kernels need done to x first.
Conv prepare_input(Conv conv, const Context& context) {
  const Filter& filter = conv.filter;
  if (packing_of(filter) == Packing::kDepthwise) return conv;
  if (conv.x.type != filter.type ||
      (conv.input_scale.data && !implicit_gemm_scales(conv, BlockTile::k16x32))) {
    conv = copy_input(conv, context);
  }
  // Every tile of outputs would gather the moments again, which on many pixels costs more than a
  // pass.
  if (conv.input_norm.is_present && matrix_stride(conv) && filter.outputs > 1024 &&
      pixels_of(conv) * filter.outputs >= 32768 * context.device().sm_count) {
    return normalize_input(conv, context);
  }
  const bool has_vectors = comes_in_vectors(
      conv.x, {conv.batch, filter.rows.input, filter.columns.input, filter.inputs / filter.groups},
      16 / size_of(filter.type));
  return packing_of(filter) == Packing::kDense && has_vectors ? conv : unfold(conv, context);
}

}  // namespace

void run_candidate(const Conv& conv, Chooser& chooser, const Context& context) {
  if (packing_of(conv.filter) == Packing::kDepthwise) {
    return run_best(kDepthwiseCandidates, conv, context, chooser);
  }
  run_best(kDenseCandidates, conv, context, chooser);
}

}  // namespace conv

void run(const Conv& conv, const Context& context) {
  const NvtxRange range("Conv");
  const DType type = conv.filter.type;
  if (conv.y.type != type || (conv.residual.data && conv.residual.type != type)) {
    throw std::logic_error("a convolution's output and residual must have its filter's type");
  }
  const Conv ready = conv::prepare_input(conv, context);
  Timer timer(context);
  tune::Tuner tuner("Conv", [&] { return conv::bucket_of(ready); }, timer);
  if (tune::Tuner::tunes()) tuner.tune([&] { return conv::measure_candidates(ready, context); });
  conv::run_candidate(ready, tuner, context);
  if (conv.norm) run(*conv.norm, context);
}

}  // namespace ssmrt::cuda

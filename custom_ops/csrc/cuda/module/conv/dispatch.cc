// The candidates of a compiled module's convolutions and linear layers.
#include "core/bucket.h"
#include "cuda/module/conv/candidates.h"
#include "cuda/module/kernels.h"
#include "cuda/runtime/nvtx.h"
#include "cuda/runtime/tuned.h"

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

template <WarpTile kTile>
void run_implicit(const Conv& conv, const Context& context) {
  run_implicit_gemm(conv, kTile, context);
}

// Whether tiles of this size give each SM kWarps warps.
template <int kRows, int kColumns, int kWarps>
bool fills_gpu(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  return filter.outputs / filter.groups > kColumns - 32 &&
         pixels_of(conv) * filter.outputs >=
             int64_t{kRows} * kColumns * kWarps * context.device().sm_count;
}

constexpr Candidate<Conv, Context> kCandidates[] = {
    {"implicit_gemm_32x64", run_implicit<WarpTile::k32x64>, nullptr, fills_gpu<32, 64, 6>},
    {"implicit_gemm_32x32", run_implicit<WarpTile::k32x32>, nullptr, fills_gpu<32, 32, 4>},
    {"implicit_gemm_16x32", run_implicit<WarpTile::k16x32>},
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
  return bucket.flag("residual", conv.residual.data).flag("scale", conv.input_scale.data).text();
}

bool is_ready_for_dense_kernels(const Conv& conv) {
  const Filter& filter = conv.filter;
  return packing_of(filter) == Packing::kDense && conv.x.type == filter.type &&
         comes_in_vectors(conv.x,
                          {conv.batch, filter.rows.input, filter.columns.input,
                           filter.inputs / filter.groups},
                          16 / size_of(filter.type)) &&
         (!conv.input_scale.data || implicit_gemm_scales(conv));
}

void run_dense(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const auto redirect = [&](tune::ScratchOutputs& outputs) {
    const int64_t row = filter.columns.output * filter.outputs, image = filter.rows.output * row;
    Conv problem = conv;
    problem.y = {outputs.allocate({filter.type, conv.batch * image}),
                 filter.type,
                 {image, row, filter.outputs, 1}};
    return problem;
  };
  run_tuned("Conv", kCandidates, conv, filter.type, [&] { return bucket_of(conv); }, redirect, context);
}

}  // namespace
}  // namespace conv

void run(const Conv& conv, const Context& context) {
  const NvtxRange range("Conv");
  const DType type = conv.filter.type;
  if (conv.y.type != type || (conv.residual.data && conv.residual.type != type)) {
    throw std::logic_error("a convolution's output and residual must have its filter's type");
  }
  if (conv::packing_of(conv.filter) == conv::Packing::kDepthwise) {
    conv::run_depthwise(conv, context);
  } else {
    conv::run_dense(conv::is_ready_for_dense_kernels(conv) ? conv : conv::unfold(conv, context),
                    context);
  }
  if (conv.norm) run(*conv.norm, context);
}

}  // namespace ssmrt::cuda

// The host's side of the implicit GEMM.
#include "cuda/module/conv/implicit_gemm.cuh"

namespace ssmrt::cuda::conv {
namespace {

// With the largest ring, this stays within the 99 KB of the smallest cards.
constexpr int kMaxScaleBytes = 24 << 10;

template <class Visit>
void with_tile(BlockTile tile, Visit visit) {
  using implicit::Tile;
  if (tile == BlockTile::k16x32) return visit(Tile<16, 32, 4, 4, 6>());
  if (tile == BlockTile::k64x32) return visit(Tile<64, 32, 1, 2, 4>());
  visit(Tile<128, 64, 1, 2, 3>());
}

// The most bytes of the input scale that `height` pixels in a row need.
int64_t scale_bytes(const Conv& conv, int64_t height) {
  if (!conv.input_scale.data) return 0;
  const int64_t images = ceil_div(height - 1, pixels_of(conv) / conv.batch) + 1;
  return std::min(images, conv.batch) * conv.filter.inputs * size_of(conv.filter.type);
}

template <class S>
void run_tiles(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const int64_t inputs = filter.inputs / filter.groups, outputs = filter.outputs / filter.groups;
  const int64_t k = inputs * taps_of(filter), size = size_of(filter.type);
  narrow(k * S::kColumns);
  const int rounds = ceil_div(k * size, 64 * S::kSteps);
  const int64_t column_tiles = ceil_div(outputs, S::kColumns);
  const int ring_bytes = std::max(std::min(rounds, S::kStages) * S::kStageBytes, S::kSumsBytes);
  const int64_t prefetched = rounds < S::kStages ? 0
                                                 : std::min<int64_t>(filter.outputs * k * size,
                                                                     context.device().l2_bytes / 4);
  const std::optional<int64_t> stride = matrix_stride(conv);
  const implicit::Params params{
      PixelGrid(conv),
      Axis(filter.rows),
      Axis(filter.columns),
      OutputRows(conv, conv.y),
      OutputRows(conv, conv.residual),
      conv.x.data,
      conv.packed,
      conv.input_scale.data,
      {conv.x.strides[0], conv.x.strides[1], stride.value_or(conv.x.strides[2])},
      conv.input_scale.strides[0],
      conv.bias,
      conv.function,
      conv.input_norm,
      1.0f / inputs,
      stride.has_value(),
      has_output_vectors(conv, conv.y) && has_output_vectors(conv, conv.residual) &&
          aligned(16, conv.bias),
      narrow(outputs),
      static_cast<int>(k),
      rounds,
      FastDivmod(inputs),
      FastDivmod(filter.columns.taps),
      FastDivmod(column_tiles),
      FastDivmod(filter.groups),
      static_cast<int>(prefetched / 128),
      ring_bytes};
  with_type(filter.type, [&](auto t) {
    launch_pdl(implicit::implicit_gemm<decltype(t), S>,
               ceil_div(pixels_of(conv), S::kRows) * filter.groups * column_tiles,
               implicit::kThreads, ring_bytes + scale_bytes(conv, S::kRows), context, params);
  });
}

}  // namespace

bool implicit_gemm_scales(const Conv& conv, BlockTile tile) {
  const Filter& filter = conv.filter;
  int rows = 0;
  with_tile(tile, [&](auto shape) { rows = shape.kRows; });
  return filter.groups == 1 && taps_of(filter) == 1 && conv.input_scale.type == filter.type &&
         comes_in_vectors(conv.input_scale, {conv.batch, filter.inputs},
                          16 / size_of(filter.type)) &&
         scale_bytes(conv, rows) <= kMaxScaleBytes;
}

void run_implicit_gemm(const Conv& conv, BlockTile tile, const Context& context) {
  with_tile(tile, [&](auto shape) { run_tiles<decltype(shape)>(conv, context); });
}

}  // namespace ssmrt::cuda::conv

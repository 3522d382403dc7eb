// The kernels among which a convolution's dispatcher chooses, and the layouts that they share.
#pragma once

#include "cuda/module/strided.h"
#include "cuda/runtime/context.h"
#include "ops/module/conv.h"
#include "tune/measure.h"

namespace ssmrt::cuda::conv {

// How a filter is packed.
enum class Packing {
  // fp32, (taps, outputs) and then again as (outputs, taps).
  kDepthwise,
  // The filter's type, (outputs, taps, a group's inputs). The last axis is padded with zeros to
  // whole vectors of 16 bytes, and the first to a multiple of kPackedRows.
  kDense,
  // For a stem, whose few channels would be mostly padding: as kDense with one tap, whose inputs
  // are (channel, tap).
  kUnfolded,
};

inline constexpr int kPackedRows = 32;

Packing packing_of(const Filter& filter);

// The inputs of one group and tap in a dense or unfolded filter, with the padding.
int64_t packed_inputs(const Filter& filter);

inline int64_t taps_of(const Filter& filter) { return filter.rows.taps * filter.columns.taps; }

inline int64_t pixels_of(const Conv& conv) {
  return conv.batch * conv.filter.rows.output * conv.filter.columns.output;
}

// Whether each output pixel reads just the input pixel at its own place.
inline bool is_pointwise(const Filter& filter) {
  const auto is_identity = [](const Window& window) {
    return window.taps == 1 && window.stride == 1 && window.pad == 0 &&
           window.input == window.output;
  };
  return is_identity(filter.rows) && is_identity(filter.columns);
}

// The stride from each pixel to the next, if it is the same across rows and images.
std::optional<int64_t> pixel_stride(const Strided& tensor, int64_t batch, int64_t rows,
                                    int64_t columns);

// The same for a tensor that is shaped like y.
inline std::optional<int64_t> output_stride(const Conv& conv, const Strided& tensor) {
  return pixel_stride(tensor, conv.batch, conv.filter.rows.output, conv.filter.columns.output);
}

// The stride of x, if it is a plain matrix with a row for each output pixel.
inline std::optional<int64_t> matrix_stride(const Conv& conv) {
  if (!is_pointwise(conv.filter)) return std::nullopt;
  return pixels_of(conv) == 1 ? conv.filter.inputs : output_stride(conv, conv.x);
}

// Whether a tensor that is shaped like y can be read in vectors of eight channels.
inline bool has_output_vectors(const Conv& conv, const Strided& tensor) {
  const Filter& filter = conv.filter;
  return comes_in_vectors(
      tensor,
      {conv.batch, filter.rows.output, filter.columns.output, filter.outputs / filter.groups}, 8);
}

// Each of these prepares x in scratch memory, and returns the same convolution on that copy.

// Dense, with its channels last, in the filter's type, and with the input scale applied.
Conv copy_input(const Conv& conv, const Context& context);
// In vectors of 16 bytes, as the dense weights are packed. x must have the filter's type.
Conv unfold(const Conv& conv, const Context& context);
// With the input norm applied. x must be a plain matrix.
Conv normalize_input(const Conv& conv, const Context& context);

// The pixels and channels that a block of the implicit GEMM owns.
enum class BlockTile { k16x32, k64x32, k128x64 };

// Whether the implicit GEMM can apply the input scale itself.
bool implicit_gemm_scales(const Conv& conv, BlockTile tile);
void run_implicit_gemm(const Conv& conv, BlockTile tile, const Context& context);

// Whether a block of the wgmma kernel keeps its weights in shared memory.
enum class Weights { kResident, kStreamed };

std::optional<Declined> gemm_sm90_declines(const Conv& conv, Weights weights, const Device& device);
bool resident_weights_suit(const Conv& conv, const Device& device);
void run_gemm_sm90(const Conv& conv, Weights weights, const Context& context);

std::optional<Declined> cublaslt_declines(const Conv& conv, const Context& context);
void run_cublaslt(const Conv& conv, const Context& context);

std::optional<Declined> depthwise_patch_declines(const Conv& conv, const Context& context);
void run_depthwise_patch(const Conv& conv, const Context& context);
void run_depthwise_op(const Conv& conv, const Context& context);

// Runs the chosen kernel on a depthwise layer, or on a dense one whose x is prepared.
void run_candidate(const Conv& conv, Chooser& chooser, const Context& context);
std::vector<tune::Timing> measure_candidates(const Conv& conv, const Context& context);

}  // namespace ssmrt::cuda::conv

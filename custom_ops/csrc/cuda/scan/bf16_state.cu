// SSDScan on a pool that holds bf16. The step kernel and the pipeline read that as it is. The
// others get the rows of their sequences widened into scratch memory.
#include <vector>

#include "cuda/kernels.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/scan/decode/ssd.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

template <bool kWidens>
__global__ void __launch_bounds__(kThreads)
    convert_rows(Sequences sequences, __nv_bfloat16* pool, float* wide, int64_t row_size,
                 unsigned blocks_in_row) {
  const int64_t sequence = blockIdx.x / blocks_in_row;
  pool += sequences.slot(sequence) * row_size;
  wide += sequence * row_size;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const int64_t at = (blockIdx.x % blocks_in_row * int64_t{4} + part) * kThreads + threadIdx.x;
    if (at >= row_size) return;
    if constexpr (kWidens) {
      wide[at] = to_float(pool[at]);
    } else {
      pool[at] = from_float<__nv_bfloat16>(wide[at]);
    }
  }
}

// The same call without its first `skipped` sequences, which have one token each.
SsdScan without_first(SsdScan op, int64_t skipped, const int32_t* offsets, Context& context) {
  if (skipped == 0) return op;
  Sequences& sequences = op.sequences;
  std::vector<int32_t> rest(offsets + skipped, offsets + sequences.count + 1);
  for (int32_t& offset : rest) offset -= skipped;
  sequences.offsets = context.upload(rest.data(), rest.size());
  sequences.count -= skipped;
  sequences.tokens -= skipped;
  sequences.slots += skipped;
  if (sequences.past_lengths) sequences.past_lengths += skipped;
  const int64_t size = size_of(op.type);
  for (Rows* rows : {&op.x, &op.z, &op.dt, &op.B, &op.C}) {
    if (rows->data)
      rows->data = static_cast<const char*>(rows->data) + skipped * rows->stride * size;
  }
  op.y = static_cast<char*>(op.y) + skipped * op.heads * op.head_dim * size;
  return op;
}

}  // namespace

void run_on_bf16_state(const SsdScan& op, const int32_t* offsets, Context& context) {
  if (run_pipelined_on_bf16(op, context)) return;
  int64_t singles = 0;
  if (!ssd_step_declines(op, DType::kBFloat16)) {
    while (singles < op.sequences.count && offsets[singles + 1] == singles + 1) ++singles;
    SsdScan first = op;
    first.sequences.count = singles;
    run_ssd_step(first, DType::kBFloat16, context);
  }
  if (singles == op.sequences.count) return;

  SsdScan rest = without_first(op, singles, offsets, context);
  const Sequences in_pool = rest.sequences;
  const int64_t row_size = op.state.row_size, across = ceil_div(row_size, 4 * kThreads);
  float* const wide = context.scratch<float>(in_pool.count * row_size);
  const auto convert = [&](auto kernel) {
    launch(kernel, in_pool.count * across, kThreads, 0, context, in_pool,
           reinterpret_cast<__nv_bfloat16*>(op.state.out), wide, row_size,
           static_cast<unsigned>(across));
  };
  convert(convert_rows<true>);
  rest.sequences.slots = nullptr;
  rest.state = {wide, wide, row_size};
  context.overlaps = false;  // the state has just been written
  run(rest, context);
  convert(convert_rows<false>);
}

}  // namespace ssmrt::cuda

// The gated delta rule for any size and alignment. A warp owns one row of the state, which stays in
// the pool, and makes two passes over it for each token. The caches' latency bounds the kernel.
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/scan/delta/gates.cuh"
#include "cuda/scan/delta/kernels.h"

namespace ssmrt::cuda::delta {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(32 * kWarps)
    delta_generic(const __grid_constant__ GatedDeltaRule op) {
  const int64_t rows = op.heads * op.value_dim, size = op.key_dim;
  const int64_t job = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int64_t sequence = job / rows, row = job % rows, head = row / op.value_dim;
  if (sequence >= op.sequences.count) return;
  const int64_t key_column = head / (op.heads / op.key_heads) * size;
  const int lane = threadIdx.x % 32;

  const float* before = op.state.before(op.sequences, sequence);
  float* S = op.state.after(op.sequences, sequence) + row * size;
  for (int64_t c = lane; c < size; c += 32) S[c] = before ? before[row * size + c] : 0.0f;

  const int64_t begin = op.sequences.begin(sequence);
  for (int64_t token = begin; token < begin + op.sequences.length(sequence); ++token) {
    const auto input = [&](const Rows& from, int64_t at) { return read(op.type, from, token, at); };
    float qq = 0, kk = 0, recalled = 0, y = 0;
    for (int64_t c = lane; c < size; c += 32) {
      const int64_t gate = op.g_per_channel ? head * size + c : head;
      const float q = input(op.q, key_column + c), k = input(op.k, key_column + c);
      S[c] = fmaf(exp2_minus_one(Gate(op, head, gate).log2_decay(input(op.g, gate))), S[c], S[c]);
      qq = fmaf(q, q, qq);
      kk = fmaf(k, k, kk);
      recalled = fmaf(S[c], k, recalled);
    }
    const float k_factor = norm_factor(op, warp_sum(kk));
    const float error = input(op.v, row) - k_factor * warp_sum(recalled);
    const float written = k_factor * beta_of(op, input(op.beta, head)) * error;
    for (int64_t c = lane; c < size; c += 32) {
      S[c] = fmaf(written, input(op.k, key_column + c), S[c]);
      y = fmaf(S[c], input(op.q, key_column + c), y);
    }
    y = op.scale * norm_factor(op, warp_sum(qq)) * warp_sum(y);
    if (lane == 0) write(op.type, op.y, token * rows + row, y);
  }
}

}  // namespace

void run_generic(const GatedDeltaRule& op, const Context& context) {
  const int64_t rows = op.sequences.count * op.heads * op.value_dim;
  launch(delta_generic, ceil_div(rows, kWarps), 32 * kWarps, 0, context, op);
}

}  // namespace ssmrt::cuda::delta

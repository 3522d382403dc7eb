// Mamba-3's decode step.
//
// A block owns one head, and a thread 16 bytes of the state in each of eight channels. While those
// loads are in flight, every thread prepares one element of the keys or queries and one of the
// values. The state is read and written once, so memory bandwidth bounds the kernel.
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/scan/decode/decode.h"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/segments.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kMostRanks = 4, kMostHeadDim = 64, kMostState = 128, kThreads = 256;

struct alignas(16) Operands {
  float k[2][kMostRanks][kMostState];  // of the token before, and of this one
  float q[kMostRanks][kMostState];
  float v[2][kMostRanks][kMostHeadDim];    // times their weights in the new state
  float o[kMostRanks][kMostHeadDim];       // the output, which starts as the skip
  float factor[kMostRanks][kMostHeadDim];  // all that multiplies the output after the norm
};

template <class T>
class Mamba3Decode {
 public:
  __device__ __forceinline__ Mamba3Decode(const Mamba3Scan& op, Operands& operands, int sequence,
                                          int head)
      : op_(op),
        operands_(operands),
        sequence_(sequence),
        head_(head),
        token_(op.sequences.begin(sequence)),
        has_token_(op.sequences.length(sequence) > 0) {}

  __device__ __forceinline__ void run() {
    const int n = 4 * (threadIdx.x % 32), first = threadIdx.x / 32 * 8, d_state = op_.d_state;
    const int channels = n < d_state ? static_cast<int>(op_.head_dim) - first : 0;
    const int64_t at = (head_ * op_.head_dim + first) * d_state + n;
    const float* from = before(op_.state);
    float S[8][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (from && i < channels) load_floats(from + at + i * d_state, S[i]);
    }
    prepare();
    __syncthreads();
    store_small_states();
    update_state(S, first, n);
    float* to = after(op_.state) + at;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < channels) store_floats(to + i * d_state, S[i]);
    }
    __syncthreads();
    if (has_token_ && threadIdx.x < 32) write_output();
  }

 private:
  __device__ __forceinline__ const float* before(const State& pool) const {
    return pool.before(op_.sequences, sequence_);
  }
  __device__ __forceinline__ float* after(const State& pool) const {
    return pool.after(op_.sequences, sequence_);
  }
  __device__ __forceinline__ T input(const Rows& rows, int64_t column, bool wanted = true) const {
    return has_token_ && wanted ? rows.row<T>(token_)[column] : T{};
  }
  static __device__ __forceinline__ float stored(const float* floats, int64_t at, bool wanted,
                                                 float absent = 0) {
    return floats && wanted ? floats[at] : absent;
  }

  // This thread's element n of a key or a query, and its rank and channel of the values.
  static __device__ __forceinline__ bool makes_query() { return threadIdx.x >= kMostState; }
  static __device__ __forceinline__ int element() { return threadIdx.x % kMostState; }
  static __device__ __forceinline__ int rank() { return threadIdx.x / kMostHeadDim; }
  static __device__ __forceinline__ int channel() { return threadIdx.x % kMostHeadDim; }

  __device__ __forceinline__ void prepare() {
    const int n = element(), d_state = op_.d_state, ranks = op_.rank, heads = op_.heads;
    const bool second = op_.interleaved ? n % 2 : n >= d_state / 2;
    const int apart = op_.interleaved ? 1 : d_state / 2, partner = second ? n - apart : n + apart;
    pair_ = op_.interleaved ? n / 2 : second ? partner : n;
    const bool rotates = n < d_state && pair_ < op_.pairs;
    keeps_angle_ = rotates && !second && makes_query();

    const T dt = input(op_.dt, head_), A = input(op_.A, head_), trap = input(op_.trap, head_);
    const T raw_angle =
        input(op_.angles, (op_.angles_per_head ? head_ * op_.pairs : 0) + pair_, rotates);
    const Recurrence<Mamba3Scan> recurrence(op_, head_);
    const float skip = recurrence.skip(op_, head_, 0);
    angle_ = stored(before(op_.angle_state), head_ * op_.pairs + pair_, rotates);

    const bool valued = rank() < ranks && channel() < op_.head_dim;
    const int64_t column = head_ * op_.head_dim + channel();
    const int64_t factor = (head_ * op_.rank + rank()) * op_.head_dim + channel();
    const T x = input(op_.x, column, valued), z = input(op_.z, column, valued && op_.z.data);
    const float x_before = stored(before(op_.x_state), column, valued);
    const float mimo_x = stored(op_.mimo_x, factor, valued, 1);
    const float mimo_z = stored(op_.mimo_z, factor, valued, 1);
    const float mimo_o = stored(op_.mimo_o, factor, valued, 1);
    const float norm_weight = stored(op_.norm_weight, column, valued, 1);

    const Rows rows = makes_query() ? op_.C : op_.B;
    const float* bias = (makes_query() ? op_.C_bias : op_.B_bias) + head_ * op_.rank * d_state;
    const float* keys = makes_query() ? nullptr : before(op_.k_state);
    const int groups = op_.groups, group = head_ / (heads / groups);
    T raw[kMostRanks][2];
    float biases[kMostRanks][2], key_before[kMostRanks];
#pragma unroll
    for (int r = 0; r < kMostRanks; ++r) {
      if (r >= ranks) break;
      const int64_t start = int64_t{r * groups + group} * d_state;
      raw[r][0] = input(rows, start + n, n < d_state);
      raw[r][1] = input(rows, start + partner, rotates);
      biases[r][0] = stored(bias, r * d_state + n, n < d_state);
      biases[r][1] = stored(bias, r * d_state + partner, rotates);
      key_before[r] = stored(keys, int64_t{r * heads + head_} * d_state + n, n < d_state);
    }

    Coefficients step = recurrence.discretize({to_float(dt), to_float(A), to_float(trap)});
    if (!has_token_) step = {};
    decay_less_1_ = expm1f(step.log_decay);
    angle_ = wrap_angle(fmaf(kPi * tanhf(to_float(raw_angle)), step.delta, angle_));
    float sine, cosine;
    sincospif(angle_ * (1 / kPi), &sine, &cosine);
#pragma unroll
    for (int r = 0; r < kMostRanks; ++r) {
      if (r >= ranks) break;
      const float other = to_float(raw[r][1]) + biases[r][1];
      const float own =
          (to_float(raw[r][0]) + biases[r][0]) * cosine + (second ? other : -other) * sine;
      if (makes_query()) {
        operands_.q[r][n] = own;
      } else {
        operands_.k[0][r][n] = key_before[r];
        operands_.k[1][r][n] = has_token_ ? own : key_before[r];
      }
    }
    x_ = has_token_ ? to_float(x) : x_before;
    operands_.v[0][rank()][channel()] =
        expf(step.log_decay) * (step.delta - step.gamma) * mimo_x * x_before;
    operands_.v[1][rank()][channel()] = step.gamma * mimo_x * x_;
    operands_.o[rank()][channel()] = skip * mimo_x * x_;
    operands_.factor[rank()][channel()] =
        norm_weight * mimo_o * (op_.z.data ? silu(to_float(z) * mimo_z) : 1.0f);
  }

  __device__ __forceinline__ void store_small_states() const {
    if (keeps_angle_) after(op_.angle_state)[head_ * op_.pairs + pair_] = angle_;
    if (threadIdx.x < op_.head_dim) after(op_.x_state)[head_ * op_.head_dim + threadIdx.x] = x_;
    if (threadIdx.x >= op_.d_state) return;
    float* keys = after(op_.k_state) + threadIdx.x;
#pragma unroll 1
    for (int r = 0; r < op_.rank; ++r) {
      keys[(r * op_.heads + head_) * op_.d_state] = operands_.k[1][r][threadIdx.x];
    }
  }

  __device__ __forceinline__ void update_state(float (&S)[8][4], int first, int n) const {
    const int ranks = op_.rank;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      S[i / 4][i % 4] = fmaf(decay_less_1_, S[i / 4][i % 4], S[i / 4][i % 4]);
#pragma unroll 1
    for (int row = 0; row < 2 * ranks; ++row) {
      float k[4], v[8];
      load_floats(&operands_.k[row % 2][row / 2][n], k);
      load_floats(&operands_.v[row % 2][row / 2][first], v);
#pragma unroll
      for (int i = 0; i < 32; ++i) S[i / 4][i % 4] = fmaf(v[i / 4], k[i % 4], S[i / 4][i % 4]);
    }
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      float q[4], sums[8] = {};
      load_floats(&operands_.q[r][n], q);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i / 4] = fmaf(S[i / 4][i % 4], q[i % 4], sums[i / 4]);
      warp_reduce_scatter<1>(sums);
      const float sum = warp_sum(sums[0], 4);
      if (threadIdx.x % 4 == 0) operands_.o[r][first + threadIdx.x % 32 / 4] += sum;
    }
  }

  // The norm, the gate and the sum over ranks, by one warp with two channels in each lane.
  __device__ __forceinline__ void write_output() const {
    const int p = threadIdx.x, head_dim = op_.head_dim;
    float low = 0, high = 0;
#pragma unroll 1
    for (int r = 0; r < op_.rank; ++r) {
      const float a = operands_.o[r][p], b = operands_.o[r][p + 32];
      const float inverse =
          op_.norm_weight ? rsqrtf(warp_sum(a * a + b * b) / head_dim + op_.eps) : 1.0f;
      low = fmaf(a * inverse, operands_.factor[r][p], low);
      high = fmaf(b * inverse, operands_.factor[r][p + 32], high);
    }
    T* y = static_cast<T*>(op_.y) + (token_ * op_.heads + head_) * head_dim;
    if (p < head_dim) y[p] = from_float<T>(low);
    if (p + 32 < head_dim) y[p + 32] = from_float<T>(high);
  }

  const Mamba3Scan& op_;
  Operands& operands_;
  int sequence_, head_;
  int64_t token_;
  bool has_token_, keeps_angle_;
  int pair_;
  float decay_less_1_;
  float angle_, x_;  // this thread's elements of the new angle_state and x_state
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    mamba3_decode(const __grid_constant__ Mamba3Scan op) {
  __shared__ Operands operands;
  const unsigned heads = op.heads, sequence = blockIdx.x / heads;
  if (op.sequences.length(sequence) >= kShortestPrefill) return;
  Mamba3Decode<T>(op, operands, sequence, blockIdx.x % heads).run();
}

}  // namespace

std::optional<Declined> decode_declines(const Mamba3Scan& op) {
  if (op.head_dim > kMostHeadDim || op.d_state > kMostState || op.rank > kMostRanks ||
      op.sequences.count * op.heads > INT32_MAX / kMostRanks) {
    return Declined::kTooLarge;
  }
  if (op.d_state % 4) return Declined::kShape;
  if (!aligned(16, op.state.in, op.state.out)) return Declined::kAlignment;
  return std::nullopt;
}

void run_decode(const Mamba3Scan& op, const Context& context) {
  with_type(op.type, [&](auto type) {
    launch(mamba3_decode<decltype(type)>, op.sequences.count * op.heads, kThreads, 0, context, op);
  });
}

}  // namespace ssmrt::cuda

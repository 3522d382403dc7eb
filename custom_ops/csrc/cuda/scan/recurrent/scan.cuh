// The general scan: the recurrence itself, token by token in fp32, for any sizes and types.
//
// A block owns 32 channels of a head, or the whole head (see kBlockOwnsHead). It upcasts a chunk of
// tokens into a work area, and scans that once for each tile of the state. A thread holds 4
// channels x 8 elements of a tile in registers, with 16 threads across. FMA throughput bounds the
// kernel.
#pragma once

#include <algorithm>

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/scan/recurrent/plan.cuh"

namespace ssmrt::cuda {

template <class Op, class Stored>
class RecurrentScan {
 public:
  __device__ __forceinline__ RecurrentScan(const Op& op, const RecurrentPlan& plan, float* area,
                                           int64_t sequence, int head, int slice)
      : op_(op),
        plan_(plan),
        area_(op, plan, area),
        sequence_(sequence),
        head_(head),
        channel_(slice * plan.channels),
        channels_(min(plan.channels, static_cast<int>(op.head_dim) - channel_)) {}

  __device__ __forceinline__ void run() {
    const int64_t block = (head_ * op_.head_dim + channel_) * op_.d_state;
    const int64_t size = channels_ * op_.d_state;
    const Stored* before = op_.state.template before<Stored>(op_.sequences, sequence_);
    Stored* after = op_.state.template after<Stored>(op_.sequences, sequence_) + block;
    // Between chunks the state is in memory. It must stay in fp32, so only such a pool can hold it.
    const float* from = nullptr;
    float* to = area_.state;
    if constexpr (kInPool) {
      to = after;
      if (before) {
        from = before + block;
        for (int64_t i = 32 * threadIdx.x; i < size; i += 32 * kThreads) prefetch_to_l2(from + i);
      }
    } else if (before) {
      from = to;
      for (int64_t i = threadIdx.x; i < size; i += kThreads) to[i] = to_float(before[block + i]);
    }
    if constexpr (R::kTrapezoid) load_small_states();
    int64_t rest = op_.sequences.length(sequence_);
    first_ = token_at(op_, sequence_, 0);
    do {  // once even without tokens, to write the state
      tokens_ = min(rest, int64_t{plan_.chunk});
      stage();
      prefetch_inputs(rest);
      __syncthreads();
      if constexpr (R::kRotary) rotate();
      for (int p = 0; p < channels_; p += kThreads / 4) {
        for (int n = 0; n < op_.d_state; n += kRecurrentColumns) {
          scan_tile(p + threadIdx.x / 16 * 4, n + threadIdx.x % 16 * 4, from, to);
        }
      }
      __syncthreads();
      write_outputs();
      __syncthreads();
      if constexpr (R::kTrapezoid) keep_last_token();
      from = to;
      first_ = token(tokens_);
      rest -= tokens_;
    } while (rest > 0);
    if constexpr (R::kTrapezoid) store_small_states();
    if constexpr (!kInPool) {
      for (int64_t i = threadIdx.x; i < size; i += kThreads) after[i] = from_float<Stored>(to[i]);
    }
  }

 private:
  using R = Recurrence<Op>;
  static constexpr int kThreads = kRecurrentThreads<Op>;
  static constexpr bool kInPool = std::is_same_v<Stored, float>;

  // The token in place t of the chunk.
  __device__ __forceinline__ int64_t token(int t) const { return first_ + R::token_step(op_) * t; }

  // Copies `width` elements of each token, from `start` on, to fp32 rows that lie `pitch` apart and
  // are padded with zeros to `padded`. adjust(column) gives a column's scale and bias.
  template <int kAcross, class Adjust>
  __device__ __forceinline__ void upcast_rows(const Rows& rows, int64_t start, int width, float* to,
                                              int pitch, int padded, Adjust adjust) const {
    constexpr int kDown = kThreads / kAcross, kBatch = kAcross == kThreads ? 16 : 8;
    for (int column = threadIdx.x % kAcross; column < padded; column += kAcross) {
      const float2 by = column < width ? adjust(column) : make_float2(0, 0);
#pragma unroll 1
      for (int t = threadIdx.x / kAcross; t < tokens_; t += kDown * kBatch) {
        float values[kBatch] = {};
        if (column < width) {
          with_type(op_.type, [&](auto type) {
            const auto* from = rows.row<decltype(type)>(first_) + start + column;
            const int64_t stride = R::token_step(op_) * rows.stride;
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              values[i] = to_float(from[min(t + kDown * i, tokens_ - 1) * stride]);
            }
          });
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (t + kDown * i < tokens_) {
            to[(t + kDown * i) * pitch + column] = fmaf(values[i], by.x, by.y);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void stage() {
    const int rank = R::rank(op_), columns = plan_.columns, channels = plan_.channels;
    const int64_t x_start = head_ * op_.head_dim + channel_;
    const auto as_is = [](int) { return make_float2(1, 0); };
    if (const int t = threadIdx.x; t < tokens_) {
      const Coefficients step = coefficients(
          R(op_, head_), [&](int g) { return read(op_.type, R::gate(op_, g), token(t), head_); });
      area_.steps[t] =
          make_float4(expm1f(step.log_decay), step.gamma, step.delta - step.gamma, step.delta);
    }
#pragma unroll 1
    for (int i = 0; i < 2 * rank; ++i) {
      const int r = i / 2;
      const bool query = i % 2;
      upcast_rows<128>(
          query ? op_.C : op_.B, (r * op_.groups + group()) * op_.d_state, op_.d_state,
          (query ? area_.q : area_.k + rank * columns) + r * columns, rank * columns, columns,
          [&](int n) {
            float bias = 0;
            if constexpr (R::kRotary) {
              bias = (query ? op_.C_bias : op_.B_bias)[(head_ * rank + r) * op_.d_state + n];
            }
            return make_float2(1, bias);
          });
    }
#pragma unroll 1
    for (int r = 0; r < rank + (op_.z.data != nullptr); ++r) {
      const bool gate = r == rank;
      upcast_rows<32>(gate ? op_.z : op_.x, x_start, channels_,
                      gate ? area_.z : area_.v + (rank + r) * channels,
                      (gate ? 1 : rank) * channels, channels, [&](int p) {
                        if constexpr (R::kMimo) {
                          if (!gate)
                            return make_float2(mimo_factor(op_, op_.mimo_x, head_, r, p), 0);
                        }
                        return as_is(p);
                      });
    }
    if constexpr (R::kRotary) {
      upcast_rows<32>(op_.angles, op_.angles_per_head ? head_ * op_.pairs : 0, op_.pairs,
                      area_.angles + op_.pairs, op_.pairs, op_.pairs, as_is);
    }
  }

  // Prefetches the next chunk to L2, with a lane for each token and a warp for each cache line.
  __device__ __forceinline__ void prefetch_inputs(int64_t rest) const {
    const int place = tokens_ + threadIdx.x % 32;
    const int64_t next = token(place), size = size_of(op_.type);
    if (place >= rest || place >= 2 * tokens_) return;
    const auto prefetch = [&](const Rows& rows, int64_t start, int64_t width) {
      const char* row = static_cast<const char*>(rows.data) + (next * rows.stride + start) * size;
#pragma unroll 1
      for (int64_t at = threadIdx.x / 32 * 128; rows.data && at < width * size;
           at += 4 * kThreads) {
        prefetch_to_l2(row + at);
      }
    };
    prefetch(op_.x, head_ * op_.head_dim + channel_, channels_);
    prefetch(op_.z, head_ * op_.head_dim + channel_, channels_);
    prefetch(op_.dt, head_, 1);
    prefetch(op_.B, group() * op_.d_state, op_.d_state);
    prefetch(op_.C, group() * op_.d_state, op_.d_state);
  }

  __device__ __forceinline__ int group() const {
    return head_ / (static_cast<int>(op_.heads) / static_cast<int>(op_.groups));
  }

  __device__ __forceinline__ void rotate() {
    const int pairs = op_.pairs, rank = op_.rank;
    for (int j = threadIdx.x; j < pairs; j += kThreads) {
      float angle = area_.angles[j];
#pragma unroll 1
      for (int t = 0; t < tokens_; ++t) {
        float& raw = area_.angles[(t + 1) * pairs + j];
        raw = angle = wrap_angle(fmaf(kPi * tanhf(raw), area_.steps[t].w, angle));
      }
      area_.angles[j] = angle;
    }
    __syncthreads();
    for (int t = threadIdx.x / 32; t < tokens_; t += kThreads / 32) {
      for (int j = threadIdx.x % 32; j < pairs; j += 32) {
        float sine, cosine;
        sincospif(area_.angles[(t + 1) * pairs + j] * (1 / kPi), &sine, &cosine);
        const int partner = op_.interleaved ? 1 : op_.d_state / 2;
#pragma unroll 1
        for (int i = 0; i < 2 * rank; ++i) {
          float* u = (i % 2 ? area_.q : area_.k + rank * plan_.columns) +
                     (t * rank + i / 2) * plan_.columns + (op_.interleaved ? 2 * j : j);
          const float a = u[0], b = u[partner];
          u[0] = a * cosine - b * sine;
          u[partner] = a * sine + b * cosine;
        }
      }
    }
    __syncthreads();
  }

  // For the part of each S[i][half] that exists, calls vectors(address, all four) or
  // scalars(address, one).
  template <class Float, class Vectors, class Scalars>
  __device__ __forceinline__ void each_in_tile(Float* state, int p, int n, float (&S)[4][2][4],
                                               Vectors vectors, Scalars scalars) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = n + 64 * (i % 2);
      const int left = p + i / 2 < channels_ ? static_cast<int>(op_.d_state) - column : 0;
      Float* at = state + (p + i / 2) * op_.d_state + column;
      if (plan_.vectors) {
        if (left > 0) vectors(at, S[i / 2][i % 2]);
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (e < left) scalars(at + e, S[i / 2][i % 2][e]);
        }
      }
    }
  }

  // Scans the chunk for channels p to p + 3, at elements n to n + 3 and n + 64 to n + 67.
  __device__ __forceinline__ void scan_tile(int p, int n, const float* from, float* to) const {
    const int rank = R::rank(op_), columns = plan_.columns, channels = plan_.channels;
    const float* __restrict__ k = area_.k + n;
    const float* __restrict__ q = area_.q + n;
    const float* __restrict__ v = area_.v + p;
    float* __restrict__ o = area_.o + p + threadIdx.x % 16 / 4;
    float S[4][2][4] = {};
    if (from) {
      each_in_tile(
          from, p, n, S, [](const float* at, float (&s)[4]) { load_floats(at, s); },
          [](const float* at, float& s) { s = *at; });
    }
    const auto add_token = [&](int t, float weight) {
      for (int r = 0; r < rank; ++r) {
        const int row = t * rank + r;
        float key[2][4], value[4];
        load_floats(k + row * columns, key[0]);
        load_floats(k + row * columns + 64, key[1]);
        load_floats(v + row * channels, value);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          float& s = S[i / 8][i / 4 % 2][i % 4];
          s = fmaf(weight * value[i / 8], key[i / 4 % 2][i % 4], s);
        }
      }
    };
#pragma unroll(R::kMimo ? 1 : 4)
    for (int t = 0; t < tokens_; ++t) {
      const float4 step = area_.steps[t];
      if constexpr (R::kTrapezoid) add_token(t, step.z);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& s = S[i / 8][i / 4 % 2][i % 4];
        s = fmaf(step.x, s, s);
      }
      add_token(t + 1, step.y);
      for (int r = 0; r < rank; ++r) {
        const int row = t * rank + r;
        float query[2][4], sums[4] = {};
        load_floats(q + row * columns, query[0]);
        load_floats(q + row * columns + 64, query[1]);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          sums[i / 8] = fmaf(S[i / 8][i / 4 % 2][i % 4], query[i / 4 % 2][i % 4], sums[i / 8]);
        }
        warp_reduce_scatter<1, 8>(sums);
        const float sum = warp_sum(sums[0], 4);
        if (threadIdx.x % 4 == 0) {
          o[row * channels] = n < kRecurrentColumns ? sum : sum + o[row * channels];
        }
      }
    }
    each_in_tile(
        to, p, n, S, [](float* at, float (&s)[4]) { store_floats(at, s); },
        [](float* at, float& s) { *at = s; });
  }

  // The skip, the norm, the gate and the sum over ranks, with a warp for each token.
  __device__ __forceinline__ void write_outputs() const {
    const int rank = R::rank(op_), channels = plan_.channels;
    for (int t = threadIdx.x / 32; t < tokens_; t += kThreads / 32) {
      float* sums = area_.o + t * rank * channels;
#pragma unroll 1
      for (int r = 0; r < rank; ++r) {
        const auto output = [&](int p) {
          return fmaf(R::skip(op_, head_, channel_ + p),
                      area_.v[((t + 1) * rank + r) * channels + p], sums[r * channels + p]);
        };
        float inverse = 0;
        if constexpr (R::kHeadNorm) {
          if (op_.norm_weight) {
            for (int p = threadIdx.x % 32; p < channels_; p += 32) inverse += output(p) * output(p);
            inverse = rsqrtf(warp_sum(inverse) / channels_ + op_.eps);
          }
        }
#pragma unroll 1
        for (int p = threadIdx.x % 32; p < channels_; p += 32) {
          float y = output(p), z = op_.z.data ? area_.z[t * channels + p] : 0;
          if constexpr (R::kHeadNorm) {
            if (op_.norm_weight) y *= inverse * op_.norm_weight[head_ * op_.head_dim + p];
          }
          if constexpr (R::kMimo) {
            y *= mimo_factor(op_, op_.mimo_o, head_, r, p);
            z *= mimo_factor(op_, op_.mimo_z, head_, r, p);
          }
          if (op_.z.data) y *= silu(z);
          if (r > 0) y += sums[p];
          if (r + 1 < rank) {
            sums[p] = y;
          } else {
            write(op_.type, op_.y, (token(t) * op_.heads + head_) * op_.head_dim + channel_ + p, y);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void load_small_states() {
    const float* angle = op_.angle_state.before(op_.sequences, sequence_);
    const float* k = op_.k_state.before(op_.sequences, sequence_);
    const float* x = op_.x_state.before(op_.sequences, sequence_);
    for (int j = threadIdx.x; j < op_.pairs; j += kThreads) {
      area_.angles[j] = angle ? angle[head_ * op_.pairs + j] : 0;
    }
#pragma unroll 1
    for (int r = 0; r < op_.rank; ++r) {
      for (int n = threadIdx.x; n < plan_.columns; n += kThreads) {
        area_.k[r * plan_.columns + n] =
            k && n < op_.d_state ? k[(r * op_.heads + head_) * op_.d_state + n] : 0;
      }
      for (int p = threadIdx.x; p < plan_.channels; p += kThreads) {
        area_.v[r * plan_.channels + p] =
            x && p < channels_
                ? x[head_ * op_.head_dim + p] * mimo_factor(op_, op_.mimo_x, head_, r, p)
                : 0;
      }
    }
  }

  __device__ __forceinline__ void keep_last_token() {
    const int keys = op_.rank * plan_.columns, values = op_.rank * plan_.channels;
    for (int i = threadIdx.x; i < keys; i += kThreads) area_.k[i] = area_.k[tokens_ * keys + i];
    for (int i = threadIdx.x; i < values; i += kThreads) area_.v[i] = area_.v[tokens_ * values + i];
    __syncthreads();
  }

  __device__ __forceinline__ void store_small_states() const {
    float* angle = op_.angle_state.after(op_.sequences, sequence_) + head_ * op_.pairs;
    float* k = op_.k_state.after(op_.sequences, sequence_);
    float* x = op_.x_state.after(op_.sequences, sequence_);
    const float* x_before = op_.x_state.before(op_.sequences, sequence_);
    for (int j = threadIdx.x; j < op_.pairs; j += kThreads) angle[j] = area_.angles[j];
#pragma unroll 1
    for (int r = 0; r < op_.rank; ++r) {
      for (int n = threadIdx.x; n < op_.d_state; n += kThreads) {
        k[(r * op_.heads + head_) * op_.d_state + n] = area_.k[r * plan_.columns + n];
      }
    }
    for (int p = threadIdx.x; p < channels_; p += kThreads) {
      const int64_t at = head_ * op_.head_dim + p;
      x[at] = tokens_ ? read(op_.type, op_.x, first_ - 1, at) : x_before ? x_before[at] : 0;
    }
  }

  const Op& op_;
  const RecurrentPlan& plan_;
  WorkArea area_;
  int64_t sequence_;
  int64_t first_;  // the chunk's first token
  int head_, channel_, channels_, tokens_;
};

template <class Op, class Stored>
__global__ void __launch_bounds__(kRecurrentThreads<Op>, 512 / kRecurrentThreads<Op>)
    recurrent_scan(const __grid_constant__ Op op, const __grid_constant__ RecurrentPlan plan) {
  float* area = plan.areas ? plan.areas + blockIdx.x * plan.floats
                           : reinterpret_cast<float*>(shared_memory());
  const int width = op.heads * plan.slices;
  for (int64_t job = blockIdx.x; job < op.sequences.count * width; job += gridDim.x) {
    const int64_t sequence = job / width, length = op.sequences.length(sequence);
    const int column = job - sequence * width;
    if (length < plan.shortest || length > plan.longest) continue;
    RecurrentScan<Op, Stored>(op, plan, area, sequence, column / plan.slices, column % plan.slices)
        .run();
    __syncthreads();
  }
}

// Scans the sequences whose lengths lie from `shortest` to `longest`.
template <class Op>
void run_recurrent_scan(const Op& op, int64_t shortest, int64_t longest, const Context& context) {
  const int64_t room = context.device().shared_memory / sizeof(float);
  RecurrentPlan plan = plan_recurrence(op, shortest, longest, room);
  int64_t blocks = std::min<int64_t>(op.sequences.count * op.heads * plan.slices, INT32_MAX);
  if (plan.floats > room) {
    blocks = std::min<int64_t>(blocks, context.device().sm_count);
    plan.areas = context.scratch<float>(blocks * plan.floats);
  }
  with_state_type(op, [&](auto stored) {
    launch(recurrent_scan<Op, decltype(stored)>, blocks, kRecurrentThreads<Op>,
           plan.areas ? 0 : plan.floats * sizeof(float), context, op, plan);
  });
}

template <class Op>
void run_recurrent_scan(const Op& op, const Context& context) {
  run_recurrent_scan(op, 0, op.sequences.max_length, context);
}

}  // namespace ssmrt::cuda

// A step of one token on a ring, for Mamba-2, the gated delta rule and Mamba-3 SISO. Each kernel
// prepares its recurrence's terms for a RowStream. The entries are those of tokens.cu and
// mamba3.cu.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/delta/gates.cuh"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/replay/kernels.h"
#include "cuda/scan/replay/row_stream.cuh"

namespace ssmrt::cuda::replay {
namespace {

// Two warps, so that a block holds a whole head of Mamba-3.
constexpr int kThreads = 32 * kStreamWarps, kBlockRows = kStreamWarps * kStreamRows,
              kBlocksPerSm = 12;

struct Plan {
  FastDivmod slices, heads, heads_per_group;  // blockIdx.x counts (sequence, head, slice)
  int rows, width;                            // of a head's state
  bool is_one_wave;
};

// What a warp works on.
template <class Stored, int kVectors>
struct Job {
  using Stream = RowStream<Stored, kVectors>;

  __device__ __forceinline__ Job(const Ring& own, const Plan& sizes) : ring(own), plan(sizes) {
    // With more waves, the next kernel's blocks would take the SMs that our last blocks need.
    if (plan.is_one_wave) pdl_launch_dependents();
    int sequence = blockIdx.x;
    first_row = plan.slices.divmod(sequence) * kBlockRows + warp_of_block() * kStreamRows;
    group = head = plan.heads.divmod(sequence);
    is_first_of_group = plan.heads_per_group.divmod(group) == 0 && first_row == 0;
    row = min(first_row + Stream::own_row(), plan.rows - 1);
    cursor = cursor_of(ring, sequence);
  }

  __device__ __forceinline__ bool has_work() const {
    return cursor.length > 0 && first_row < plan.rows;
  }
  __device__ __forceinline__ bool owns_row() const { return first_row + Stream::own_row() == row; }
  __device__ __forceinline__ int column() const { return head * plan.rows + row; }
  // On an H200, looking ahead saves one wave 12%, and costs three waves as much.
  __device__ __forceinline__ Stream stream(const State& state) const {
    return {state,
            cursor,
            head * plan.rows + first_row,
            min(plan.rows - first_row, kStreamRows),
            plan.width,
            plan.is_one_wave};
  }

  __device__ __forceinline__ Entries keys(int part) const {
    return {ring, cursor, ring.keys, part};
  }
  __device__ __forceinline__ Entries gates() const { return {ring, cursor, ring.gates, head}; }
  __device__ __forceinline__ Entries values() const {
    return {ring, cursor, ring.values, head, row};
  }

  // Loads the own row's values, and starts the keys on their way.
  __device__ __forceinline__ void load_entries(const Entries& keys, float* to) const {
    const int lane = threadIdx.x % 32;
    const Entries from = values();
#pragma unroll
    for (int i = 0; i < kRingTokens; ++i) to[i] = i < cursor.held ? *from[i] : 0;
#pragma unroll
    for (int v = 0, at = lane % 4 * 32; v < kVectors; ++v, at += 128) {
      if (lane / 4 < cursor.held && at < plan.width) prefetch_to_l2(keys[lane / 4] + at);
    }
  }
  // Gate number `which` of entry `lane`, or 0.
  __device__ __forceinline__ float load_gates(int which) const {
    return threadIdx.x % 32 < cursor.held ? gates()[threadIdx.x % 32][which] : 0;
  }

  __device__ __forceinline__ void remember(const Columns<kVectors>& new_key, float new_value,
                                           float decay_less_1) const {
    if (!cursor.keeps(0)) return;
    if (is_first_of_group) new_key.store(keys(group)[cursor.held], plan.width);
    if (owns_row()) *values()[cursor.held] = new_value;
    if (first_row == 0 && threadIdx.x == 0) *gates()[cursor.held] = decay_less_1;
  }

  template <class Op>
  __device__ __forceinline__ void write_output(const Op& op, float y) const {
    if (owns_row()) write(op.type, op.y, cursor.token * op.heads * plan.rows + column(), y);
  }

  const Ring& ring;
  const Plan& plan;
  RingCursor cursor;
  int head, group, first_row, row;  // lanes past the last row repeat it
  bool is_first_of_group;
};

// Decays each value by the entries after it and by `newest`. Returns the decay of them all.
__device__ __forceinline__ float decay_values(float* values, float gates, float newest) {
#pragma unroll
  for (int i = kRingTokens - 1; i >= 0; --i) {
    values[i] = fmaf(newest, values[i], values[i]);
    newest = compose(newest, __shfl_sync(kFullMask, gates, i));
  }
  return newest;
}

template <class Stored, int kVectors>
__global__ void __launch_bounds__(kThreads, kVectors == 1 ? kBlocksPerSm : 8)
    ssd_replay_step(const __grid_constant__ Replay<SsdScan> problem,
                    const __grid_constant__ Plan plan) {
  const SsdScan& op = problem.op;
  const Job<Stored, kVectors> job(problem.ring, plan);
  if (!job.has_work()) return pdl_wait();
  const auto stream = job.stream(op.state);
  float values[kRingTokens], x, z, dt;
  const Entries keys = job.keys(job.group);
  job.load_entries(keys, values);
  const float gates = job.load_gates(0);
  const Recurrence<SsdScan> recurrence(op, job.head);
  const float skip = recurrence.skip(op, job.head, job.row);
  pdl_wait();
  pdl_launch_dependents();

  Columns<kVectors> B, C[1];
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const int token = job.cursor.token;
    const T stored[] = {op.x.row<T>(token)[job.column()], op.dt.row<T>(token)[job.head],
                        op.z.data ? op.z.row<T>(token)[job.column()] : T{}};
    B.load(op.B.row<T>(token) + job.group * plan.width, plan.width);
    C[0].load(op.C.row<T>(token) + job.group * plan.width, plan.width);
    x = to_float(stored[0]), dt = to_float(stored[1]), z = to_float(stored[2]);
  });
  const Coefficients step = recurrence.discretize({dt});
  const float decay_less_1 = exp2_minus_one(kLog2E * step.log_decay), u = step.delta * x;
  job.remember(B, u, decay_less_1);
  const float own = fmaf(u, warp_sum(B.times(C[0])), skip * x), factor = op.z.data ? silu(z) : 1.0f;
  float read[1] = {};
  stream.run(
      C, decay_values(values, gates, decay_less_1), values, job.cursor.held,
      [&](int i) { return keys[i]; }, B, [&](const auto&) { return u; }, read);
  job.write_output(op, (read[0] + own) * factor);
}

template <int kVectors>
__global__ void __launch_bounds__(kThreads, kVectors == 1 ? kBlocksPerSm : 8)
    delta_replay_step(const __grid_constant__ Replay<GatedDeltaRule> problem,
                      const __grid_constant__ Plan plan) {
  const GatedDeltaRule& op = problem.op;
  const Job<float, kVectors> job(problem.ring, plan);
  if (!job.has_work()) return pdl_wait();
  const auto stream = job.stream(op.state);
  float values[kRingTokens], v, g, beta;
  const Entries keys = job.keys(job.group);
  job.load_entries(keys, values);
  const float gates = job.load_gates(0);
  const delta::Gate gate(op, job.head, job.head);
  pdl_wait();
  pdl_launch_dependents();

  Columns<kVectors> operands[2], &q = operands[0], &k = operands[1];
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const int token = job.cursor.token;
    const T stored[] = {op.v.row<T>(token)[job.column()], op.g.row<T>(token)[job.head],
                        op.beta.row<T>(token)[job.head]};
    q.load(op.q.row<T>(token) + job.group * plan.width, plan.width);
    k.load(op.k.row<T>(token) + job.group * plan.width, plan.width);
    v = to_float(stored[0]), g = to_float(stored[1]), beta = to_float(stored[2]);
  });
  q.scale(op.scale * delta::norm_factor(op, warp_sum(q.times(q))));
  k.scale(delta::norm_factor(op, warp_sum(k.times(k))));
  beta = delta::beta_of(op, beta);
  const float decay_less_1 = exp2_minus_one(gate.log2_decay(g));
  const auto corrected = [&](const float (&products)[2]) { return beta * (v - products[1]); };
  float read[2] = {};
  stream.run(
      operands, decay_values(values, gates, decay_less_1), values, job.cursor.held,
      [&](int i) { return keys[i]; }, k, corrected, read);
  job.remember(k, corrected(read), decay_less_1);
  job.write_output(op, fmaf(corrected(read), warp_sum(q.times(k)), read[0]));
}

// A lane's four columns are two pairs. Term 0 is the checkpoint's last token. Each term has its own
// weight and the one with which the next token adds it again.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mamba3_replay_step(const __grid_constant__ Replay<Mamba3Scan> problem,
                       const __grid_constant__ Plan plan) {
  const Mamba3Scan& op = problem.op;
  const Job<float, 1> job(problem.ring, plan);
  const RingCursor& cursor = job.cursor;
  if (cursor.length == 0) return pdl_wait();
  const auto stream = job.stream(op.state);
  const int head = job.head, held = cursor.held, lane = threadIdx.x % 32, pairs = op.pairs;
  float values[1 + kRingTokens], angles[2], rates[2], x, z, scalars[3];
  values[0] = cursor.is_fresh ? 0 : cursor.before(op.x_state)[job.column()];
  const Entries keys = job.keys(head);
  job.load_entries(keys, values + 1);
  const float decays = job.load_gates(0), owns = job.load_gates(1), carries = job.load_gates(2);
  const float* const last_key = static_cast<const float*>(op.k_state.in) +
                                cursor.slot * op.k_state.row_size + head * plan.width;
  const float* const last_angles =
      held ? job.gates()[held - 1] + kMamba3Angles : cursor.before(op.angle_state) + head * pairs;
  if (32 * lane < plan.width) prefetch_to_l2(last_key + 32 * lane);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    angles[i] = !cursor.is_fresh && 2 * lane + i < pairs ? last_angles[2 * lane + i] : 0;
  Columns<1> k, q[1];
  k.load(op.B_bias + head * plan.width, plan.width);
  q[0].load(op.C_bias + head * plan.width, plan.width);
  const Recurrence<Mamba3Scan> recurrence(op, head);
  const float skip = recurrence.skip(op, head, 0);
  pdl_wait();
  pdl_launch_dependents();

  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const auto input = [&](const Rows& rows, int column, bool exists = true) {
      return exists ? rows.row<T>(cursor.token)[column] : T{};
    };
    const int pair = (op.angles_per_head ? head * pairs : 0) + 2 * lane;
    const T stored[] = {input(op.dt, head),
                        input(op.A, head),
                        input(op.trap, head),
                        input(op.x, job.column()),
                        input(op.z, job.column(), op.z.data),
                        input(op.angles, pair, 2 * lane < pairs),
                        input(op.angles, pair + 1, 2 * lane + 1 < pairs)};
    Columns<1> B, C;
    B.load(op.B.row<T>(cursor.token) + job.group * plan.width, plan.width);
    C.load(op.C.row<T>(cursor.token) + job.group * plan.width, plan.width);
    k.add(1, B), q[0].add(1, C);
    for (int i = 0; i < 3; ++i) scalars[i] = to_float(stored[i]);
    x = to_float(stored[3]), z = to_float(stored[4]);
    rates[0] = to_float(stored[5]), rates[1] = to_float(stored[6]);
  });
  const Coefficients step = recurrence.discretize(scalars);
  const float decay_less_1 = expm1f(step.log_decay), carry = step.delta - step.gamma;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    angles[i] = wrap_angle(fmaf(kPi * tanhf(rates[i]), step.delta, angles[i]));
    float sine, cosine;
    sincospif(angles[i] * (1 / kPi), &sine, &cosine);
    const auto rotate = [&](float* u) {
      const float a = u[0], b = u[1];
      u[0] = a * cosine - b * sine, u[1] = b * cosine + a * sine;
    };
    rotate(&k.at[0][2 * i]), rotate(&q[0].at[0][2 * i]);
  }
  const float next_carries = lane == held ? carry : carries;
  const float weights = owns + __shfl_down_sync(kFullMask, next_carries, 1);
#pragma unroll
  for (int i = 0; i < kRingTokens; ++i) values[1 + i] *= __shfl_sync(kFullMask, weights, i);
  const float total = decay_values(values + 1, decays, decay_less_1), u = step.gamma * x;
  values[0] = fmaf(total, values[0], values[0]) * __shfl_sync(kFullMask, next_carries, 0);
  const float own = fmaf(u, warp_sum(k.times(q[0])), skip * x), factor = op.z.data ? silu(z) : 1.0f;

  float read[1] = {};
  stream.run(
      q, total, values, cursor.is_fresh ? 0 : 1 + held,
      [&](int i) { return i ? keys[i - 1] : last_key; }, k, [&](const auto&) { return u; }, read);
  job.write_output(op, (read[0] + own) * factor);

  const bool keeps = cursor.keeps(0);
  if (!keeps) __syncthreads();  // both warps have read the small states
  if (job.owns_row()) (keeps ? *job.values()[held] : cursor.after(op.x_state)[job.column()]) = x;
  if (job.first_row > 0) return;
  k.store(keeps ? keys[held] : cursor.after(op.k_state) + head * plan.width, plan.width);
  float* const new_angles =
      keeps ? job.gates()[held] + kMamba3Angles : cursor.after(op.angle_state) + head * pairs;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (2 * lane + i < pairs) new_angles[2 * lane + i] = angles[i];
  }
  const float gates[kMamba3Angles] = {decay_less_1, step.gamma, carry, step.delta};
#pragma unroll
  for (int i = 0; i < kMamba3Angles; ++i) {
    if (keeps && lane == i) job.gates()[held][i] = gates[i];
  }
}

// `keys` are the op's inputs of the state's width.
template <class Op, class... Keys>
std::optional<Declined> sizes_decline(const Replay<Op>& problem, int64_t rows,
                                      const Keys&... keys) {
  if (problem.ring.max_length != 1 || problem.ring.precedes_prefill) return Declined::kTooLarge;
  if (rows % kBatchRows) return Declined::kShape;
  if (!rows_aligned(4 * size_of(problem.op.type), problem.op.type, keys...))
    return Declined::kAlignment;
  return std::nullopt;
}

template <class Op>
void launch_step(void (*kernel)(Replay<Op>, Plan), const Replay<Op>& problem, int groups, int rows,
                 int width, const Context& context) {
  const int heads = problem.op.heads, slices = ceil_div(rows, kBlockRows);
  const int64_t blocks = int64_t{problem.ring.count} * heads * slices;
  const Plan plan{FastDivmod(slices),
                  FastDivmod(heads),
                  FastDivmod(heads / groups),
                  rows,
                  width,
                  blocks <= kBlocksPerSm * context.device().sm_count};
  launch_pdl(kernel, blocks, kThreads, 0, context, problem, plan);
}

}  // namespace

std::optional<Declined> step_declines(const Replay<SsdScan>& problem, const Context&) {
  return sizes_decline(problem, problem.op.head_dim, problem.op.B, problem.op.C);
}

std::optional<Declined> step_declines(const Replay<GatedDeltaRule>& problem, const Context&) {
  if (problem.op.g_per_channel) return Declined::kOption;
  return sizes_decline(problem, problem.op.value_dim, problem.op.q, problem.op.k);
}

std::optional<Declined> step_declines(const Replay<Mamba3Scan>& problem, const Context&) {
  const Mamba3Scan& op = problem.op;
  if (op.rank > 1 || !op.interleaved || op.norm_weight || op.mimo_x || op.mimo_z || op.mimo_o) {
    return Declined::kOption;
  }
  if (!aligned(16, op.B_bias, op.C_bias)) return Declined::kAlignment;
  return sizes_decline(problem, op.head_dim, op.B, op.C);
}

void run_step(const Replay<SsdScan>& problem, const Context& context) {
  const SsdScan& op = problem.op;
  constexpr decltype(&ssd_replay_step<float, 1>) kKernels[2][2] = {
      {ssd_replay_step<float, 1>, ssd_replay_step<float, 2>},
      {ssd_replay_step<__nv_bfloat16, 1>, ssd_replay_step<__nv_bfloat16, 2>}};
  launch_step(kKernels[op.state.type != DType::kFloat32][op.d_state > 128], problem, op.groups,
              op.head_dim, op.d_state, context);
}

void run_step(const Replay<GatedDeltaRule>& problem, const Context& context) {
  const GatedDeltaRule& op = problem.op;
  launch_step(op.key_dim > 128 ? delta_replay_step<2> : delta_replay_step<1>, problem, op.key_heads,
              op.value_dim, op.key_dim, context);
}

void run_step(const Replay<Mamba3Scan>& problem, const Context& context) {
  const Mamba3Scan& op = problem.op;
  launch_step(mamba3_replay_step, problem, op.groups, op.head_dim, op.d_state, context);
}

}  // namespace ssmrt::cuda::replay

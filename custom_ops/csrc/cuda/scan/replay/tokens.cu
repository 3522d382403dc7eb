// Mamba-2 and the gated delta rule on a ring. Both add one outer product to the state for a token.
//
// A block owns up to 64 rows of one head, in registers. While their loads are in flight, its warps
// stage the ring's entries and the new tokens in shared memory. It then takes the entries in order,
// as plain steps would. The rate of instructions bounds a large batch. Latency bounds a small one,
// which therefore gets one row for each thread.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/delta/gates.cuh"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/replay/kernels.h"
#include "cuda/scan/replay/state_tile.cuh"

namespace ssmrt::cuda::replay {
namespace {

struct Plan {
  FastDivmod slices, heads, heads_per_group;  // blockIdx.x counts (sequence, head, slice)
  int block_rows, rows, width;                // the last two are the sizes of a head's state
  bool is_one_wave;
};

// What a block works on.
struct Job {
  RingCursor cursor;
  int head, group, first_row, rows;
  int column;  // of its first row, among a token's values
  bool is_first_of_group;
};

// The block's rows, as whole warps.
template <class Tile>
constexpr int kRowRoom = Tile::kBlockRows < 32 ? 32 : Tile::kBlockRows;

// A warp's share of a row of inputs, as stored. Elements past the end are zeros.
template <class T, int kCount>
struct WarpRow {
  __device__ __forceinline__ WarpRow(const Rows& rows, int token, int64_t column, int count) {
    const T* from = rows.row<T>(token) + column;
    each([&](int i, int at) { stored[i] = rows.data && at < count ? from[at] : T{}; });
  }
  __device__ __forceinline__ float operator[](int i) const { return to_float(stored[i]); }

  template <class Visit>
  static __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount / 32; ++i) visit(i, 32 * i + threadIdx.x % 32);
  }

  T stored[kCount / 32];
};

// An entry has B as its key, x times the time step as its value, and the decay less one.
template <class StateTileType>
struct Ssd {
  using Op = SsdScan;
  using Tile = StateTileType;

  struct alignas(16) Entry {
    float key[Tile::kColumns], value[kRowRoom<Tile>], gate[1];
  };
  struct Token {
    float query[Tile::kColumns], skip[kRowRoom<Tile>], factor[kRowRoom<Tile>];
  };

  __device__ __forceinline__ Ssd(const SsdScan& scan, const Job& job)
      : op(scan), recurrence(scan, job.head), skip(recurrence.skip(scan, job.head, 0)) {}

  __device__ __forceinline__ void fetch_gate(Entry& entry, const float* gate) const {
    fetch_floats<1>(entry.gate, gate, 1);
  }
  __device__ __forceinline__ void decay(Tile& tile, const Entry& entry) const {
    tile.decay(entry.gate[0]);
  }

  template <class T>
  __device__ __forceinline__ void stage(const Job& job, int token, Entry& entry, Token& own) const {
    const int width = op.d_state;
    const WarpRow<T, Tile::kColumns> B(op.B, token, job.group * width, width);
    const WarpRow<T, Tile::kColumns> C(op.C, token, job.group * width, width);
    const WarpRow<T, kRowRoom<Tile>> x(op.x, token, job.column, job.rows);
    const WarpRow<T, kRowRoom<Tile>> z(op.z, token, job.column, job.rows);
    const Coefficients step = recurrence.discretize({to_float(op.dt.row<T>(token)[job.head])});
    entry.gate[0] = exp2_minus_one(kLog2E * step.log_decay);
    B.each([&](int i, int at) { entry.key[at] = B[i], own.query[at] = C[i]; });
    x.each([&](int i, int at) {
      entry.value[at] = step.delta * x[i];
      own.skip[at] = x[i] * (op.D_per_channel && at < job.rows ? op.D[job.column + at] : skip);
      own.factor[at] = op.z.data ? silu(z[i]) : 1.0f;
    });
  }

  // Advances the state by a new token. Returns the output of the thread's own row, and its value.
  __device__ __forceinline__ float2 advance(Tile& tile, const Entry& entry,
                                            const Token& own) const {
    const int row = tile.own_row();
    float values[Tile::kRows];
    load_floats(entry.value + tile.first_row(), values);
    decay(tile, entry);
    tile.add(values, entry.key);
    return {(tile.read(own.query) + own.skip[row]) * own.factor[row], entry.value[row]};
  }

  const SsdScan& op;
  const Recurrence<SsdScan> recurrence;
  const float skip;
};

// An entry has the normalised key, the corrected value, and the decay less one of the head or of
// each channel.
template <class StateTileType>
struct Delta {
  using Op = GatedDeltaRule;
  using Tile = StateTileType;

  struct Entry {
    float key[Tile::kColumns], value[kRowRoom<Tile>], gate[Tile::kColumns];
  };
  struct alignas(16) Token {
    float query[Tile::kColumns], beta;
  };

  __device__ __forceinline__ Delta(const GatedDeltaRule& rule, const Job& job)
      : op(rule), gate(rule, job.head, job.head) {}

  __device__ __forceinline__ void fetch_gate(Entry& entry, const float* from) const {
    op.g_per_channel ? fetch_key<Tile::kColumns>(entry.gate, from, op.key_dim)
                     : fetch_floats<1>(entry.gate, from, 1);
  }
  __device__ __forceinline__ void decay(Tile& tile, const Entry& entry) const {
    op.g_per_channel ? tile.decay(entry.gate) : tile.decay(entry.gate[0]);
  }

  template <class T>
  __device__ __forceinline__ void stage(const Job& job, int token, Entry& entry, Token& own) const {
    const int width = op.key_dim;
    const WarpRow<T, Tile::kColumns> q(op.q, token, job.group * width, width);
    const WarpRow<T, Tile::kColumns> k(op.k, token, job.group * width, width);
    const WarpRow<T, kRowRoom<Tile>> v(op.v, token, job.column, job.rows);
    const T beta = op.beta.row<T>(token)[job.head];
    if (op.g_per_channel) {
      const WarpRow<T, Tile::kColumns> g(op.g, token, job.head * width, width);
      g.each([&](int i, int at) {
        const delta::Gate channel(op, job.head, job.head * width + min(at, width - 1));
        entry.gate[at] = exp2_minus_one(channel.log2_decay(g[i]));
      });
    } else {
      entry.gate[0] = exp2_minus_one(gate.log2_decay(to_float(op.g.row<T>(token)[job.head])));
    }
    float qq = 0, kk = 0;
    q.each([&](int i, int) { qq = fmaf(q[i], q[i], qq), kk = fmaf(k[i], k[i], kk); });
    const float q_factor = op.scale * delta::norm_factor(op, warp_sum(qq));
    const float k_factor = delta::norm_factor(op, warp_sum(kk));
    q.each(
        [&](int i, int at) { own.query[at] = q_factor * q[i], entry.key[at] = k_factor * k[i]; });
    v.each([&](int i, int at) { entry.value[at] = v[i]; });
    own.beta = delta::beta_of(op, to_float(beta));
  }

  __device__ __forceinline__ float2 advance(Tile& tile, const Entry& entry,
                                            const Token& own) const {
    decay(tile, entry);
    const float corrected = own.beta * (entry.value[tile.own_row()] - tile.read(entry.key));
    float values[Tile::kRows];
    tile.share(corrected, values);
    tile.add(values, entry.key);
    return {tile.read(own.query), corrected};
  }

  const GatedDeltaRule& op;
  const delta::Gate gate;
};

template <class Rule, class Stored, int kBlocksPerSm>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm)
    replay_scan(const __grid_constant__ Replay<typename Rule::Op> problem,
                const __grid_constant__ Plan plan) {
  using Tile = typename Rule::Tile;
  const auto& op = problem.op;
  const Ring& ring = problem.ring;
  // With more waves, the next kernel's blocks would take the SMs that our last blocks need.
  if (plan.is_one_wave) pdl_launch_dependents();
  Job job;
  int sequence = blockIdx.x;
  job.first_row = plan.slices.divmod(sequence) * plan.block_rows;
  job.group = job.head = plan.heads.divmod(sequence);
  job.is_first_of_group = plan.heads_per_group.divmod(job.group) == 0;
  job.rows = min(plan.block_rows, plan.rows - job.first_row);
  job.column = job.head * plan.rows + job.first_row;
  job.cursor = cursor_of(ring, sequence);
  const RingCursor& cursor = job.cursor;
  const int held = cursor.held, length = cursor.length;
  if (cursor.is_idle()) return pdl_wait();

  Tile tile(job.rows, plan.width);
  const auto block_state = [&](auto* pool) {
    return pool + (cursor.slot * op.state.row_size + int64_t{job.column} * plan.width);
  };
  tile.fetch(block_state(static_cast<const Stored*>(op.state.in)), cursor.is_fresh);
  auto* const entries = reinterpret_cast<typename Rule::Entry*>(shared_memory());
  auto* const tokens =
      reinterpret_cast<typename Rule::Token*>(entries + kRingTokens + ring.max_length);
  const Rule rule(op, job);
  const int warp = warp_of_block(), warps = blockDim.x / 32;
  const Entries keys(ring, cursor, ring.keys, job.group), gates(ring, cursor, ring.gates, job.head);
  const Entries values(ring, cursor, ring.values, job.head, job.first_row);
#pragma unroll 1
  for (int i = warp; i < held; i += warps) {
    fetch_key<Tile::kColumns>(entries[i].key, keys[i], plan.width);
    fetch_floats<kRowRoom<Tile>>(entries[i].value, values[i], job.rows);
    rule.fetch_gate(entries[i], gates[i]);
  }
  cp_async_commit();

  pdl_wait();
  pdl_launch_dependents();
#pragma unroll 1
  for (int t = warps - 1 - warp; t < length; t += warps) {
    auto& entry = entries[held + t];
    with_type(op.type, [&](auto type) {
      rule.template stage<decltype(type)>(job, cursor.token + t, entry, tokens[t]);
    });
    if (job.first_row > 0 || !cursor.keeps(t)) continue;
    __syncwarp();
    if (job.is_first_of_group) store_key<Tile::kColumns>(keys[held + t], entry.key, plan.width);
    if (ring.gates.width > 1) {
      store_key<Tile::kColumns>(gates[held + t], entry.gate, plan.width);
    } else if (threadIdx.x % 32 == 0) {
      *gates[held + t] = entry.gate[0];
    }
  }
  cp_async_wait();
  __syncthreads();

  tile.unpack();
#pragma unroll 2
  for (int i = 0; i < held; ++i) {
    float own[Tile::kRows];
    load_floats(entries[i].value + tile.first_row(), own);
    rule.decay(tile, entries[i]);
    tile.add(own, entries[i].key);
  }
  const int y_stride = plan.heads.value() * plan.rows;
  int64_t y_at = int64_t{cursor.token} * y_stride + (job.column + tile.own_row());
#pragma unroll 1
  for (int t = 0;; ++t, y_at += y_stride) {
    if (t == cursor.checkpoint) tile.store(block_state(static_cast<Stored*>(op.state.out)));
    if (t == length) return;
    const float2 result = rule.advance(tile, entries[held + t], tokens[t]);
    if (tile.writes_own_row()) {
      write(op.type, op.y, y_at, result.x);
      if (cursor.keeps(t)) values[held + t][tile.own_row()] = result.y;
    }
  }
}

template <class Rule, class Stored>
void launch_scan(const Replay<typename Rule::Op>& problem, int groups, int rows, int width,
                 const Context& context) {
  using Tile = typename Rule::Tile;
  constexpr int kBlocksPerSm = Tile::kRows < 4 ? 4 : Tile::kColumns == 128 ? 3 : 2;
  const int heads = problem.op.heads, max_length = problem.ring.max_length;
  const int slices = ceil_div(rows, Tile::kBlockRows);
  const int warps = ceil_div(ceil_div(rows, slices), Tile::kWarpRows);
  const int64_t blocks = int64_t{problem.ring.count} * heads * slices;
  const Plan plan{FastDivmod(slices),
                  FastDivmod(heads),
                  FastDivmod(heads / groups),
                  warps * Tile::kWarpRows,
                  rows,
                  width,
                  blocks * warps <= kBlocksPerSm * kWarps * context.device().sm_count};
  const size_t shared = (kRingTokens + max_length) * sizeof(typename Rule::Entry) +
                        max_length * sizeof(typename Rule::Token);
  launch_pdl(replay_scan<Rule, Stored, kBlocksPerSm>, blocks, 32 * warps, shared, context, problem,
             plan);
}

template <template <class> class Rule, class Stored, class Op>
void run_scan(const Replay<Op>& problem, int groups, int rows, int width, const Context& context) {
  auto launch = width <= 128 ? launch_scan<Rule<StateTile<16, 4, Stored>>, Stored>
                             : launch_scan<Rule<StateTile<32, 4, Stored>>, Stored>;
  if constexpr (std::is_same_v<Stored, float>) {
    // On an H200, five tokens of 24 or 80 heads take 5 us this way, and 7 with four rows a thread.
    const bool is_small =
        problem.ring.count * problem.op.heads * rows <= 64 * context.device().sm_count;
    if (width <= 128 && is_small) launch = launch_scan<Rule<StateTile<16, 1>>, float>;
  }
  launch(problem, groups, rows, width, context);
}

}  // namespace

void run_tokens(const Replay<SsdScan>& problem, const Context& context) {
  const SsdScan& op = problem.op;
  const auto run = op.state.type == DType::kFloat32 ? run_scan<Ssd, float, SsdScan>
                                                    : run_scan<Ssd, __nv_bfloat16, SsdScan>;
  run(problem, op.groups, op.head_dim, op.d_state, context);
}

void run_tokens(const Replay<GatedDeltaRule>& problem, const Context& context) {
  const GatedDeltaRule& op = problem.op;
  run_scan<Delta, float>(problem, op.key_heads, op.value_dim, op.key_dim, context);
}

}  // namespace ssmrt::cuda::replay

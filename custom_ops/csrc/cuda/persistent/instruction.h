// The instructions of the persistent kernel, which runs a whole step of one token.
//
// Every block runs every instruction. A small one, such as a norm, is repeated by each block and
// leaves its result in shared memory. A large one is divided among the blocks, which post their
// parts of the result to the mailbox in global memory. All of these vectors are fp32.
#pragma once

#include <cstring>

#include "cuda/moe/router.h"
#include "ops/pointwise.h"

namespace ssmrt::cuda::persistent {

inline constexpr int kConsumerWarps = 12, kProducerWarps = 4, kConsumers = 32 * kConsumerWarps;
inline constexpr int kSlots = 2 * kConsumerWarps;  // of the ring; a slot always serves one warp
inline constexpr int kTileRows = 4;
inline constexpr int kMostState = 256, kMostTaps = 4, kMostSplits = 16;
inline constexpr int kQueued = 4;  // instructions in shared memory

enum class Space : int32_t { kAbsent, kShared, kMailbox };

// Where a vector starts, in words.
struct Words {
  Space space;
  int offset;

  SSMRT_INLINE explicit operator bool() const { return space != Space::kAbsent; }
};

// Exact for small numbers: those whose product with `value` is below 2^31.
struct Divisor {
  static Divisor of(int64_t value) {
    return {static_cast<int>(value), static_cast<uint32_t>(((int64_t{1} << 31) - 1) / value + 1)};
  }

  // Replaces `index` by the quotient and returns the remainder.
  SSMRT_INLINE int divmod(int& index) const {
    const int whole = index;
    index = uint64_t{2u * whole} * multiplier >> 32;
    return whole - index * value;
  }

  int value;
  uint32_t multiplier;
};

// kLoad reads a row of one of the graph's tensors, and kStore writes one.
struct Transfer {
  Operand tensor;
  const int32_t* row;  // optional
  Words vector;
  int width;
};

// y = epilogue(x, other). It also brings a vector from the mailbox into shared memory.
struct Map {
  Words x, other, y;
  int width;
  Epilogue epilogue;
};

struct Norm {
  const float* weight;
  Words x, addend, residual, gate, y, sum, scratch;
  int groups, group_size;
  Divisor parts;  // the warps that share a group
  int part_size;
  float eps, inverse_size;
  bool norm_before_gate;
  bool divides;  // or else a Gemv does, with the shares of the mean square in `scratch`
};

// `routes` gets the chosen experts, and then their weights.
struct Route {
  moe::Router router;
  Words logits, routes, scratch;
};

// It replaces some of a GEMV's features.
struct Convolution {
  const float *weight, *bias;
  float* pool;
  int first, channels, taps;
  bool silu;
};

// Features `first` to `end` of a layer, or of the same layer of each chosen expert. A block takes
// 4 `quads` rows of each matrix. Its tiles count (choice, half, quad, piece of K).
struct Gemv {
  const char* weights[2];  // the second is optional
  const void* biases[2];
  void* output;  // optional: a tensor of the graph
  Convolution convolution;
  Words x, y, routes, partials;
  Words squares;  // optional: the shares of a Norm that has left its divisor to this
  DType weight_type, bias_type, output_type;
  int n, first, end, k;
  int choices, halves, tiles;
  Divisor quads, pieces;
  int piece_size;
  int routed_by;  // the number of the Route instruction
  Epilogue epilogue;
  uint8_t finishers;  // the warps that have outputs to finish
  bool sums_choices;  // each choice then has its own x, and else its own y
};

// One step of the Mamba-2 scan. A block takes 4 `block_quads` channels of one group.
struct Ssd {
  void* pool;
  const float *A, *D, *dt_bias;
  Words x, z, dt, B, C, y, scratch;
  DType state_type;
  int channels, d_state, group_quads, block_quads;
  Divisor group_blocks, head_dim;
  float dt_min, dt_max;
  bool D_per_channel, dt_softplus;
};

// kAttend gives a block one head and every `splits`th tile of the KV cache. It posts a partial
// result: head_dim sums, the largest score and the total weight. kMerge joins those into y.
struct Attention {
  char *key_pool, *value_pool;
  const int32_t* pages;
  const float* frequencies;
  Words q, k, v, partials, y, scratch;
  DType type;
  int heads, kv_heads, head_dim, page_size, pairs, tile_tokens;
  Divisor splits, heads_per_kv;
  float scale, rotary_scale;
  bool interleaved;

  SSMRT_INLINE int partial_size() const { return head_dim + 4; }
};

// Small operands, which the producers bring into L2 ahead of their instruction.
struct Prefetch {
  const void* data;
  int bytes;
  bool is_pool;  // with a row of `bytes` for each slot
};

enum class Kind : int32_t { kLoad, kStore, kMap, kNorm, kRoute, kGemv, kSsd, kAttend, kMerge };

struct alignas(256) Instruction {
  static constexpr int kPrefetches = 3;

  union {
    Transfer transfer;
    Map map;
    Norm norm;
    Route route;
    Gemv gemv;
    Ssd ssd;
    Attention attention;
  };
  Kind kind;
  bool feeds_gemv;  // a Map or Norm before a Gemv, which is prepared first
  Prefetch prefetches[kPrefetches];

  explicit Instruction(Kind own) {
    std::memset(static_cast<void*>(this), 0, sizeof *this);
    kind = own;
  }
};
static_assert(sizeof(Instruction) == 256);

// The step's one sequence.
struct Sequence {
  int slot, past_length;

  // If not, its state is zero, whatever the pools hold.
  SSMRT_INLINE bool resumes() const { return past_length > 0; }
};

// Shared memory holds these, then the vectors, and then the ring.
struct Control {
  Instruction queues[1 + kProducerWarps][kQueued];  // the consumers', and each producer's
  uint64_t full[kSlots], empty[kSlots];
  const Instruction* instructions;
  uint32_t* mailbox;
  uint32_t count, tag;
  int routed;  // one more than the number of the last Route instruction that is done
  int ring_at, slot_bytes;
  Sequence sequence;
};

struct Params {
  const Instruction* instructions;
  int count;
  int ring_at, slot_bytes;
  const int32_t *slot, *past_length;  // of the one sequence; each is optional
  uint32_t* mailbox;
  uint32_t* tags;  // each block's copy of the last step's tag
};

}  // namespace ssmrt::cuda::persistent

// The attention instructions. A tile is some tokens' keys and values, from one page of the KV
// cache. A warp keeps an online softmax over its tiles, with its lanes across the head.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/persistent/tile_ring.cuh"

namespace ssmrt::cuda::persistent {

// This block's head and split. Its tiles hold only past tokens; split 0 also has the new one.
struct AttentionPart {
  __device__ __forceinline__ explicit AttentionPart(const Attention& attention)
      : op(attention), past(control().sequence.past_length), head(blockIdx.x) {
    split = op.splits.divmod(head);
    kv_head = head;
    writes_cache = op.heads_per_kv.divmod(kv_head) == 0 && split == 0;
    const int all = (past + op.tile_tokens - 1) / op.tile_tokens;
    tiles = head < op.heads ? (all - split + op.splits.value - 1) / op.splits.value : 0;
  }

  __device__ __forceinline__ int position(int tile) const {
    return (tile * op.splits.value + split) * op.tile_tokens;
  }
  __device__ __forceinline__ int tokens(int tile) const {
    return min(op.tile_tokens, past - position(tile));
  }

  // In elements of either pool.
  __device__ __forceinline__ int64_t cache_offset(int position) const {
    const int64_t page = op.pages[position / op.page_size];
    return ((page * op.kv_heads + kv_head) * op.page_size + position % op.page_size) * op.head_dim;
  }

  const Attention& op;
  int past, head, kv_head, split, tiles;
  bool writes_cache;
};

__device__ __forceinline__ void produce_attention(const Attention& op, TileProducer& ring) {
  const AttentionPart part(op);
  const int size = size_of(op.type);
  ring.produce<false>(part.tiles, [&](int tile) {
    const char* pool = threadIdx.x % 32 ? op.value_pool : op.key_pool;
    return TileCopy{pool + part.cache_offset(part.position(tile)) * size, 2,
                    part.tokens(tile) * op.head_dim * size};
  });
}

// Leaves the head's query, scaled for exp2, and the new key and value in `staged`, end to end.
__device__ __forceinline__ void stage_token(const AttentionPart& part, const Mailbox& mailbox,
                                            float* staged) {
  const Attention& op = part.op;
  const int at = threadIdx.x;
  if (at >= op.head_dim) return;
  int partner = at;
  float sine = 0, cosine = 1;
  if (at < 2 * op.pairs) {
    const bool is_second = op.interleaved ? at % 2 : at >= op.pairs;
    partner += (is_second ? -1 : 1) * (op.interleaved ? 1 : op.pairs);
    sincosf(part.past * op.frequencies[op.interleaved ? at / 2 : min(at, partner)], &sine, &cosine);
    sine *= is_second ? op.rotary_scale : -op.rotary_scale;
    cosine *= op.rotary_scale;
  }
  const int64_t cached = part.writes_cache ? part.cache_offset(part.past) + at : 0;

  const Words vectors[] = {op.q, op.q, op.k, op.k, op.v};
  int elements[5], offsets[5];
  float inputs[5], posted[5][1];
#pragma unroll
  for (int i = 4; i >= 0; --i) {  // v is always in the mailbox, and stands in for any that is not
    elements[i] = (i < 2 ? part.head : part.kv_head) * op.head_dim + (i % 2 ? partner : at);
    const bool is_posted = i == 4 || vectors[i].space == Space::kMailbox;
    offsets[i] = is_posted ? vectors[i].offset + elements[i] : offsets[4];
  }
  mailbox.receive(offsets, posted);
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const bool is_shared = vectors[i].space == Space::kShared;
    inputs[i] = is_shared ? in_shared(vectors[i])[elements[i]] : posted[i][0];
  }
  const auto rotated = [&](int i) {
    return partner == at ? inputs[i] : inputs[i] * cosine + inputs[i + 1] * sine;
  };
  staged[at] = rotated(0) * op.scale * kLog2E;
  staged[op.head_dim + at] = rotated(2);
  staged[2 * op.head_dim + at] = inputs[4];
  if (!part.writes_cache) return;
  write(op.type, op.key_pool, cached, rotated(2));
  write(op.type, op.value_pool, cached, inputs[4]);
}

// A head has up to kChunks times 128 elements.
template <int kChunks>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ OnlineSoftmax(const float* query, int head_dim) : head_dim_(head_dim) {
    each_chunk([&](int chunk, int at) { load_floats(query + at, query_[chunk]); });
  }

  // Adds up to kTokens tokens. Any others repeat the last one, with no weight.
  template <int kTokens, class T>
  __device__ __forceinline__ void add(const T* keys, const T* values, int tokens) {
    float scores[8] = {}, four[4], weights[kTokens];
    each_chunk([&](int chunk, int at) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        load_floats(keys + min(t, tokens - 1) * head_dim_ + at, four);
#pragma unroll
        for (int e = 0; e < 4; ++e) scores[t] = fmaf(four[e], query_[chunk][e], scores[t]);
      }
    });
    warp_reduce_scatter<1>(scores);
    const float score = warp_sum(scores[0], 4);
    float top = top_;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      top = fmaxf(top, weights[t] = __shfl_sync(kFullMask, score, 4 * t));
    }
    const float kept = approx_exp2(top_ - top);
    top_ = top;
    total_ *= kept;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      total_ += weights[t] = t < tokens ? approx_exp2(weights[t] - top) : 0;
    }
    each_chunk([&](int chunk, int at) {
      for (float& sum : sums_[chunk]) sum *= kept;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        load_floats(values + min(t, tokens - 1) * head_dim_ + at, four);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums_[chunk][e] = fmaf(weights[t], four[e], sums_[chunk][e]);
      }
    });
  }

  __device__ __forceinline__ void store(float* partial) {
    each_chunk([&](int chunk, int at) { store_floats(partial + at, sums_[chunk]); });
    if (threadIdx.x % 32 == 0) store_floats(partial + head_dim_, {top_, total_});
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void each_chunk(Visit visit) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int at = 128 * chunk + 4 * (threadIdx.x % 32);
      if (at < head_dim_) visit(chunk, at);
    }
  }

  int head_dim_;
  float query_[kChunks][4] = {}, sums_[kChunks][4] = {}, top_ = -INFINITY, total_ = 0;
};

template <int kChunks>
__device__ __forceinline__ void attend(const AttentionPart& part, TileConsumer& ring) {
  const Attention& op = part.op;
  const int warp = threadIdx.x / 32, size = op.head_dim;
  float *staged = in_shared(op.scratch), *partials = staged + 3 * size;
  OnlineSoftmax<kChunks> softmax(staged, size);
  if (part.split == 0 && warp == 0) softmax.template add<1>(staged + size, staged + 2 * size, 1);
  ring.consume(part.tiles, [&](const char* slot) {
    const int tokens = part.tokens(ring.tile);
    with_type(op.type, [&](auto type) {
      const auto* keys = reinterpret_cast<const decltype(type)*>(slot);
#pragma unroll 1
      for (int t = 0; t < tokens; t += 8) {
        softmax.template add<8>(keys + t * size, keys + (tokens + t) * size, tokens - t);
      }
    });
  });
  softmax.store(partials + warp * op.partial_size());
}

__device__ __forceinline__ void run_attend(int number, TileConsumer& ring) {
  const Attention& op = instruction(number).attention;
  const AttentionPart part(op);
  if (part.head >= op.heads) return;
  const Mailbox mailbox;
  const int size = op.head_dim;
  float *staged = in_shared(op.scratch), *partials = staged + 3 * size;
  stage_token(part, mailbox, staged);
  sync_consumers();

  size <= 128 ? attend<1>(part, ring) : attend<2>(part, ring);
  sync_consumers();

  // Thread `size` + 1 adds up the total weights as the others do the sums.
  const int at = threadIdx.x;
  if (at > size + 1) return;
  float tops[kConsumerWarps], top = -INFINITY, sum = 0;
#pragma unroll
  for (int i = 0; i < kConsumerWarps; ++i) {
    top = fmaxf(top, tops[i] = partials[i * op.partial_size() + size]);
  }
#pragma unroll
  for (int i = 0; i < kConsumerWarps; ++i) {
    sum = fmaf(approx_exp2(tops[i] - top), partials[i * op.partial_size() + at], sum);
  }
  mailbox.post(op.partials.offset + blockIdx.x * op.partial_size() + at, at == size ? top : sum);
}

// The last blocks, which are the likeliest to be idle, each take a head.
__device__ __forceinline__ void run_merge(int number) {
  const Attention& op = instruction(number).attention;
  const Mailbox mailbox;
  const int head = gridDim.x - 1 - blockIdx.x, at = threadIdx.x, lane = at % 32;
  if (head >= op.heads || at - lane >= op.head_dim) return;
  const int first = op.partials.offset + head * op.splits.value * op.partial_size();
  const int last =
      min(max(control().sequence.past_length - 1, 0) / op.tile_tokens, op.splits.value - 1);
  int offsets[kMostSplits + 2];
  float words[kMostSplits + 2][1];
#pragma unroll
  for (int i = 0; i < kMostSplits + 2; ++i) {
    const int split = i < kMostSplits ? i : lane;
    const int element = i < kMostSplits ? min(at, op.head_dim - 1) : op.head_dim + i - kMostSplits;
    offsets[i] = first + min(split, last) * op.partial_size() + element;
  }
  mailbox.receive(offsets, words);
  const float top = lane <= last ? words[kMostSplits][0] : -INFINITY;
  const float weight = approx_exp2(top - warp_max(top));
  const float total = warp_sum(weight * words[kMostSplits + 1][0]);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMostSplits; ++i)
    sum = fmaf(__shfl_sync(kFullMask, weight, i), words[i][0], sum);
  if (at < op.head_dim) mailbox.post(op.y.offset + head * op.head_dim + at, sum / total);
}

}  // namespace ssmrt::cuda::persistent

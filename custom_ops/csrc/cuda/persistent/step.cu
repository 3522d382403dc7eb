// A step of one token is a chain of small GEMVs. As separate kernels, each leaves DRAM idle for
// some microseconds while it starts and ends. Here one block on each SM interprets the whole step.
//
// Four producer warps stream the block's share of all the weights through a ring in shared memory
// (tile_ring.cuh). Twelve consumer warps run the instructions, and pass their results to the other
// blocks through the mailbox (mailbox.cuh). DRAM bounds a large model, and the mailbox's latency a
// small one. The launch is cooperative, because the blocks wait for each other.
#include "cuda/persistent/step.h"

#include "cuda/persistent/attention.cuh"
#include "cuda/persistent/gemv.cuh"
#include "cuda/persistent/ssd.cuh"

namespace ssmrt::cuda::persistent {
namespace {

constexpr int kThreads = 32 * (kConsumerWarps + kProducerWarps);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kFetchingWarp = 7;  // of the consumers, one that a small layer leaves idle

// One warp starts the copy of an instruction into a queue.
__device__ __forceinline__ void fetch(int queue, unsigned number) {
  const int lane = threadIdx.x % 32;
  if (lane < sizeof(Instruction) / 16 && number < control().count) {
    cp_async(shared_address(&control().queues[queue][number % kQueued]) + 16 * lane,
             reinterpret_cast<const uint4*>(control().instructions + number) + lane);
  }
  cp_async_commit();
}

// The blocks are at about the same instruction, so each prefetches a share for all of them.
__device__ __forceinline__ void prefetch_share(const Prefetch& range, const Sequence& sequence) {
  const int share = (range.bytes / gridDim.x / 128 + 1) * 128, first = blockIdx.x * share;
  if (first >= range.bytes) return;
  const char* data = static_cast<const char*>(range.data);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   data + (range.is_pool ? int64_t{sequence.slot} * range.bytes : 0) + first),
               "r"(min(share, range.bytes - first)));
}

__device__ __forceinline__ void produce(const Params& params, int warp) {
  TileProducer ring{{warp, warp}};
#pragma unroll 1
  for (unsigned number = 0; number < params.count; ++number) {
    cp_async_wait<kQueued - 2>();
    __syncwarp();
    fetch(1 + warp, number + kQueued - 1);
    const Instruction& current = control().queues[1 + warp][number % kQueued];
    if (warp < Instruction::kPrefetches && current.prefetches[warp].data && elect_one()) {
      prefetch_share(current.prefetches[warp], control().sequence);
    }
    if (current.kind == Kind::kGemv) produce_gemv(current.gemv, ring);
    if (current.kind == Kind::kAttend) produce_attention(current.attention, ring);
  }
}

// The consumers end instruction `number`. The next two are then in shared memory.
__device__ __forceinline__ void end_instruction(unsigned number, int warp) {
  const bool fetches = warp == kFetchingWarp;
  if (fetches) cp_async_wait<kQueued - 3>();
  sync_consumers();
  if (fetches) fetch(0, number + kQueued);
}

// A Map, a Norm or a Gemv, or one of the first two and the Gemv that it feeds.
__device__ __forceinline__ void run_layer(int number, int warp, TileConsumer& ring) {
  const Instruction& current = instruction(number);
  const Kind kind = current.kind;
  const bool multiplies = kind == Kind::kGemv || current.feeds_gemv;
  const Gemv& gemv = instruction(number + (kind != Kind::kGemv)).gemv;
  GemvRun run;
  if (multiplies) run.prepare(gemv, warp, ring);
  if (kind == Kind::kNorm) run_norm(current.norm, warp);
  if (kind == Kind::kMap) run_map(current.map, warp);
  if (!multiplies) return;
  if (kind != Kind::kGemv) end_instruction(number, warp);
  run.multiply(gemv, ring);
  run.finish(gemv);
}

// The instructions initialise every variable: ptxas takes one that is set only on some paths to be
// live around this whole loop, and then spills.
__device__ __forceinline__ void consume(const Params& params, int warp) {
  TileConsumer ring{{warp, warp}};
  if (warp == kFetchingWarp) fetch(0, kQueued - 1);
#pragma unroll 1
  for (unsigned number = 0; number < params.count; end_instruction(number++, warp)) {
    const Kind kind = instruction(number).kind;
    const bool feeds_gemv = instruction(number).feeds_gemv;
    if (kind == Kind::kGemv || kind == Kind::kNorm || kind == Kind::kMap) {
      run_layer(number, warp, ring);
      number += feeds_gemv;
    } else if (kind == Kind::kSsd) {
      run_ssd(instruction(number).ssd, warp);
    } else if (kind == Kind::kRoute) {
      if (warp == 0) run_route(number);
    } else if (kind == Kind::kAttend) {
      run_attend(number, ring);
    } else if (kind == Kind::kMerge) {
      run_merge(number);
    } else if (kind == Kind::kLoad) {
      run_load(number);
    } else {
      run_store(number);
    }
  }
  if (threadIdx.x == 0) params.tags[blockIdx.x] = control().tag;
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    persistent_step(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0);
  if (threadIdx.x < kSlots) {
    mbarrier_init(shared_address(control().full + threadIdx.x), 1);
    mbarrier_init(shared_address(control().empty + threadIdx.x), 1);
    fence_mbarrier_init();
  }
  if (threadIdx.x == kThreads - 1) {
    Control& own = control();
    own.instructions = params.instructions;
    own.count = params.count;
    own.mailbox = params.mailbox;
    own.tag = params.tags[blockIdx.x] ^ 1;
    own.sequence = {params.slot ? *params.slot : 0, *params.past_length};
    own.routed = 0;
    own.ring_at = params.ring_at;
    own.slot_bytes = params.slot_bytes;
  }
  for (int line = threadIdx.x * gridDim.x + blockIdx.x; line < 4 * params.count;
       line += kThreads * gridDim.x) {
    prefetch_to_l2(reinterpret_cast<const char*>(params.instructions) + 64 * line);
  }
  constexpr int kWords = (kQueued - 1) * sizeof(Instruction) / sizeof(uint4);
  if (const int queue = threadIdx.x / kWords, word = threadIdx.x % kWords;
      queue <= kProducerWarps && word * sizeof(uint4) < params.count * sizeof(Instruction)) {
    reinterpret_cast<uint4*>(control().queues[queue])[word] =
        reinterpret_cast<const uint4*>(params.instructions)[word];
  }
  __syncthreads();
  if (warp < kConsumerWarps) {
    consume(params, warp);
  } else {
    produce(params, warp - kConsumerWarps);
  }
#endif
}

}  // namespace

Step::Step(const Program& program, const Context& context) {
  const size_t table_bytes = program.instructions.size() * sizeof(Instruction);
  const size_t zero_bytes = sizeof(uint32_t) * (program.mailbox_words + context.device().sm_count);
  void* memory = nullptr;
  check(cudaMalloc(&memory, table_bytes + zero_bytes), "allocating a step's program");
  memory_.reset(static_cast<char*>(memory));
  auto* mailbox = reinterpret_cast<uint32_t*>(memory_.get() + table_bytes);
  // The instructions are in pageable memory, so the copy has read them when it returns.
  check(cudaMemcpyAsync(memory, program.instructions.data(), table_bytes, cudaMemcpyHostToDevice,
                        context.stream()),
        "sending a step's program");
  check(cudaMemsetAsync(mailbox, 0, zero_bytes, context.stream()), "clearing a step's mailbox");
  params_ = {static_cast<const Instruction*>(memory),
             static_cast<int>(program.instructions.size()),
             program.ring_at,
             program.slot_bytes,
             program.slot,
             program.past_length,
             mailbox,
             mailbox + program.mailbox_words};
}

void Step::launch(const Context& context) const {
  const size_t shared = params_.ring_at + kSlots * params_.slot_bytes;
  allow_shared_memory(persistent_step, shared, context);
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config{static_cast<unsigned>(context.device().sm_count),
                                  kThreads,
                                  shared,
                                  context.stream(),
                                  &cooperative,
                                  1};
  check(cudaLaunchKernelEx(&config, persistent_step, params_), "launching a step");
}

}  // namespace ssmrt::cuda::persistent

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

// Calls visit(instruction, its number). Each warp keeps its own copy, and fetches one ahead.
template <class Visit>
__device__ __forceinline__ void for_each_instruction(const Params& params, Visit visit) {
  Instruction& current = control().current[threadIdx.x / 32];
  const auto* words = reinterpret_cast<const uint2*>(params.instructions) + threadIdx.x % 32;
  uint2 next = __ldg(words);
#pragma unroll 1
  for (int number = 0; number < params.count; ++number) {
    __syncwarp();
    reinterpret_cast<uint2*>(&current)[threadIdx.x % 32] = next;
    next = __ldg(words + 32 * min(number + 1, params.count - 1));
    __syncwarp();
    visit(current, number);
  }
}

// The blocks are at about the same instruction, so each prefetches a share for all of them.
__device__ __forceinline__ void prefetch_share(const Prefetch& range, const Sequence& sequence) {
  const int share = (range.bytes / gridDim.x / 128 + 1) * 128, first = blockIdx.x * share;
  if (first >= range.bytes) return;
  const char* data = static_cast<const char*>(range.data);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   data + (range.is_pool ? sequence.slot * range.bytes : 0) + first),
               "r"(min(share, range.bytes - first)));
}

__device__ __forceinline__ void produce(const Params& params, const Sequence& sequence, int warp) {
  TileProducer ring(params, warp);
  for_each_instruction(params, [&](const Instruction& instruction, int) {
    if (warp < Instruction::kPrefetches && instruction.prefetches[warp].data && elect_one()) {
      prefetch_share(instruction.prefetches[warp], sequence);
    }
    if (instruction.kind == Kind::kGemv) produce_gemv(instruction.gemv, ring);
    if (instruction.kind == Kind::kAttend) produce_attention(instruction.attention, sequence, ring);
  });
}

__device__ __forceinline__ void consume(const Params& params, const Sequence& sequence, int warp) {
  const uint32_t tag = params.tags[blockIdx.x] ^ 1;
  const Mailbox mailbox(params.mailbox, tag, params.backoff);
  TileConsumer ring(params, warp);
  for_each_instruction(params, [&](const Instruction& instruction, int number) {
    const Kind kind = instruction.kind;
    if (kind == Kind::kGemv) {
      run_gemv(instruction.gemv, sequence, mailbox, ring);
    } else if (kind == Kind::kNorm) {
      run_norm(instruction.norm, mailbox);
    } else if (kind == Kind::kMap) {
      run_map(instruction.map, mailbox);
    } else if (kind == Kind::kSsd && instruction.ssd.state_type == DType::kFloat32) {
      run_ssd<float>(instruction.ssd, sequence, mailbox);
    } else if (kind == Kind::kSsd) {
      run_ssd<__nv_bfloat16>(instruction.ssd, sequence, mailbox);
    } else if (kind == Kind::kRoute) {
      run_route(instruction.route, mailbox, number);
    } else if (kind == Kind::kAttend) {
      run_attend(instruction.attention, sequence, mailbox, ring);
    } else if (kind == Kind::kMerge) {
      run_merge(instruction.attention, sequence, mailbox);
    } else if (kind == Kind::kLoad) {
      run_load(instruction.transfer);
    } else {
      run_store(instruction.transfer);
    }
    sync_consumers();
    if (params.clocks && threadIdx.x == 0 && blockIdx.x == 5) params.clocks[number] = clock64() * 16 + int(kind);  // TEMP
  });
  if (threadIdx.x == 0) params.tags[blockIdx.x] = tag;
}

#endif

__global__ void __launch_bounds__(kThreads, 1) persistent_step(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0);
  if (threadIdx.x < kSlots) {
    mbarrier_init(shared_address(control().full + threadIdx.x), 1);
    mbarrier_init(shared_address(control().empty + threadIdx.x), 1);
    fence_mbarrier_init();
  }
  if (threadIdx.x == 0) control().routed = 0;
  for (int line = threadIdx.x * gridDim.x + blockIdx.x; line < 4 * params.count;
       line += kThreads * gridDim.x) {
    prefetch_to_l2(reinterpret_cast<const char*>(params.instructions) + 64 * line);
  }
  const int past_length = *params.past_length;
  const Sequence sequence{params.slot ? *params.slot : 0, past_length, past_length > 0};
  __syncthreads();
  if (warp < kConsumerWarps) {
    consume(params, sequence, warp);
  } else {
    produce(params, sequence, warp - kConsumerWarps);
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
  if (getenv("X_CLOCKS")) params_.clocks = (long long*)strtoull(getenv("X_CLOCKS"), 0, 10);  // TEMP
  if (getenv("X_SAY")) printf("persistent: %d instructions, slot %d, ring at %d\n", params_.count, params_.slot_bytes, params_.ring_at), fflush(stdout);  // TEMP
}

void Step::launch(const Context& context) const {
  const size_t shared = params_.ring_at + kSlots * params_.slot_bytes;
  allow_shared_memory(persistent_step, shared, context);
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config{static_cast<unsigned>(context.device().sm_count),
                                  kThreads, shared, context.stream(), &cooperative, 1};
  Params params = params_;  // TEMP
  params.in_flight = getenv("X_FLIGHT") ? atoi(getenv("X_FLIGHT")) : 8;  // TEMP
  params.backoff = getenv("X_BACKOFF") ? atoi(getenv("X_BACKOFF")) : 0;  // TEMP
  if (getenv("X_PLAIN") && atoi(getenv("X_PLAIN"))) cooperative.val.cooperative = 0;  // TEMP
  if (getenv("X_CLOCKS")) params.clocks = (long long*)strtoull(getenv("X_CLOCKS"), 0, 10);  // TEMP
  check(cudaLaunchKernelEx(&config, persistent_step, params), "launching a step");
}

}  // namespace ssmrt::cuda::persistent

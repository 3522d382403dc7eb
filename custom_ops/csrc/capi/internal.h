// The entry points that only the Python package of the same version uses: the kernels on plain
// pointers for eager PyTorch, tuning, and reports. Unlike include/ssmrt/ssmrt.h, they are not
// stable.
#pragma once

#include "include/ssmrt/ssmrt.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  void* data;
  int32_t element_type;  // ONNX's number; 0 for an absent input
  int32_t rank;
  const int64_t* shape;
  int64_t row_stride;  // elements between tokens, or 0 when contiguous
} SsmrtOperand;

// Its value is `text` if that is set, else `integers` if that is set, else `real`.
typedef struct {
  const char* name;
  const char* text;
  const int64_t* integers;
  int64_t count;
  float real;
} SsmrtAttribute;

// Index inputs (int32) are in host memory, and all other tensors on the device that runs the call.
// Outputs are contiguous, and a state's output may be its input.
typedef struct {
  const char* op_type;
  const SsmrtOperand* inputs;
  const SsmrtOperand* outputs;
  const SsmrtAttribute* attributes;
  int32_t input_count, output_count, attribute_count;
  int32_t threads;
  int32_t cuda_device;  // -1 for the CPU
  void* cuda_stream;
  // Only for backward passes on a GPU. Returns memory there, aligned to 256 bytes, for the work
  // that this call puts on the stream; or NULL.
  void* (*allocate_scratch)(int64_t bytes);
  // GOMP_parallel of the caller's OpenMP library, whose threads then run the CPU kernels; or NULL.
  void (*run_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
} SsmrtCall;

SSMRT_EXPORT SsmrtStatus ssmrt_run(const SsmrtCall* call);

// For tests and benchmarks: an op with slots on a ring of the caller's (core/ring.h), as a context
// runs its short sequences. Both pointers are on the device, and the cursors are not checked.
typedef struct {
  void* memory;
  int64_t bytes;
  const void* cursors;  // a RingCursor for each of the call's sequences
  int32_t max_length;
} SsmrtRing;

SSMRT_EXPORT SsmrtStatus ssmrt_run_on_ring(const SsmrtCall* call, const SsmrtRing* ring);

// Runs a kernel on a GPU. If none can run there, ssmrt_last_error() has the cause and the fix.
SSMRT_EXPORT SsmrtStatus ssmrt_probe_gpu(int32_t ordinal);

// JSON: version, simd, cuda_built, gpu_count, ops (the op types for each provider) and schemas
// (each op's inputs, attributes, and for each output the state that it updates).
SSMRT_EXPORT const char* ssmrt_describe(void);

// Starts recording which kernels this thread's calls run. With `tune`, the candidates for each
// bucket of shapes that the cache lacks are first checked and timed, and the timings are stored.
SSMRT_EXPORT void ssmrt_begin_kernel_log(int32_t tune);

// Ends the kernel log. JSON: `choices` (op, bucket, kernel, heuristic, tuned, candidates) and
// `cache_error`.
SSMRT_EXPORT const char* ssmrt_end_kernel_log(void);

// Makes this thread run the candidate `name` wherever it takes the problem; NULL undoes that.
SSMRT_EXPORT void ssmrt_prefer_kernel(const char* name);

// Calls `receive` with JSON on a compiled model: packed_bytes, the steps and fusions for
// many_tokens and few_tokens, how many runs were replays, and the last run's arena_bytes.
// For a module it has regions, the nodes that were left and the number of plans in place of the two
// programs. SSMRT_UNSUPPORTED says why the provider left the graph.
SSMRT_EXPORT SsmrtStatus ssmrt_model_report(const SsmrtModel* model,
                                            void (*receive)(const char* json));

// Frees the arenas and plans of a module's regions that no run is using.
SSMRT_EXPORT void ssmrt_model_release_memory(const SsmrtModel* model);

// Makes this thread take denormal numbers for zero, and returns the mode to restore afterwards.
SSMRT_EXPORT uint64_t ssmrt_flush_denormals(void);
SSMRT_EXPORT void ssmrt_restore_float_mode(uint64_t mode);

// The CPU kernels that this thread starts from now on fail once `*flag` is not 0. Null ends that.
SSMRT_EXPORT void ssmrt_watch_cancellation(const int32_t* flag);

#ifdef __cplusplus
}
#endif

// libssmrt's C interface: the kernels on plain pointers, without onnxruntime. It serves the Python
// package of the same version, and is not a stable interface.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define SSMRT_EXPORT __declspec(dllexport)
#else
#define SSMRT_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  void* data;
  int32_t element_type;  // ONNX's number; 0 for an absent input
  int32_t rank;
  const int64_t* shape;
  int64_t row_stride;  // elements between tokens, or 0 when contiguous
} SsmrtTensor;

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
  const SsmrtTensor* inputs;
  const SsmrtTensor* outputs;
  const SsmrtAttribute* attributes;
  int32_t input_count, output_count, attribute_count;
  int32_t threads;
  int32_t cuda_device;  // -1 for the CPU
  void* cuda_stream;
  // Only for backward passes on a GPU. Returns memory there, aligned to 256 bytes, for the work
  // that this call puts on the stream; or NULL.
  void* (*lend)(int64_t bytes);
  // GOMP_parallel of the caller's OpenMP library, whose threads then run the CPU kernels; or NULL.
  void (*run_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
} SsmrtCall;

typedef enum { SSMRT_OK = 0, SSMRT_INVALID_ARGUMENT = 1, SSMRT_FAILED = 2 } SsmrtStatus;

SSMRT_EXPORT SsmrtStatus ssmrt_run(const SsmrtCall* call);

// Why this thread's last call failed.
SSMRT_EXPORT const char* ssmrt_last_error(void);

// Runs a kernel on a GPU. If none can run there, ssmrt_last_error() has the cause and the fix.
SSMRT_EXPORT SsmrtStatus ssmrt_probe_gpu(int32_t ordinal);

// JSON: version, simd, cuda_built, gpu_count, ops (the op types for each provider) and schemas
// (each op's inputs, attributes, and for each output the state that it updates).
SSMRT_EXPORT const char* ssmrt_describe(void);

// Starts recording which kernels this thread's calls run. With `tune`, the candidates for each
// bucket of shapes that the cache lacks are first checked and timed, and the timings are stored.
SSMRT_EXPORT void ssmrt_begin_survey(int32_t tune);

// Ends the survey. JSON: `choices` (op, bucket, kernel, heuristic, tuned, candidates) and
// `cache_error`.
SSMRT_EXPORT const char* ssmrt_end_survey(void);

// Makes this thread run the candidate `name` wherever it takes the problem; NULL undoes that.
SSMRT_EXPORT void ssmrt_prefer_kernel(const char* name);

// Why SsmrtExecutionProvider left the graph of the session that this thread last made, or "".
// Asking clears it.
SSMRT_EXPORT const char* ssmrt_take_refusal(void);

// JSON on the graph that the provider last compiled on this thread: packed_bytes, and the steps and
// fusions for many_tokens and few_tokens.
SSMRT_EXPORT const char* ssmrt_last_compiled(void);

// JSON on its last run on this thread: few_tokens, replayed and arena_bytes.
SSMRT_EXPORT const char* ssmrt_last_run(void);

// The graph that the provider last compiled on this thread. It does not keep its session open.
typedef struct SsmrtProgram SsmrtProgram;
SSMRT_EXPORT SsmrtProgram* ssmrt_last_program(void);
SSMRT_EXPORT void ssmrt_release_program(SsmrtProgram* program);
SSMRT_EXPORT SsmrtStatus ssmrt_is_ssd_pool(const SsmrtProgram* program, const char* name,
                                           int32_t* answer);

// The methods of generation/stepper.h, for a program on a GPU. `step` is six counts (tokens,
// sequences, logit rows, table width, follows, draws) and then the indices.
typedef struct SsmrtStepper SsmrtStepper;
SSMRT_EXPORT SsmrtStatus ssmrt_make_stepper(const SsmrtProgram* program, int64_t max_samples,
                                            int64_t token_count, int32_t bf16_scans,
                                            SsmrtStepper** made);
SSMRT_EXPORT void ssmrt_release_stepper(SsmrtStepper* stepper);
SSMRT_EXPORT SsmrtStatus ssmrt_bind_pool(SsmrtStepper* stepper, const char* name, void* data,
                                         int64_t rows);
SSMRT_EXPORT SsmrtStatus ssmrt_start_step(SsmrtStepper* stepper, int32_t turn, const int32_t* step,
                                          const void* requests, int64_t request_bytes);
SSMRT_EXPORT SsmrtStatus ssmrt_finish_step(SsmrtStepper* stepper, int32_t turn);
SSMRT_EXPORT const int32_t* ssmrt_step_tokens(const SsmrtStepper* stepper, int32_t turn);
SSMRT_EXPORT const void* ssmrt_step_logprobs(const SsmrtStepper* stepper, int32_t turn);
SSMRT_EXPORT SsmrtStatus ssmrt_read_logits(SsmrtStepper* stepper, float* to, int64_t first_row,
                                           int64_t rows);
SSMRT_EXPORT SsmrtStatus ssmrt_copy_on_device(SsmrtStepper* stepper, int64_t count, void* const* to,
                                              const void* const* from, const int64_t* bytes);

// Makes this thread take denormal numbers for zero, and returns the mode to restore afterwards.
SSMRT_EXPORT uint64_t ssmrt_flush_denormals(void);
SSMRT_EXPORT void ssmrt_restore_float_mode(uint64_t mode);

#ifdef __cplusplus
}
#endif

// The C API for language models. Python's engine runs on it, on the CPU and on GPUs.
//
//   model    compiled weights on one device
//   context  the state of many sequences (recurrent state in slots, a KV cache in pages), and a
//            stream on which steps run in order
//   batch    one step: the tokens of several sequences go in, and sampled tokens come out
//   state    a copy of one slot, in the device's memory
//
// The caller is the scheduler: it assigns slots and pages, and remembers each sequence's length.
//
// Errors. No function throws or aborts. One that fails returns a status, and ssmrt_last_error says
// why. SSMRT_INVALID_ARGUMENT changes no sequence. After any other failure of a step, its sequences
// must start again from their first token or from a saved state; the context stays usable.
//
// Ownership. Release each handle once, in any order: a handle keeps alive what it was made from.
// Releasing NULL does nothing. No function keeps a pointer to its arguments. Memory that a function
// returns belongs to the handle that was asked.
//
// Threads. Any thread may call any function. Contexts run independently of each other. Calls on one
// context, its batches and its states are serialised by its lock. Never release a handle that
// another thread is using, and use none in a forked child.
//
// Versions. SSMRT_API_VERSION rises whenever a struct changes. The caller states its version in
// ssmrt_model_create, and a library that cannot serve that version refuses.
#ifndef SSMRT_H_
#define SSMRT_H_

#include <stdint.h>

#define SSMRT_API_VERSION 1

#ifdef _WIN32
#define SSMRT_EXPORT __declspec(dllexport)
#else
#define SSMRT_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SSMRT_OK = 0,
  SSMRT_INVALID_ARGUMENT = 1,
  SSMRT_FAILED = 2,
  SSMRT_OUT_OF_MEMORY = 3,
  SSMRT_UNSUPPORTED = 4,  // the library cannot do this with this model or on this device
} SsmrtStatus;

// Why this thread's last failed call failed. The text lasts until its next failure.
SSMRT_EXPORT const char* ssmrt_last_error(void);

// ---- Models

typedef struct SsmrtModel SsmrtModel;
struct OrtApiBase;

// Element types, by ONNX's numbers.
enum { SSMRT_FLOAT32 = 1, SSMRT_FLOAT16 = 10, SSMRT_BFLOAT16 = 16 };
// What the first axis of a tensor counts.
enum { SSMRT_SLOTS = 0, SSMRT_PAGES = 1, SSMRT_OUTPUT_ROWS = 2, SSMRT_TOKENS = 3 };

typedef struct {
  const char* name;
  const int64_t* row_shape;  // the axes after the first
  int32_t row_rank;
  int32_t first_axis;
  int32_t element_type;
  int32_t follows_state_type;  // a pool that a context keeps in its `state_type`
} SsmrtTensorInfo;

typedef struct {
  int64_t vocabulary;   // the width of the logits
  int64_t token_count;  // logits from here on are padding, and are never sampled
  int64_t page_size;    // tokens in a page of the KV cache; 0 for a model without one
  // A copy of a slot or page holds its row of each such pool end to end, in this order.
  const SsmrtTensorInfo* pools;
  // "logits", "hidden_states" (what the head reads), and any other outputs of the graph.
  const SsmrtTensorInfo* outputs;
  int32_t pool_count, output_count;
} SsmrtModelInfo;

// Makes an empty model. Pass SSMRT_API_VERSION.
SSMRT_EXPORT SsmrtStatus ssmrt_model_create(uint32_t api_version, SsmrtModel** model);
SSMRT_EXPORT void ssmrt_model_release(SsmrtModel* model);

// Loads an exported model.onnx into an empty model, on "cpu", "cuda" or "cuda:N". The library links
// nothing of onnxruntime, so pass OrtGetApiBase(). The files are not needed afterwards.
SSMRT_EXPORT SsmrtStatus ssmrt_model_load(SsmrtModel* model, const struct OrtApiBase* onnxruntime,
                                          const char* path, const char* device);

// The other way to fill a model, for a caller that has its own onnxruntime session: give this id to
// SsmrtExecutionProvider as its option "model". The two then share their weights, and the model
// ends with the session, which must not be destroyed during a step. On the CPU, run the session
// once before making a context (empty inputs will do), as only a run reveals where its weights are.
SSMRT_EXPORT SsmrtStatus ssmrt_model_id(const SsmrtModel* model, const char** id);

SSMRT_EXPORT SsmrtStatus ssmrt_model_info(const SsmrtModel* model, const SsmrtModelInfo** info);

// ---- Contexts

typedef struct SsmrtContext SsmrtContext;

typedef struct {
  int64_t slots;       // also the most sequences in a batch
  int64_t pages;       // of the KV cache
  int32_t state_type;  // 0 for the model's own. SSMRT_BFLOAT16 needs a GPU.
  int32_t threads;     // for a model on the CPU, the caller's included; 0 for all
} SsmrtContextOptions;

SSMRT_EXPORT SsmrtStatus ssmrt_context_create(SsmrtModel* model, const SsmrtContextOptions* options,
                                              SsmrtContext** context);
SSMRT_EXPORT void ssmrt_context_release(SsmrtContext* context);

// Copy `count` slots or pages (`kind` is SSMRT_SLOTS or SSMRT_PAGES) to or from host memory, after
// the steps in flight. Each copy has `bytes_each` bytes.
SSMRT_EXPORT SsmrtStatus ssmrt_context_read(SsmrtContext* context, int32_t kind,
                                            const int32_t* indices, int64_t count,
                                            void* const* copies, int64_t bytes_each);
SSMRT_EXPORT SsmrtStatus ssmrt_context_write(SsmrtContext* context, int32_t kind,
                                             const int32_t* indices, int64_t count,
                                             const void* const* copies, int64_t bytes_each);

// ---- States

typedef struct SsmrtState SsmrtState;

// Saving one slot and restoring into another forks a sequence's recurrent state without a trip to
// the host. Both wait for the steps in flight. A state may be saved into again and again.
SSMRT_EXPORT SsmrtStatus ssmrt_state_create(SsmrtContext* context, SsmrtState** state);
SSMRT_EXPORT void ssmrt_state_release(SsmrtState* state);
SSMRT_EXPORT SsmrtStatus ssmrt_state_save(SsmrtState* state, int32_t slot);
SSMRT_EXPORT SsmrtStatus ssmrt_state_restore(const SsmrtState* state, int32_t slot);

// ---- Sampling

// Applied in the order bias, penalties, mask, temperature, top-k, top-p, min-p. The random numbers
// depend only on the seed and the token's position, so nothing else in the batch changes them.
typedef struct {
  uint64_t seed;
  float temperature;  // 0 takes the likeliest token
  float top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k;     // 0 keeps all
  int32_t logprobs;  // how many of the likeliest tokens to report; -1 for no log-probabilities
  // The sequence's tokens so far, for the penalties. The first `prompt_length` of them count for
  // the repetition penalty alone.
  const int32_t* history;
  int32_t history_length, prompt_length;
  const int32_t* bias_tokens;
  const float* bias_values;
  int64_t bias_count;
  const uint8_t* forbidden;  // NULL, or `token_count` bytes: a token whose byte is not 0 is masked
} SsmrtSampling;

// It leaves the logits as they are, and takes the likeliest token.
#define SSMRT_SAMPLING_GREEDY {0, 0, 1, 0, 1, 0, 0, 0, -1, 0, 0, 0, 0, 0, 0, 0}

enum { SSMRT_MAX_LOGPROBS = 100 };
enum { SSMRT_LOGITS_NOT_FINITE = -1, SSMRT_NO_TOKEN_ALLOWED = -2, SSMRT_NOT_SAMPLED = -3 };

typedef struct {
  int32_t token;
  float value;
} SsmrtLogprob;

typedef struct {
  int32_t token;  // or one of the three negative values above
  // Of the unadjusted logits: the sampled token's, then the likeliest tokens', best first.
  SsmrtLogprob logprobs[1 + SSMRT_MAX_LOGPROBS];
} SsmrtSample;

// Samples the token at `position` from logits in host memory, as a step would.
SSMRT_EXPORT SsmrtStatus ssmrt_sample(const float* logits, int32_t token_count, int32_t position,
                                      const SsmrtSampling* sampling, SsmrtSample* sample);

// ---- Batches

typedef struct SsmrtBatch SsmrtBatch;

// One sequence's part in a step: any number of prompt tokens (prefill), or one token (decode).
typedef struct {
  // NULL stands for the one token that sequence number `previous` of the context's last step
  // samples. So a step can be submitted while the last one runs, and a GPU never waits for the
  // host.
  const int32_t* tokens;
  int32_t length, previous;
  int32_t past_length;  // the tokens that its slot and pages already hold; 0 starts afresh
  int32_t slot;
  const int32_t* pages;  // enough for past_length + length tokens
  int32_t page_count;
  int32_t output_rows;            // outputs are computed for this many of its last tokens
  const SsmrtSampling* sampling;  // NULL samples nothing; otherwise output_rows is at least 1
} SsmrtSequence;

SSMRT_EXPORT SsmrtStatus ssmrt_batch_create(SsmrtContext* context, SsmrtBatch** batch);
SSMRT_EXPORT void ssmrt_batch_release(SsmrtBatch* batch);

// Starts a step. On a GPU it returns at once, and a second batch may be submitted behind it.
// `outputs` is NULL, or a NULL-terminated list of the outputs that will be read. Whatever neither
// they nor sampling need is skipped, so a step that wants no logits does not run the head.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_submit(SsmrtBatch* batch, const SsmrtSequence* sequences,
                                            int32_t count, const char* const* outputs);

// Waits for the batch's step. There is a sample for each of its sequences, until it is submitted
// again.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_wait(SsmrtBatch* batch, const SsmrtSample** samples);

// Waits for the batch's step, and copies rows of an output into `bytes` of host memory. The rows
// are in the order of the sequences. Outputs last only until the context's next step is submitted.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_read(SsmrtBatch* batch, const char* output, int64_t first_row,
                                          int64_t rows, void* to, int64_t bytes);

#ifdef __cplusplus
}
#endif

#endif

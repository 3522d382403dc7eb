// ssmrt's C API: language models, modules and streams, on the CPU or a GPU.
//
//   model     a language model's compiled weights, on one device
//   context   memory for the state of several sequences, and a CUDA stream or a thread pool
//   sequence  tokens, and what the model remembers of them
//   batch     one step, for a caller that schedules sequences itself, as Python's engine does
//   module    any other exported model, run on tensors
//   stream    a module's state between the pieces of one signal
//
// Errors. No function throws or aborts. One that fails returns a status, sets the handle that it
// would have made to NULL, and ssmrt_last_error says why.
//
// Ownership. Release each handle once, in any order: a handle keeps alive what it was made from.
// Releasing NULL does nothing. No function keeps a pointer to its arguments unless it says so.
// Memory that a function returns belongs to the handle that was asked. Text and paths are UTF-8.
//
// Threads. Any thread may call any function. Calls on one context and on what was made from it run
// one after another, as do calls on one stream. All other calls run in parallel. Never release a
// handle that another thread is using, and use none in a forked child.
//
// Versions. SSMRT_API_VERSION rises whenever a struct changes. The caller passes it on opening a
// model or a module, and a library that cannot serve that version refuses.
#ifndef SSMRT_H_
#define SSMRT_H_

#include <stdint.h>

#define SSMRT_API_VERSION 2

#if !defined(_WIN32)
#define SSMRT_EXPORT __attribute__((visibility("default")))
#elif defined(SSMRT_BUILDING)
#define SSMRT_EXPORT __declspec(dllexport)
#else
#define SSMRT_EXPORT __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SSMRT_OK = 0,
  SSMRT_INVALID_ARGUMENT = 1,  // the call has changed nothing
  SSMRT_FAILED = 2,
  SSMRT_OUT_OF_MEMORY = 3,  // of the device, or a context has no slot or page left
  SSMRT_UNSUPPORTED = 4,    // the library cannot do this with this model or on this device
  SSMRT_OUT_OF_RANGE = 5,  // past the model's context limit, or a size that it was not exported for
  SSMRT_FILE_ERROR = 6,    // a file is missing, damaged, not writable, or of another kind or model
} SsmrtStatus;

// Why this thread's last failed call failed. The text lasts until its next failure.
SSMRT_EXPORT const char* ssmrt_last_error(void);

// The library's release, such as "0.1.0".
SSMRT_EXPORT const char* ssmrt_version(void);

struct OrtApiBase;
struct OrtSession;
struct OrtValue;

// The library links nothing of onnxruntime, and uses one copy of it for the life of the process. It
// takes the one that the process has loaded; or else that of the Python environment in which the
// library is installed; or else the system's. To choose another, pass its OrtGetApiBase() first.
SSMRT_EXPORT SsmrtStatus ssmrt_use_onnxruntime(const struct OrtApiBase* onnxruntime);

// Element types, by ONNX's numbers.
enum {
  SSMRT_FLOAT32 = 1,
  SSMRT_UINT8 = 2,
  SSMRT_INT8 = 3,
  SSMRT_UINT16 = 4,
  SSMRT_INT16 = 5,
  SSMRT_INT32 = 6,
  SSMRT_INT64 = 7,
  SSMRT_BOOL = 9,
  SSMRT_FLOAT16 = 10,
  SSMRT_FLOAT64 = 11,
  SSMRT_UINT32 = 12,
  SSMRT_UINT64 = 13,
  SSMRT_BFLOAT16 = 16,
};

// ---- Language models

typedef struct SsmrtModel SsmrtModel;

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
  const char* family;         // such as "mamba2"
  const char* tokenizer;      // "bytes"; "file" for the tokenizer.json beside the model; or NULL
  const char* chat_template;  // Jinja, or NULL
  const int32_t* end_tokens;
  int64_t end_token_count;
  int64_t context_limit;  // the most tokens in a sequence; 0 for no limit
  int64_t token_count;    // logits from here on are padding, and are never sampled
  int64_t vocabulary;     // the width of the logits
  int64_t page_size;      // tokens in a page of the KV cache; 0 for a model without one
  // A copy of a slot or page holds its row of each such pool end to end, in this order.
  const SsmrtTensorInfo* pools;
  // "logits", "hidden_states" (what the head reads), and any other outputs of the graph.
  const SsmrtTensorInfo* outputs;
  int32_t pool_count, output_count;
  // A context also keeps a ring of each slot's last inputs, which is no part of a copy.
  int64_t ring_bytes;
  int32_t max_drafts;  // in a chunk; 0 if the model's state cannot be undone on this device
} SsmrtModelInfo;

// Opens an exported folder or its model.onnx on "cpu", "cuda" or "cuda:N", and verifies the
// checksums of its weights. The files are not needed afterwards. Pass SSMRT_API_VERSION.
SSMRT_EXPORT SsmrtStatus ssmrt_model_open(uint32_t api_version, const char* path,
                                          const char* device, SsmrtModel** model);
SSMRT_EXPORT void ssmrt_model_release(SsmrtModel* model);

SSMRT_EXPORT SsmrtStatus ssmrt_model_info(const SsmrtModel* model, const SsmrtModelInfo** info);

// An entry of the file's metadata, or NULL if it has none for `key`. "ssmrt.language_model" is JSON
// with all that export recorded, such as the special tokens and the stop strings.
SSMRT_EXPORT SsmrtStatus ssmrt_model_metadata(const SsmrtModel* model, const char* key,
                                              const char** value);

// The other way to get a model, for a caller that has its own onnxruntime session: create an empty
// one, and give its id to SsmrtExecutionProvider as the option "model". The two then share their
// weights, and the model ends with the session, which must not be destroyed during a step. On the
// CPU, run the session once before making a context (empty inputs will do), as only a run reveals
// where its weights are.
SSMRT_EXPORT SsmrtStatus ssmrt_model_create(uint32_t api_version, SsmrtModel** model);
SSMRT_EXPORT SsmrtStatus ssmrt_model_id(const SsmrtModel* model, const char** id);

// ---- Contexts

typedef struct SsmrtContext SsmrtContext;

// 0 chooses each default.
typedef struct {
  int64_t slots;       // the most sequences that exist at once: 8
  int64_t pages;       // of the KV cache, which its sequences share: enough for 32,768 tokens
  int32_t state_type;  // of Mamba-2's state: SSMRT_FLOAT32, or on a GPU SSMRT_BFLOAT16
  int32_t threads;     // on the CPU, the caller's included: one for each core that it may use
} SsmrtContextOptions;

// `options` may be NULL. A context serves either sequences or batches, whichever is made first.
SSMRT_EXPORT SsmrtStatus ssmrt_context_create(SsmrtModel* model, const SsmrtContextOptions* options,
                                              SsmrtContext** context);
SSMRT_EXPORT void ssmrt_context_release(SsmrtContext* context);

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
  // The tokens so far, for the penalties. The first `prompt_length` of them count for the
  // repetition penalty alone. ssmrt_generate uses the sequence's own instead.
  const int32_t* history;
  int32_t history_length, prompt_length;
  const int32_t* bias_tokens;
  const float* bias_values;
  int64_t bias_count;
  // NULL, or a mask as llguidance and XGrammar write it: token t may be sampled if bit t % 8 of
  // byte t / 8 is set.
  const uint8_t* allowed;
  // Added to the position. With it, a prediction head draws the random numbers that its model will.
  int32_t position_offset;
} SsmrtSampling;

// It leaves the logits as they are, and takes the likeliest token.
#define SSMRT_SAMPLING_GREEDY {0, 0, 1, 0, 1, 0, 0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 0}

enum { SSMRT_MAX_LOGPROBS = 100 };
enum { SSMRT_LOGITS_NOT_FINITE = -1, SSMRT_NO_TOKEN_ALLOWED = -2, SSMRT_NOT_SAMPLED = -3 };

typedef struct {
  int32_t token;
  float value;
} SsmrtLogprob;

typedef struct {
  int32_t token;  // or, except from ssmrt_generate, one of the three negative values above
  // Of the unadjusted logits: the sampled token's, then the likeliest tokens', best first.
  SsmrtLogprob logprobs[1 + SSMRT_MAX_LOGPROBS];
} SsmrtSample;

// Samples the token at `position` from logits in host memory, as a step would.
SSMRT_EXPORT SsmrtStatus ssmrt_sample(const float* logits, int32_t token_count, int32_t position,
                                      const SsmrtSampling* sampling, SsmrtSample* sample);

// ---- Sequences
//
// Appending only stores tokens. The model reads them when something needs the result. No failure
// loses a sequence: if one spoils its state, the next call reads its tokens again.

typedef struct SsmrtSequence SsmrtSequence;

// An empty sequence, which holds one of the context's slots until it is released.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_create(SsmrtContext* context, SsmrtSequence** sequence);
// An independent copy in the same context. The two share the KV cache of their common tokens.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_fork(const SsmrtSequence* sequence, SsmrtSequence** fork);
SSMRT_EXPORT void ssmrt_sequence_release(SsmrtSequence* sequence);

SSMRT_EXPORT SsmrtStatus ssmrt_sequence_append(SsmrtSequence* sequence, const int32_t* tokens,
                                               int32_t count);
// Keeps the first `length` tokens. A recurrent model cannot undo a token, so it will read these
// again; to go back cheaply, fork beforehand.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_truncate(SsmrtSequence* sequence, int32_t length);
// All of its tokens, appended and generated. They last until the sequence next changes.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_tokens(const SsmrtSequence* sequence,
                                               const int32_t** tokens, int32_t* count);

// The files of Python's State.save and State.load, which only the same model takes. A failure to
// save leaves an earlier file as it was. A file holds the state before the last token, so saving
// right after ssmrt_logits makes a recurrent model read the sequence again.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_save(SsmrtSequence* sequence, const char* path);
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_load(SsmrtContext* context, const char* path,
                                             SsmrtSequence** sequence);

// The same bytes, for a caller that stores them elsewhere. `write` receives them in several parts,
// and returns 0, or anything else to fail.
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_write(SsmrtSequence* sequence,
                                              int32_t (*write)(void* user, const void* data,
                                                               int64_t bytes),
                                              void* user);
SSMRT_EXPORT SsmrtStatus ssmrt_sequence_read(SsmrtContext* context, const void* data, int64_t bytes,
                                             SsmrtSequence** sequence);

// ---- Generation

enum {
  SSMRT_FINISH_LENGTH = 1,   // `max_tokens`, or the model's context limit
  SSMRT_FINISH_END = 2,      // an end token, which is the reply's last
  SSMRT_FINISH_STOPPED = 3,  // `on_token` asked
};

typedef struct {
  SsmrtSequence* sequence;
  SsmrtSampling sampling;
  int32_t max_tokens;  // 0 only prefills
  int32_t ignore_end_tokens;
  // NULL, or called on the caller's thread with each token, once the sequence has it. Returns 0 to
  // go on. It may read the tokens of the context's sequences, and any call that would change one
  // fails.
  int32_t (*on_token)(void* user, const SsmrtSample* sample);
  void* user;
  // The results: how many tokens the sequence gained, even if the call failed; and why it ended.
  int32_t generated, finish_reason;
} SsmrtRequest;

// Sets what Python would use: the checkpoint's own sampling settings, a random seed, and at most
// 256 tokens.
SSMRT_EXPORT SsmrtStatus ssmrt_request_init(SsmrtRequest* request, SsmrtSequence* sequence);

// Appends a reply to each request's sequence. The sequences belong to one context, and share each
// step. The checkpoint's rules on tokens, such as banned ones, apply; its stop strings are left to
// the caller, who has the text. With nothing appended in between, a further call continues the
// reply.
SSMRT_EXPORT SsmrtStatus ssmrt_generate(SsmrtRequest* requests, int32_t count);

// For a caller that chooses tokens itself: `token_count` logits of the next token of each sequence,
// end to end. `logit_count` is the room in `logits`, and must be just that.
SSMRT_EXPORT SsmrtStatus ssmrt_logits(SsmrtSequence* const* sequences, int32_t count, float* logits,
                                      int64_t logit_count);

// ---- Batches
//
// Here the caller is the scheduler: it assigns slots and pages, and remembers each sequence's
// length. After a step fails with any status but SSMRT_INVALID_ARGUMENT, its sequences must start
// again from their first token or from a copy. The context stays usable.

typedef struct SsmrtBatch SsmrtBatch;

// One sequence's part in a step: any number of prompt tokens (prefill), or one token (decode), or
// a few tokens of which the last are drafts (speculative decoding).
typedef struct {
  // NULL stands for the one token that chunk number `previous` of the context's last step samples.
  // So a step can be submitted while the last one runs, and a GPU never waits for the host. That
  // chunk must have had no drafts.
  const int32_t* tokens;
  int32_t length, previous;
  int32_t past_length;  // the tokens that its slot and pages already hold; 0 starts afresh
  int32_t slot;
  const int32_t* pages;  // enough for past_length + length tokens
  int32_t page_count;
  int32_t output_rows;  // outputs are computed for this many of its last tokens
  // NULL samples nothing. Otherwise it holds 1 + drafts entries, for the token after the last sure
  // one and after each draft, and output_rows is at least that many.
  const SsmrtSampling* sampling;
  // This many of its last tokens can be undone at no cost: the slot's next `past_length` may leave
  // out any number of them. If it is not 0, drafts < length <= 1 + the model's `max_drafts`.
  int32_t drafts;
} SsmrtChunk;

SSMRT_EXPORT SsmrtStatus ssmrt_batch_create(SsmrtContext* context, SsmrtBatch** batch);
SSMRT_EXPORT void ssmrt_batch_release(SsmrtBatch* batch);

// Starts a step. On a GPU it returns at once, and a second batch may be submitted behind it.
// `outputs` is NULL, or a NULL-terminated list of the outputs that will be read. Whatever neither
// they nor sampling need is skipped, so a step that wants no logits does not run the head.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_submit(SsmrtBatch* batch, const SsmrtChunk* chunks,
                                            int32_t count, const char* const* outputs);

// Samples the context's last step, if its chunks had no `sampling` and it names the output
// "logits". So the host can work out masks and histories while the forward pass runs. `samplings`
// has `count` entries, 1 + drafts for each chunk, of which NULL samples nothing.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_sample(SsmrtBatch* batch,
                                            const SsmrtSampling* const* samplings, int64_t count);

// Makes the outputs of the context's last step last until its batch is submitted again.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_keep(SsmrtBatch* batch);

// For a prediction head (prediction_head.onnx), before each step: the state before each of its
// tokens, in the order of the chunks. That is a row of its model's output "token_states", or of its
// own "hidden_states". `count` is the number of floats.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_set_token_states(SsmrtBatch* batch, const float* states,
                                                      int64_t count);

// Waits for the batch's step. There are 1 + drafts samples for each of its chunks, end to end,
// until it is submitted again.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_wait(SsmrtBatch* batch, const SsmrtSample** samples);

// Waits for the batch's step, and copies rows of an output into `bytes` of host memory. The rows
// are in the order of the chunks. Unless kept, outputs last only until the context's next step.
SSMRT_EXPORT SsmrtStatus ssmrt_batch_read(SsmrtBatch* batch, const char* output, int64_t first_row,
                                          int64_t rows, void* to, int64_t bytes);

// Gives a slot's length after a chunk with drafts, as the `past_length` of its next chunk would.
// Until one of the two has, the slot cannot be copied. It does nothing to a slot without drafts.
SSMRT_EXPORT SsmrtStatus ssmrt_context_truncate(SsmrtContext* context, int32_t slot,
                                                int32_t length);

// Copy `count` slots or pages (`kind` is SSMRT_SLOTS or SSMRT_PAGES) to or from host memory, after
// the steps in flight. Each copy has `bytes_each` bytes.
SSMRT_EXPORT SsmrtStatus ssmrt_context_read(SsmrtContext* context, int32_t kind,
                                            const int32_t* indices, int64_t count,
                                            void* const* copies, int64_t bytes_each);
SSMRT_EXPORT SsmrtStatus ssmrt_context_write(SsmrtContext* context, int32_t kind,
                                             const int32_t* indices, int64_t count,
                                             const void* const* copies, int64_t bytes_each);

// Copies page from[i] to page to[i] on the device, behind the steps in flight and without waiting.
SSMRT_EXPORT SsmrtStatus ssmrt_context_copy_pages(SsmrtContext* context, const int32_t* from,
                                                  const int32_t* to, int64_t count);

// A copy of one slot in the device's memory. Saving one slot and restoring into another forks a
// recurrent state without a trip to the host. Both queue behind the steps in flight.
typedef struct SsmrtSnapshot SsmrtSnapshot;

SSMRT_EXPORT SsmrtStatus ssmrt_snapshot_create(SsmrtContext* context, SsmrtSnapshot** snapshot);
SSMRT_EXPORT void ssmrt_snapshot_release(SsmrtSnapshot* snapshot);
SSMRT_EXPORT SsmrtStatus ssmrt_snapshot_save(SsmrtSnapshot* snapshot, int32_t slot);
SSMRT_EXPORT SsmrtStatus ssmrt_snapshot_restore(const SsmrtSnapshot* snapshot, int32_t slot);

// ---- Modules

typedef struct SsmrtModule SsmrtModule;

// A contiguous tensor in host memory.
typedef struct {
  const char* name;  // an input without one is the model's input at the same position
  const void* data;
  int64_t bytes;
  const int64_t* shape;
  int32_t rank;
  int32_t element_type;
  const struct OrtValue* value;  // NULL, or an input in any memory that replaces all but the name
} SsmrtTensor;

// A run's results, in the model's order.
typedef struct {
  const SsmrtTensor* tensors;
  int32_t count;
} SsmrtOutputs;

SSMRT_EXPORT void ssmrt_outputs_release(const SsmrtOutputs* outputs);

typedef struct {
  // These have no data, and -1 for each free size. The state is not among them.
  const SsmrtTensor* inputs;
  const SsmrtTensor* outputs;
  int32_t input_count, output_count;
  int32_t has_state;  // whether it can stream
} SsmrtModuleInfo;

// Opens an ONNX file or an exported folder, as ssmrt_model_open does. `threads` may be 0, as for a
// context. "cuda" needs an onnxruntime that has its CUDA provider.
SSMRT_EXPORT SsmrtStatus ssmrt_module_open(uint32_t api_version, const char* path,
                                           const char* device, int32_t threads,
                                           SsmrtModule** module);

// A module that runs on the caller's own session, with any provider. The session must outlive it
// and its streams.
SSMRT_EXPORT SsmrtStatus ssmrt_module_from_session(uint32_t api_version,
                                                   const struct OrtApiBase* onnxruntime,
                                                   struct OrtSession* session,
                                                   SsmrtModule** module);
SSMRT_EXPORT void ssmrt_module_release(SsmrtModule* module);

SSMRT_EXPORT SsmrtStatus ssmrt_module_info(const SsmrtModule* module, const SsmrtModuleInfo** info);
// As for a model. "ssmrt.module" has the conditions on sizes and a stream's latency, and
// "ssmrt.task" the labels and the preprocessing.
SSMRT_EXPORT SsmrtStatus ssmrt_module_metadata(const SsmrtModule* module, const char* key,
                                               const char** value);

// Runs on all of its inputs. A module that has state takes them as one whole signal.
SSMRT_EXPORT SsmrtStatus ssmrt_module_run(const SsmrtModule* module, const SsmrtTensor* inputs,
                                          int32_t count, const SsmrtOutputs** outputs);

// ---- Streams
//
// A language model can be a module too, for a provider other than ours. Its stream takes int64
// tokens, gives the logits of the next one, and is empty again after a run fails. Without tokens,
// a flush gives no tensors.

typedef struct SsmrtStream SsmrtStream;

// Zero state for `batch` signals, in host memory.
SSMRT_EXPORT SsmrtStatus ssmrt_stream_create(const SsmrtModule* module, int64_t batch,
                                             SsmrtStream** stream);
SSMRT_EXPORT SsmrtStatus ssmrt_stream_fork(const SsmrtStream* stream, SsmrtStream** fork);
SSMRT_EXPORT void ssmrt_stream_release(SsmrtStream* stream);

// Gives the output steps that this piece makes final, which may be none. A piece that fails leaves
// the stream as it was.
SSMRT_EXPORT SsmrtStatus ssmrt_stream_feed(SsmrtStream* stream, const SsmrtTensor* inputs,
                                           int32_t count, const SsmrtOutputs** outputs);

// Ends the signal, after a last piece unless `count` is 0, and resets the stream. It gives the
// steps that were held back, which may be none.
SSMRT_EXPORT SsmrtStatus ssmrt_stream_flush(SsmrtStream* stream, const SsmrtTensor* inputs,
                                            int32_t count, const SsmrtOutputs** outputs);
SSMRT_EXPORT SsmrtStatus ssmrt_stream_reset(SsmrtStream* stream);

#ifdef __cplusplus
}
#endif

#endif

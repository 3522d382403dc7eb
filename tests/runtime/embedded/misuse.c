// Misuses sequences, modules and streams, and shares them between threads:
// misuse MODEL DEVICE STREAM.onnx. MODEL has a vocabulary of 64 and a KV cache.
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "expect.h"

enum { kVocabulary = 64, kPrompt = 70, kReply = 12, kThreads = 4 };
static int32_t prompt[kPrompt];

static SsmrtSequence* prompted(SsmrtContext* context) {
  SsmrtSequence* sequence;
  OK(ssmrt_sequence_create(context, &sequence));
  OK(ssmrt_sequence_append(sequence, prompt, kPrompt));
  return sequence;
}

static SsmrtRequest greedy(SsmrtSequence* sequence) {
  const SsmrtRequest request = {sequence, SSMRT_SAMPLING_GREEDY, kReply, 1, NULL, NULL, 0, 0};
  return request;
}

static void expect_same_tokens(const SsmrtSequence* one, const SsmrtSequence* other) {
  const int32_t* tokens[2];
  int32_t counts[2];
  OK(ssmrt_sequence_tokens(one, &tokens[0], &counts[0]));
  OK(ssmrt_sequence_tokens(other, &tokens[1], &counts[1]));
  EXPECT(counts[0], counts[1]);
  EXPECT(0, memcmp(tokens[0], tokens[1], counts[0] * sizeof(int32_t)));
}

static void open_badly(const char* path, const char* device, const char* stream_path) {
  SsmrtModel* model;
  SsmrtModule* module;
  EXPECT(SSMRT_UNSUPPORTED, ssmrt_model_open(SSMRT_API_VERSION + 1, path, device, &model));
  EXPECT(SSMRT_UNSUPPORTED, ssmrt_model_open(SSMRT_API_VERSION, stream_path, device, &model));
  EXPECT(SSMRT_FILE_ERROR, ssmrt_model_open(SSMRT_API_VERSION, "", device, &model));
  EXPECT(1, model == NULL);
  const char* const devices[] = {"abacus", "", "cuda:", "cuda:-1", "cuda:99999999999", "0", NULL};
  for (int i = 0; i < 7; ++i)
    REFUSED(ssmrt_model_open(SSMRT_API_VERSION, path, devices[i], &model));
  REFUSED(ssmrt_model_open(SSMRT_API_VERSION, NULL, device, &model));
  REFUSED(ssmrt_model_open(SSMRT_API_VERSION, path, device, NULL));
  REFUSED(ssmrt_module_open(SSMRT_API_VERSION, stream_path, "cpu", -1, &module));
  REFUSED(ssmrt_module_from_session(SSMRT_API_VERSION, NULL, NULL, &module));
  REFUSED(ssmrt_use_onnxruntime(NULL));
}

static void pass_null(SsmrtModel* model, SsmrtContext* context, SsmrtSequence* sequence) {
  const SsmrtModelInfo* info;
  const SsmrtModuleInfo* module_info;
  const SsmrtOutputs* outputs;
  const char* text;
  const int32_t* tokens;
  SsmrtSequence* made;
  SsmrtStream* stream;
  SsmrtRequest request = greedy(NULL);
  float logits[kVocabulary];
  int32_t count;
  REFUSED(ssmrt_model_info(NULL, &info));
  REFUSED(ssmrt_model_metadata(model, NULL, &text));
  REFUSED(ssmrt_context_create(NULL, NULL, &context));
  REFUSED(ssmrt_sequence_create(NULL, &made));
  REFUSED(ssmrt_sequence_fork(NULL, &made));
  REFUSED(ssmrt_sequence_fork(sequence, NULL));
  REFUSED(ssmrt_sequence_append(NULL, prompt, 1));
  REFUSED(ssmrt_sequence_append(sequence, NULL, 1));
  REFUSED(ssmrt_sequence_truncate(NULL, 0));
  REFUSED(ssmrt_sequence_tokens(sequence, NULL, &count));
  REFUSED(ssmrt_sequence_tokens(sequence, &tokens, NULL));
  REFUSED(ssmrt_sequence_save(sequence, NULL));
  REFUSED(ssmrt_sequence_write(sequence, NULL, NULL));
  REFUSED(ssmrt_sequence_load(context, NULL, &made));
  REFUSED(ssmrt_sequence_read(context, NULL, 1, &made));
  REFUSED(ssmrt_request_init(NULL, sequence));
  REFUSED(ssmrt_request_init(&request, NULL));
  REFUSED(ssmrt_generate(NULL, 1));
  REFUSED(ssmrt_generate(&request, 1));
  REFUSED(ssmrt_logits(NULL, 1, logits, kVocabulary));
  REFUSED(ssmrt_logits(&sequence, 1, NULL, kVocabulary));
  REFUSED(ssmrt_module_info(NULL, &module_info));
  REFUSED(ssmrt_module_metadata(NULL, "", &text));
  REFUSED(ssmrt_module_run(NULL, NULL, 0, &outputs));
  REFUSED(ssmrt_stream_create(NULL, 1, &stream));
  REFUSED(ssmrt_stream_fork(NULL, &stream));
  REFUSED(ssmrt_stream_feed(NULL, NULL, 0, &outputs));
  REFUSED(ssmrt_stream_flush(NULL, NULL, 0, &outputs));
  REFUSED(ssmrt_stream_reset(NULL));
  ssmrt_sequence_release(NULL);
  ssmrt_module_release(NULL);
  ssmrt_stream_release(NULL);
  ssmrt_outputs_release(NULL);
}

// It tries to change its own sequence, and then releases it.
static int32_t meddle(void* user, const SsmrtSample* sample) {
  SsmrtSequence** const sequence = user;
  if (!*sequence) return 0;
  SsmrtRequest request = greedy(*sequence);
  REFUSED(ssmrt_sequence_append(*sequence, &sample->token, 1));
  REFUSED(ssmrt_generate(&request, 1));
  expect_same_tokens(*sequence, *sequence);
  ssmrt_sequence_release(*sequence);
  *sequence = NULL;
  return 0;
}

static void pass_bad_values(SsmrtModel* model, SsmrtContext* context, SsmrtSequence* sequence) {
  const int32_t bad_ids[] = {1, kVocabulary, 1, -1, 1, INT32_MIN};
  for (int i = 0; i < 3; ++i) REFUSED(ssmrt_sequence_append(sequence, bad_ids + 2 * i, 2));
  REFUSED(ssmrt_sequence_append(sequence, prompt, -1));
  REFUSED(ssmrt_sequence_truncate(sequence, -1));
  REFUSED(ssmrt_sequence_truncate(sequence, kPrompt + 1));
  float logits[kVocabulary];
  REFUSED(ssmrt_logits(&sequence, 1, logits, kVocabulary - 1));
  REFUSED(ssmrt_logits(&sequence, 0, logits, 0));

  SsmrtRequest bad[7];
  for (int i = 0; i < 7; ++i) bad[i] = greedy(sequence);
  REFUSED(ssmrt_generate(bad, 2));  // the same sequence twice
  REFUSED(ssmrt_generate(bad, -1));
  bad[0].max_tokens = -1;
  bad[1].sampling.temperature = NAN;
  bad[6].sampling.repetition_penalty = 0;
  bad[2].sampling.logprobs = SSMRT_MAX_LOGPROBS + 1;
  bad[3].sampling.bias_count = 1;
  bad[4].sampling.bias_count = 2;
  bad[4].sampling.bias_tokens = bad_ids;
  bad[4].sampling.bias_values = memset(logits, 0, sizeof logits);
  OK(ssmrt_sequence_create(context, &bad[5].sequence));  // which is empty
  for (int i = 0; i < 7; ++i) REFUSED(ssmrt_generate(&bad[i], 1));
  ssmrt_sequence_release(bad[5].sequence);

  SsmrtContext* other;
  SsmrtBatch* batch;
  const SsmrtContextOptions negative = {-1, 0, 0, 0};
  REFUSED(ssmrt_batch_create(context, &batch));
  REFUSED(ssmrt_context_create(model, &negative, &other));
  OK(ssmrt_context_create(model, NULL, &other));
  SsmrtSequence* stranger = prompted(other);
  ssmrt_context_release(other);
  SsmrtRequest mixed[] = {greedy(stranger), greedy(sequence)};
  REFUSED(ssmrt_generate(mixed, 2));
  mixed[0].on_token = meddle;
  mixed[0].user = &stranger;
  OK(ssmrt_generate(mixed, 1));
  EXPECT(kReply, mixed[0].generated);
}

typedef struct {
  unsigned char* data;
  int64_t size;
} Bytes;

static int32_t collect(void* user, const void* data, int64_t size) {
  Bytes* const bytes = user;
  bytes->data = realloc(bytes->data, bytes->size + size);
  memcpy(bytes->data + bytes->size, data, size);
  bytes->size += size;
  return 0;
}

// Gives a file the checksum of what it now holds, so that the damage reaches the parser.
static void mend_checksum(Bytes bytes) {
  uint32_t crc = ~0u;
  for (int64_t at = 24; at < bytes.size; ++at) {
    crc ^= bytes.data[at];
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  crc = ~crc;
  memcpy(bytes.data + 20, &crc, 4);
}

static void damage_states(SsmrtContext* context, SsmrtSequence* sequence) {
  Bytes saved = {NULL, 0};
  SsmrtSequence* loaded;
  OK(ssmrt_sequence_write(sequence, collect, &saved));
  for (int64_t size = 0; size < saved.size; size += 1 + size / 3) {
    EXPECT(SSMRT_FILE_ERROR, ssmrt_sequence_read(context, saved.data, size, &loaded));
  }
  uint64_t header = 0;
  memcpy(&header, saved.data + 12, 8);
  int refused = 0;
  for (uint64_t at = 8; at < 24 + header; ++at) {
    const unsigned char kept = saved.data[at];
    saved.data[at] = "9-[\"{}.e\xff"[at % 9];
    mend_checksum(saved);
    const SsmrtStatus status = ssmrt_sequence_read(context, saved.data, saved.size, &loaded);
    EXPECT(1, status == SSMRT_OK || status == SSMRT_FILE_ERROR || status == SSMRT_UNSUPPORTED);
    refused += status != SSMRT_OK;
    ssmrt_sequence_release(loaded);
    saved.data[at] = kept;
  }
  EXPECT(1, refused > (int)header / 2);
  mend_checksum(saved);
  saved.data[saved.size - 1] ^= 1;
  EXPECT(SSMRT_FILE_ERROR, ssmrt_sequence_read(context, saved.data, saved.size, &loaded));
  free(saved.data);
}

static float frames[8];
static const int64_t kFrameShape[] = {1, 2, 4};
static const SsmrtTensor kPiece = {NULL, frames,        sizeof frames, kFrameShape,
                                   3,    SSMRT_FLOAT32, NULL};

static void pass_bad_tensors(SsmrtModule* module, SsmrtStream* stream) {
  const int64_t negative[] = {-1, -2, 4}, huge[] = {1LL << 62, 1LL << 62, 4}, rows[] = {2, 1, 4};
  SsmrtTensor bad[10];
  for (int i = 0; i < 10; ++i) bad[i] = kPiece;
  bad[0].data = NULL;
  bad[1].data = (const char*)frames + 1;
  bad[2].bytes -= 4;
  bad[3].shape = NULL;
  bad[4].shape = negative;
  bad[5].shape = huge;
  bad[6].rank = -1;
  bad[7].rank = 2;
  bad[8].element_type = 99;
  bad[9].name = "y";
  const SsmrtOutputs* outputs;
  for (int i = 0; i < 10; ++i) {
    REFUSED(ssmrt_module_run(module, &bad[i], 1, &outputs));
    REFUSED(ssmrt_stream_flush(stream, &bad[i], 1, &outputs));
  }
  bad[0] = kPiece;
  bad[0].shape = rows;
  REFUSED(ssmrt_stream_feed(stream, bad, 1, &outputs));
  REFUSED(ssmrt_stream_feed(stream, bad, 2, &outputs));
  REFUSED(ssmrt_stream_feed(stream, NULL, 1, &outputs));
  REFUSED(ssmrt_stream_create(module, 0, &stream));
  EXPECT(SSMRT_OUT_OF_MEMORY, ssmrt_stream_create(module, INT64_MAX, &stream));
}

typedef struct {
  SsmrtSequence *prompted, *answered, *common;
  SsmrtStream* stream;
} Shared;

// Every thread forks one sequence, extends another, and feeds one stream.
static void* share(void* argument) {
  const Shared* const shared = argument;
  for (int round = 0; round < 3; ++round) {
    SsmrtSequence* own;
    OK(ssmrt_sequence_fork(shared->prompted, &own));
    SsmrtRequest requests[] = {greedy(own), greedy(shared->common)};
    requests[1].max_tokens = 1;
    OK(ssmrt_generate(requests, 2));
    expect_same_tokens(own, shared->answered);
    ssmrt_sequence_release(own);
    const SsmrtOutputs* outputs;
    OK(ssmrt_stream_feed(shared->stream, &kPiece, 1, &outputs));
    ssmrt_outputs_release(outputs);
  }
  return NULL;
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  for (int i = 0; i < kPrompt; ++i) prompt[i] = i * 7 % kVocabulary;
  open_badly(arguments[1], arguments[2], arguments[3]);

  SsmrtModel* model;
  SsmrtContext* context;
  SsmrtModule* module;
  const SsmrtContextOptions options = {3 + kThreads, 0, 0, 2};
  OK(ssmrt_model_open(SSMRT_API_VERSION, arguments[1], arguments[2], &model));
  OK(ssmrt_context_create(model, &options, &context));
  OK(ssmrt_module_open(SSMRT_API_VERSION, arguments[3], "cpu", 1, &module));
  Shared shared = {prompted(context), prompted(context), prompted(context), NULL};
  OK(ssmrt_stream_create(module, 1, &shared.stream));
  SsmrtRequest request = greedy(shared.answered);
  OK(ssmrt_generate(&request, 1));

  pass_null(model, context, shared.prompted);
  pass_bad_values(model, context, shared.prompted);
  damage_states(context, shared.prompted);
  pass_bad_tensors(module, shared.stream);
  ssmrt_model_release(model);
  ssmrt_context_release(context);
  ssmrt_module_release(module);

  // After all that, the sequence still gives the same reply, to every thread.
  pthread_t threads[kThreads];
  for (int i = 0; i < kThreads; ++i) EXPECT(0, pthread_create(&threads[i], NULL, share, &shared));
  for (int i = 0; i < kThreads; ++i) EXPECT(0, pthread_join(threads[i], NULL));
  expect_same_tokens(shared.common, shared.answered);  // 3 * kThreads tokens, one at a time
  ssmrt_sequence_release(shared.prompted);
  ssmrt_sequence_release(shared.answered);
  ssmrt_sequence_release(shared.common);
  ssmrt_stream_release(shared.stream);
  return 0;
}

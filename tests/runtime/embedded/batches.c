// Schedules batches as an engine would, and misuses them: batches MODEL.onnx DEVICE WEIGHTS.
// It prints the sizes of the structs and then lines of tokens, which test_c_programs.py compares.
#include <pthread.h>
#include <string.h>

#include "expect.h"

enum { kPrompt = 70, kReply = 20, kSlots = 3, kPages = 6 };
static const int32_t kPagesOf[kSlots][2] = {{4, 1}, {0, 5}, {2, 3}};
static int32_t prompt[kPrompt];

static SsmrtChunk chunk(const int32_t* tokens, int32_t length, int32_t past_length, int32_t slot,
                        const SsmrtSampling* sampling) {
  const SsmrtChunk sequence = {tokens,           length,   0, past_length, slot, kPagesOf[slot], 2,
                               sampling != NULL, sampling, 0};
  return sequence;
}

static int64_t row_bytes(const SsmrtModelInfo* info, int32_t kind) {
  int64_t bytes = 0;
  for (int pool = 0; pool < info->pool_count; ++pool) {
    const SsmrtTensorInfo* tensor = &info->pools[pool];
    int64_t size = tensor->element_type == SSMRT_FLOAT32 ? 4 : 2;
    for (int axis = 0; axis < tensor->row_rank; ++axis) size *= tensor->row_shape[axis];
    if (tensor->first_axis == kind) bytes += size;
  }
  return bytes;
}

// Prefills all of the prompt but its last token into slot 0, and copies that to slot 1.
static void prefill_and_fork(SsmrtContext* context, SsmrtBatch* batch, const SsmrtModelInfo* info) {
  const SsmrtChunk first = chunk(prompt, kPrompt - 1, 0, 0, NULL);
  const SsmrtSample* samples;
  OK(ssmrt_batch_submit(batch, &first, 1, NULL));
  OK(ssmrt_batch_wait(batch, &samples));
  EXPECT(SSMRT_NOT_SAMPLED, samples[0].token);

  SsmrtSnapshot* state;
  OK(ssmrt_snapshot_create(context, &state));
  REFUSED(ssmrt_snapshot_restore(state, 1));
  REFUSED(ssmrt_snapshot_save(state, kSlots));
  OK(ssmrt_snapshot_save(state, 0));
  OK(ssmrt_snapshot_restore(state, 1));
  ssmrt_snapshot_release(state);

  const int64_t bytes = row_bytes(info, SSMRT_PAGES);
  void* pages[2] = {malloc(bytes), malloc(bytes)};
  REFUSED(ssmrt_context_read(context, SSMRT_PAGES, kPagesOf[0], 2, pages, bytes - 1));
  OK(ssmrt_context_read(context, SSMRT_PAGES, kPagesOf[0], 2, pages, bytes));
  OK(ssmrt_context_write(context, SSMRT_PAGES, kPagesOf[1], 1, (const void**)pages, bytes));
  REFUSED(ssmrt_context_copy_pages(context, kPagesOf[0], kPagesOf[0], 1));
  REFUSED(ssmrt_context_copy_pages(context, kPagesOf[0], (const int32_t[]){kPages}, 1));
  OK(ssmrt_context_copy_pages(context, &kPagesOf[0][1], &kPagesOf[1][1], 1));
  free(pages[0]);
  free(pages[1]);
}

// None of these may change a sequence.
static void misuse(SsmrtBatch* batch, const SsmrtModelInfo* info) {
  SsmrtSampling sampling = SSMRT_SAMPLING_GREEDY;
  const int32_t bad_id = (int32_t)info->vocabulary, bad_pages[] = {0, kPages};
  const SsmrtChunk good = chunk(prompt, 1, kPrompt - 1, 0, &sampling);
  SsmrtChunk bad[9];
  for (int i = 0; i < 9; ++i) bad[i] = good;
  bad[0].tokens = &bad_id;
  bad[1].tokens = NULL;  // the last step sampled nothing
  bad[2].length = 0;
  bad[3].slot = kSlots;
  bad[4].past_length = -1;
  bad[5].page_count = 1;
  bad[6].pages = bad_pages;
  bad[7].output_rows = 2;
  bad[8].past_length = INT32_MAX;
  for (int i = 0; i < 9; ++i) REFUSED(ssmrt_batch_submit(batch, &bad[i], 1, NULL));

  const SsmrtChunk twice[] = {good, good};
  const char* const unknown[] = {"embeddings", NULL};
  float logit;
  REFUSED(ssmrt_batch_submit(batch, twice, 2, NULL));
  REFUSED(ssmrt_batch_submit(batch, &good, 0, NULL));
  REFUSED(ssmrt_batch_submit(batch, &good, kSlots + 1, NULL));
  REFUSED(ssmrt_batch_submit(batch, &good, 1, unknown));
  REFUSED(ssmrt_batch_submit(batch, NULL, 1, NULL));
  REFUSED(ssmrt_batch_submit(NULL, &good, 1, NULL));
  REFUSED(ssmrt_batch_read(batch, "logits", 0, 1, &logit, sizeof logit));
  const SsmrtSampling* const later[] = {&sampling, &sampling};
  REFUSED(ssmrt_batch_sample(batch, later, 1));  // the last step has no logits
  REFUSED(ssmrt_batch_sample(batch, later, 2));
  REFUSED(ssmrt_batch_set_token_states(batch, &logit, 1));
  sampling.top_p = 2;
  REFUSED(ssmrt_batch_submit(batch, &good, 1, NULL));
}

typedef struct {
  SsmrtContext* context;
  const SsmrtModelInfo* info;
  int32_t replies[2][kReply];
} Work;

// A greedy and a seeded reply, each step submitted before the last one's tokens are read.
static void* generate(void* argument) {
  Work* work = argument;
  SsmrtBatch* batches[2];
  for (int i = 0; i < 2; ++i) OK(ssmrt_batch_create(work->context, &batches[i]));
  prefill_and_fork(work->context, batches[0], work->info);
  misuse(batches[0], work->info);
  SsmrtSequence* sequence;
  REFUSED(ssmrt_sequence_create(work->context, &sequence));
  ssmrt_context_release(work->context);  // the batches keep it

  SsmrtSampling samplings[2] = {SSMRT_SAMPLING_GREEDY, SSMRT_SAMPLING_GREEDY};
  samplings[1].seed = 7;
  samplings[1].temperature = 1.5f;
  samplings[1].top_k = 20;
  for (int step = 0; step <= kReply; ++step) {
    SsmrtChunk sequences[2];
    for (int i = 0; i < 2; ++i) {
      const int32_t* token = step == 0 ? &prompt[kPrompt - 1] : NULL;
      sequences[i] = chunk(token, 1, kPrompt - 1 + step, i, &samplings[i]);
      sequences[i].previous = i;
    }
    if (step < kReply) OK(ssmrt_batch_submit(batches[step % 2], sequences, 2, NULL));
    if (step == 0) continue;
    const SsmrtSample* samples;
    OK(ssmrt_batch_wait(batches[(step - 1) % 2], &samples));
    for (int i = 0; i < 2; ++i) work->replies[i][step - 1] = samples[i].token;
  }
  for (int i = 0; i < 2; ++i) ssmrt_batch_release(batches[i]);
  return NULL;
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  for (int i = 0; i < kPrompt; ++i) prompt[i] = i * 7 % 64;
  printf("%zu %zu %zu %zu %zu %zu\n", sizeof(SsmrtTensorInfo), sizeof(SsmrtModelInfo),
         sizeof(SsmrtContextOptions), sizeof(SsmrtSampling), sizeof(SsmrtChunk),
         sizeof(SsmrtSample));

  SsmrtModel* model;
  const SsmrtModelInfo* info;
  OK(ssmrt_model_create(SSMRT_API_VERSION, &model));
  REFUSED(ssmrt_model_info(model, &info));
  ssmrt_model_release(model);
  OK(ssmrt_model_open(SSMRT_API_VERSION, arguments[1], arguments[2], &model));
  OK(ssmrt_model_info(model, &info));
  EXPECT(0, fclose(fopen(arguments[3], "w")));  // a loaded model does not need its weights' file

  // Two threads, each with its own context on the one model.
  const SsmrtContextOptions options = {kSlots, kPages, 0, 2}, huge = {1LL << 60, kPages, 0, 1};
  Work works[2];
  pthread_t threads[2];
  EXPECT(SSMRT_OUT_OF_MEMORY, ssmrt_context_create(model, &huge, &works[0].context));
  for (int i = 0; i < 2; ++i) {
    works[i].info = info;
    OK(ssmrt_context_create(model, &options, &works[i].context));
    EXPECT(0, pthread_create(&threads[i], NULL, generate, &works[i]));
  }
  for (int i = 0; i < 2; ++i) EXPECT(0, pthread_join(threads[i], NULL));
  ssmrt_model_release(model);

  EXPECT(0, memcmp(works[0].replies, works[1].replies, sizeof works[0].replies));
  for (int i = 0; i < 2 * kReply; ++i) {
    printf("%d%c", works[0].replies[i / kReply][i % kReply], (i + 1) % kReply ? ' ' : '\n');
  }
  return 0;
}

// Greedy decoding through the C API: c_api_decode MODEL DEVICE THREADS BATCH TOKENS.
// For each line of standard input, it prints the seconds that decoding took and the first reply.
#include <ssmrt/ssmrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kPrompt = 8 };

static void check(SsmrtStatus status) {
  if (status == SSMRT_OK) return;
  fprintf(stderr, "error: %s\n", ssmrt_last_error());
  exit(2);
}

static double now(void) {
  struct timespec time;
  timespec_get(&time, TIME_UTC);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int32_t note_first_token(void* start, const SsmrtSample* sample) {
  (void)sample;
  if (*(double*)start == 0) *(double*)start = now();
  return 0;
}

static void decode(SsmrtContext* context, int batch, int32_t max_tokens) {
  SsmrtRequest* const requests = calloc(batch, sizeof *requests);
  double start = 0;
  for (int32_t row = 0; row < batch; ++row) {
    SsmrtSequence* sequence;
    check(ssmrt_sequence_create(context, &sequence));
    for (int32_t token = row; token < row + kPrompt; ++token) {
      check(ssmrt_sequence_append(sequence, &token, 1));
    }
    requests[row] = (SsmrtRequest){
        sequence, SSMRT_SAMPLING_GREEDY, max_tokens, 1, note_first_token, &start, 0, 0};
  }
  check(ssmrt_generate(requests, batch));
  printf("%f", now() - start);
  const int32_t* tokens;
  int32_t count;
  check(ssmrt_sequence_tokens(requests[0].sequence, &tokens, &count));
  for (int32_t at = kPrompt; at < count; ++at) printf(" %d", tokens[at]);
  printf("\n");
  fflush(stdout);
  for (int row = 0; row < batch; ++row) ssmrt_sequence_release(requests[row].sequence);
  free(requests);
}

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  SsmrtModel* model;
  SsmrtContext* context;
  const SsmrtContextOptions options = {.slots = atoi(argv[4]), .threads = atoi(argv[3])};
  check(ssmrt_model_open(SSMRT_API_VERSION, argv[1], argv[2], &model));
  check(ssmrt_context_create(model, &options, &context));
  while (getchar() == '\n') decode(context, atoi(argv[4]), atoi(argv[5]));
  ssmrt_context_release(context);
  ssmrt_model_release(model);
  return 0;
}

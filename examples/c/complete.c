// Greedy text from a model whose tokens are bytes, such as the export of examples/checkpoint.
// With a state file, it carries on from the last run, and saves this one for the next.
#include <ssmrt/ssmrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(SsmrtStatus status) {
  if (status == SSMRT_OK) return;
  fprintf(stderr, "error: %s\n", ssmrt_last_error());
  exit(2);
}

static int32_t print_token(void* file, const SsmrtSample* sample) {
  if (sample->token < 256) fputc(sample->token, file);  // any other is an end token
  return fflush(file);
}

int main(int argc, char** argv) {
  if (argc < 4 || argc > 6) {
    fprintf(stderr, "usage: complete MODEL PROMPT TOKENS [DEVICE [STATE]]\n");
    return 2;
  }
  const char* const device = argc > 4 ? argv[4] : "cpu";
  const char* const state = argc > 5 ? argv[5] : NULL;

  SsmrtModel* model;
  const SsmrtModelInfo* info;
  check(ssmrt_model_open(SSMRT_API_VERSION, argv[1], device, &model));
  check(ssmrt_model_info(model, &info));
  if (!info->tokenizer || strcmp(info->tokenizer, "bytes") != 0) {
    fprintf(stderr, "error: this model's tokens are not bytes; see examples/chat\n");
    return 2;
  }

  SsmrtContext* context;
  SsmrtSequence* sequence;
  FILE* const saved = state ? fopen(state, "rb") : NULL;
  check(ssmrt_context_create(model, NULL, &context));
  check(saved ? ssmrt_sequence_load(context, state, &sequence)
              : ssmrt_sequence_create(context, &sequence));
  if (saved) fclose(saved);
  for (const char* letter = argv[2]; *letter; ++letter) {
    const int32_t token = (unsigned char)*letter;
    check(ssmrt_sequence_append(sequence, &token, 1));
  }

  SsmrtRequest request;
  check(ssmrt_request_init(&request, sequence));
  request.sampling.temperature = 0;
  request.max_tokens = atoi(argv[3]);
  request.on_token = print_token;
  request.user = stdout;
  check(ssmrt_generate(&request, 1));
  putchar('\n');
  if (state) check(ssmrt_sequence_save(sequence, state));

  ssmrt_sequence_release(sequence);
  ssmrt_context_release(context);
  ssmrt_model_release(model);
  return 0;
}

// Streams audio through a module, 10 ms at a time: filter_audio MODEL IN OUT.
//
// The files are raw mono float32 at 16 kHz, which `ffmpeg -f f32le -ac 1 -ar 16000` reads and
// writes. The module takes and gives samples along its last axis, as the one in filter.py does.
#include <ssmrt/ssmrt.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFrame = 160, kMaxRank = 4 };

static void fail(const char* cause) {
  fprintf(stderr, "error: %s\n", cause);
  exit(2);
}

static void check(SsmrtStatus status) {
  if (status != SSMRT_OK) fail(ssmrt_last_error());
}

static void write_and_release(const SsmrtOutputs* outputs, FILE* file) {
  const size_t bytes = outputs->count ? (size_t)outputs->tensors[0].bytes : 0;
  if (bytes && fwrite(outputs->tensors[0].data, bytes, 1, file) != 1) fail("OUT cannot be written");
  ssmrt_outputs_release(outputs);
}

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: filter_audio MODEL IN OUT");
  SsmrtModule* module;
  SsmrtStream* stream;
  const SsmrtModuleInfo* info;
  check(ssmrt_module_open(SSMRT_API_VERSION, argv[1], "cpu", 1, &module));
  check(ssmrt_module_info(module, &info));
  check(ssmrt_stream_create(module, 1, &stream));
  const int32_t rank = info->input_count ? info->inputs[0].rank : 0;
  if (rank < 1 || rank > kMaxRank) fail("the module does not take samples");

  FILE* const in = fopen(argv[2], "rb");
  if (!in) fail("IN cannot be read");
  FILE* const out = fopen(argv[3], "wb");
  if (!out) fail("OUT cannot be written");

  float frame[kFrame];
  int64_t shape[kMaxRank] = {1, 1, 1, 1};
  const SsmrtOutputs* outputs;
  while ((shape[rank - 1] = (int64_t)fread(frame, sizeof(float), kFrame, in)) > 0) {
    const SsmrtTensor piece = {.data = frame,
                               .bytes = shape[rank - 1] * (int64_t)sizeof(float),
                               .shape = shape,
                               .rank = rank,
                               .element_type = SSMRT_FLOAT32};
    check(ssmrt_stream_feed(stream, &piece, 1, &outputs));
    write_and_release(outputs, out);
  }
  check(ssmrt_stream_flush(stream, NULL, 0, &outputs));  // the samples that it held back
  write_and_release(outputs, out);
  if (fclose(out) != 0) fail("OUT cannot be written");

  fclose(in);
  ssmrt_stream_release(stream);
  ssmrt_module_release(module);
  return 0;
}

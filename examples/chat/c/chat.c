// Chats with a model that `ssmrt export --format genai` wrote. Each line of input is a message.
//
//   cc chat.c -o chat -L"$GENAI" -lonnxruntime-genai && ./chat FOLDER [MAX_TOKENS]
//
// docs/genai.md says how to find the libraries.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The part of onnxruntime-genai's C API that this program calls. Null means success.
typedef struct OgaResult* Error;
typedef struct OgaModel Model;
typedef struct OgaTokenizer Tokenizer;
typedef struct OgaTokenizerStream Stream;
typedef struct OgaSequences Sequences;
typedef struct OgaGeneratorParams Params;
typedef struct OgaGenerator Generator;
typedef struct OgaTensor Tensor;
const char* OgaResultGetError(Error);
Error OgaCreateModel(const char* folder, Model**);
Error OgaCreateTokenizer(const Model*, Tokenizer**);
Error OgaCreateTokenizerStream(const Tokenizer*, Stream**);
Error OgaCreateSequences(Sequences**);
Error OgaCreateGeneratorParams(const Model*, Params**);
Error OgaCreateGenerator(const Model*, const Params*, Generator**);
Error OgaUpdateTokenizerOptions(Tokenizer*, const char** keys, const char** values, size_t count);
Error OgaTokenizerApplyChatTemplate(const Tokenizer*, const char* chat_template,
                                    const char* messages, const char* tools,
                                    bool add_generation_prompt, const char** text);
Error OgaTokenizerEncode(const Tokenizer*, const char* text, Sequences*);
Error OgaTokenizerStreamDecode(Stream*, int32_t token, const char** text);
size_t OgaSequencesGetSequenceCount(const Sequences*, size_t index);
const int32_t* OgaSequencesGetSequenceData(const Sequences*, size_t index);
Error OgaGeneratorParamsSetSearchBool(Params*, const char* name, bool value);
Error OgaGenerator_AppendTokens(Generator*, const int32_t* tokens, size_t count);
Error OgaGenerator_GenerateNextToken(Generator*);
Error OgaGenerator_GetLogits(Generator*, Tensor**);
Error OgaGenerator_RewindTo(Generator*, size_t length);
size_t OgaGenerator_GetSequenceCount(const Generator*, size_t index);
const int32_t* OgaGenerator_GetSequenceData(const Generator*, size_t index);
void OgaDestroyString(const char*);
void OgaDestroyTensor(Tensor*);
void OgaDestroySequences(Sequences*);
void OgaDestroyTokenizerStream(Stream*);
void OgaDestroyGenerator(Generator*);
void OgaDestroyGeneratorParams(Params*);
void OgaDestroyTokenizer(Tokenizer*);
void OgaDestroyModel(Model*);
void OgaShutdown(void);

// A model without a chat template continues the text of all the messages.
static const char* const kPlainText = "{% for m in messages %}{{ m.content }}{% endfor %}";

static void check(Error error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", OgaResultGetError(error));
  exit(2);
}

typedef struct {
  char* text;
  size_t size;
} String;

static void append(String* to, const char* text) {
  const size_t size = strlen(text);
  if (!(to->text = realloc(to->text, to->size + size + 1))) abort();
  memcpy(to->text + to->size, text, size + 1);
  to->size += size;
}

// Appends one byte of a JSON string.
static void append_escaped(String* json, unsigned char byte) {
  char text[8];
  snprintf(text, sizeof text, byte < ' ' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
  append(json, text);
}

// Opens a message at the end of the JSON array, in place of its closing bracket.
static void begin_message(String* messages, const char* role) {
  messages->text[--messages->size] = '\0';
  append(messages, messages->size > 1 ? ", {\"role\": \"" : "{\"role\": \"");
  append(messages, role);
  append(messages, "\", \"content\": \"");
}

static void end_message(String* messages) { append(messages, "\"}]"); }

static bool read_message(String* messages) {
  int byte = getchar();
  while (byte == '\n' || byte == '\r') byte = getchar();  // a blank line says nothing
  if (byte == EOF) return false;
  begin_message(messages, "user");
  for (; byte != EOF && byte != '\n'; byte = getchar()) {
    if (byte != '\r') append_escaped(messages, (unsigned char)byte);
  }
  end_message(messages);
  return true;
}

// The generator keeps its state, and reads only the new tokens, if the chat still starts with the
// tokens that it has. A template may have rewritten them, for example to drop earlier reasoning.
static void prefill(Generator* generator, const Tokenizer* tokenizer, const char* text) {
  Sequences* encoded;
  check(OgaCreateSequences(&encoded));
  check(OgaTokenizerEncode(tokenizer, text, encoded));
  const int32_t* const tokens = OgaSequencesGetSequenceData(encoded, 0);
  const size_t count = OgaSequencesGetSequenceCount(encoded, 0);
  size_t held = OgaGenerator_GetSequenceCount(generator, 0);
  if (held >= count ||
      memcmp(tokens, OgaGenerator_GetSequenceData(generator, 0), held * sizeof *tokens) != 0) {
    check(OgaGenerator_RewindTo(generator, held = 0));
  }
  check(OgaGenerator_AppendTokens(generator, tokens + held, count - held));
  OgaDestroySequences(encoded);
}

static void reply(Generator* generator, const Tokenizer* tokenizer, int max_tokens,
                  String* messages) {
  Stream* stream;
  check(OgaCreateTokenizerStream(tokenizer, &stream));
  begin_message(messages, "assistant");
  for (int left = max_tokens; left > 0; --left) {
    const size_t length = OgaGenerator_GetSequenceCount(generator, 0);
    check(OgaGenerator_GenerateNextToken(generator));
    if (OgaGenerator_GetSequenceCount(generator, 0) == length) break;  // an end token is not kept
    const char* text;
    const int32_t token = OgaGenerator_GetSequenceData(generator, 0)[length];
    check(OgaTokenizerStreamDecode(stream, token, &text));
    fputs(text, stdout);
    fflush(stdout);
    while (*text) append_escaped(messages, (unsigned char)*text++);
    if (left == 1) {  // the model must read this token before any more are appended
      Tensor* logits;
      check(OgaGenerator_GetLogits(generator, &logits));
      OgaDestroyTensor(logits);
    }
  }
  end_message(messages);
  puts("");
  fflush(stdout);
  OgaDestroyTokenizerStream(stream);
}

static bool has_chat_template(const char* folder) {
  char path[4096];
  snprintf(path, sizeof path, "%s/genai_tokenizer/chat_template.jinja", folder);
  FILE* const file = fopen(path, "r");
  return file && fclose(file) == 0;
}

int main(int argc, char** argv) {
  const int max_tokens = argc > 2 ? atoi(argv[2]) : 256;
  if (argc < 2 || max_tokens < 1) {
    fputs("usage: chat FOLDER [MAX_TOKENS]\n", stderr);
    return 2;
  }
  Model* model;
  Tokenizer* tokenizer;
  Params* params;
  Generator* generator;
  check(OgaCreateModel(argv[1], &model));
  check(OgaCreateTokenizer(model, &tokenizer));
  check(OgaCreateGeneratorParams(model, &params));
  check(OgaGeneratorParamsSetSearchBool(params, "do_sample", false));
  check(OgaCreateGenerator(model, params, &generator));
  const char* const chat_template = has_chat_template(argv[1]) ? NULL : kPlainText;
  if (chat_template) {
    const char *key = "add_special_tokens", *value = "true";
    check(OgaUpdateTokenizerOptions(tokenizer, &key, &value, 1));
  }

  String messages = {NULL, 0};
  append(&messages, "[]");
  while (read_message(&messages)) {
    const char* text;
    check(
        OgaTokenizerApplyChatTemplate(tokenizer, chat_template, messages.text, NULL, true, &text));
    prefill(generator, tokenizer, text);
    OgaDestroyString(text);
    reply(generator, tokenizer, max_tokens, &messages);
  }

  free(messages.text);
  OgaDestroyGenerator(generator);
  OgaDestroyGeneratorParams(params);
  OgaDestroyTokenizer(tokenizer);
  OgaDestroyModel(model);
  OgaShutdown();
  return 0;
}

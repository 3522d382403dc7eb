// Chats with a model that `ssmrt export --format genai` wrote. Each line of input is a message.
//
//   npm install && node chat.js FOLDER [MAX_TOKENS]
//
// docs/genai.md says how to find the libraries.
import { existsSync } from "node:fs";
import { createInterface } from "node:readline";
import koffi from "koffi";

const genai = koffi.load(
  process.platform === "win32" ? "onnxruntime-genai.dll" : `libonnxruntime-genai${koffi.extension}`,
);
const errorText = genai.func("const char *OgaResultGetError(void *)");

/** A function that returns null or an error. */
function checked(declaration) {
  const call = genai.func(`void *Oga${declaration}`);
  return (...given) => {
    const error = call(...given);
    if (error) throw new Error(errorText(error));
  };
}

/** The same, when its last parameter receives the result. */
function returning(declaration) {
  const call = checked(declaration);
  return (...given) => {
    const result = [null];
    call(...given, result);
    return result[0];
  };
}

/** The tokens of an object's first sequence. */
function tokensOf(prefix) {
  const count = genai.func(`size_t Oga${prefix}GetSequenceCount(void *, size_t)`);
  const data = genai.func(`void *Oga${prefix}GetSequenceData(void *, size_t)`);
  return (owner, first = 0) => {
    const length = count(owner, 0) - first;
    return length > 0 ? koffi.decode(data(owner, 0), 4 * first, "int32_t", length) : [];
  };
}

const destroy = (kind, object) => genai.func(`void OgaDestroy${kind}(void *)`)(object);
const createModel = returning("CreateModel(const char *, _Out_ void **)");
const createTokenizer = returning("CreateTokenizer(void *, _Out_ void **)");
const createStream = returning("CreateTokenizerStream(void *, _Out_ void **)");
const createSequences = returning("CreateSequences(_Out_ void **)");
const createParams = returning("CreateGeneratorParams(void *, _Out_ void **)");
const createGenerator = returning("CreateGenerator(void *, void *, _Out_ void **)");
const setOptions = checked("UpdateTokenizerOptions(void *, const char **, const char **, size_t)");
const applyTemplate = returning(
  "TokenizerApplyChatTemplate(void *, const char *, const char *, const char *, bool, _Out_ void **)",
);
const encode = checked("TokenizerEncode(void *, void *text, void *)");
const decode = returning("TokenizerStreamDecode(void *, int32_t, _Out_ const char **)");
const setSearchBool = checked("GeneratorParamsSetSearchBool(void *, const char *, bool)");
const appendTokens = checked("Generator_AppendTokens(void *, const int32_t *, size_t)");
const generateNextToken = checked("Generator_GenerateNextToken(void *)");
const getLogits = returning("Generator_GetLogits(void *, _Out_ void **)");
const rewindTo = checked("Generator_RewindTo(void *, size_t)");
const encodedTokens = tokensOf("Sequences");
const heldTokens = tokensOf("Generator_");

// A model without a chat template continues the text of all the messages.
const PLAIN_TEXT = "{% for m in messages %}{{ m.content }}{% endfor %}";

// The generator keeps its state, and reads only the new tokens, if the chat still starts with the
// tokens that it has. A template may have rewritten them, for example to drop earlier reasoning.
function prefill(generator, tokenizer, template, messages) {
  const text = applyTemplate(tokenizer, template, JSON.stringify(messages), null, true);
  const encoded = createSequences();
  encode(tokenizer, text, encoded);
  const tokens = encodedTokens(encoded);
  destroy("Sequences", encoded);
  destroy("String", text);
  const held = heldTokens(generator);
  const continues = held.length < tokens.length && held.every((token, at) => token === tokens[at]);
  if (!continues) rewindTo(generator, 0);
  const fresh = tokens.slice(continues ? held.length : 0);
  appendTokens(generator, fresh, fresh.length);
  return tokens.length;
}

function* reply(generator, tokenizer, promptLength, maxTokens) {
  const stream = createStream(tokenizer);
  for (let count = 1; count <= maxTokens; count++) {
    generateNextToken(generator);
    const [token] = heldTokens(generator, promptLength + count - 1);
    if (token === undefined) break; // an end token is not kept
    yield decode(stream, token);
    // The model must read this token before any more are appended.
    if (count === maxTokens) destroy("Tensor", getLogits(generator));
  }
  destroy("TokenizerStream", stream);
}

async function chat(folder, maxTokens) {
  if (!folder || !(maxTokens >= 1)) throw new Error("usage: node chat.js FOLDER [MAX_TOKENS]");
  const model = createModel(folder);
  const tokenizer = createTokenizer(model);
  const params = createParams(model);
  setSearchBool(params, "do_sample", false);
  const generator = createGenerator(model, params);
  const template = existsSync(`${folder}/genai_tokenizer/chat_template.jinja`) ? null : PLAIN_TEXT;
  if (template) setOptions(tokenizer, ["add_special_tokens"], ["true"], 1);

  const messages = [];
  for await (const line of createInterface({ input: process.stdin, crlfDelay: Infinity })) {
    if (!line) continue;
    messages.push({ role: "user", content: line });
    const promptLength = prefill(generator, tokenizer, template, messages);
    let content = "";
    for (const text of reply(generator, tokenizer, promptLength, maxTokens)) {
      process.stdout.write(text);
      content += text;
    }
    process.stdout.write("\n");
    messages.push({ role: "assistant", content });
  }

  destroy("Generator", generator);
  destroy("GeneratorParams", params);
  destroy("Tokenizer", tokenizer);
  destroy("Model", model);
  genai.func("void OgaShutdown()")();
}

try {
  await chat(process.argv[2], parseInt(process.argv[3] ?? "256"));
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exit(2);
}

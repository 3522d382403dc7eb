// What an export stores in its ONNX metadata, which onnxruntime-web has no call to read.

import "./node_modules/protobufjs/dist/minimal/protobuf.min.js";

const FORMAT_VERSION = 1;
const MODEL_METADATA = 14, ENTRY_KEY = 1, ENTRY_VALUE = 2; // field numbers from onnx.proto
const LENGTH_DELIMITED = 2;

/** The contents of each string or message that `message` holds under a field number. */
function fields(message, number) {
  const reader = globalThis.protobuf.Reader.create(message);
  const found = [];
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    if (tag === (number << 3 | LENGTH_DELIMITED)) found.push(reader.bytes());
    else reader.skipType(tag & 7);
  }
  return found;
}

function entriesOf(model) {
  const text = (entry, number) => new TextDecoder().decode(fields(entry, number).at(-1));
  try {
    const entries = fields(model, MODEL_METADATA);
    return new Map(entries.map((entry) => [text(entry, ENTRY_KEY), text(entry, ENTRY_VALUE)]));
  } catch (cause) {
    throw new Error("model.onnx is not an ONNX file, or is truncated; export it again", { cause });
  }
}

/** `LanguageMetadata` of runtime/metadata.py, for a model that this page can run. */
export function readMetadata(model) {
  const entries = entriesOf(model);
  if (!entries.has("ssmrt.language_model")) {
    throw new Error("model.onnx is not a language model; give one that 'ssmrt export' wrote");
  }
  const version = entries.get("ssmrt.format_version");
  if (!(Number(version) <= FORMAT_VERSION)) {
    throw new Error(
      `the model has format version ${version} and this page reads up to ${FORMAT_VERSION}; ` +
      "use the page of the ssmrt that exported it",
    );
  }
  const metadata = JSON.parse(entries.get("ssmrt.language_model"));
  if (metadata.tokenizer !== "bytes") {
    throw new Error("the model's tokens are not bytes, and this page has no other tokenizer");
  }
  if (metadata.dtype === "bf16") {
    throw new Error("onnxruntime-web has no bf16; export the model again with --dtype fp32");
  }
  return metadata;
}

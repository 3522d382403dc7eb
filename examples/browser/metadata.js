// What an export stores in its ONNX metadata, which onnxruntime-web has no call to read.

import { MODEL } from "./onnx.js";

const FORMAT_VERSION = 1;

/** `LanguageMetadata` of runtime/format/metadata.py, and the export's `checksums` if it has any. */
export function readMetadata(model) {
  const entries = model.entries(MODEL.metadata);
  if (!entries["ssmrt.language_model"]) {
    throw new Error("model.onnx is not a language model; give one that 'ssmrt export' wrote");
  }
  const version = entries["ssmrt.format_version"];
  if (!(Number(version) <= FORMAT_VERSION)) {
    throw new Error(
      `the model has format version ${version} and this page reads up to ${FORMAT_VERSION}; ` +
      "use the page of the ssmrt that exported it",
    );
  }
  const metadata = JSON.parse(entries["ssmrt.language_model"]);
  if (!metadata.tokenizer) {
    throw new Error("the model has no tokenizer; export it again with --tokenizer");
  }
  if (metadata.dtype === "bf16") {
    throw new Error("onnxruntime-web has no bf16; export the model again with --dtype fp32");
  }
  const checksums = JSON.parse(entries["ssmrt.checksums"] ?? "null");
  return { rules: {}, tokenizer_options: {}, ...metadata, checksums }; // 0.1 wrote neither
}

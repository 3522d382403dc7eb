// An exported language model in onnxruntime-web, and the state of one sequence.

import { readMetadata } from "./metadata.js";
import { createSession, readModel } from "./session.js";
import { loadTokenizer } from "./tokenizer.js";

const WASM_BYTES = 4e9; // of its 4 GiB, the rest goes to onnxruntime itself and a short context
const ARRAYS = { float32: Float32Array, float16: Uint16Array };
// A prompt is read this many tokens at a time, which bounds the memory. An integer GEMM has a result
// for every block of its inputs, so it takes fewer.
const CHUNK = 256, INTEGER_GEMM_CHUNK = 16;

/** Opens the export at the URL `folder`, which ends in a slash, on "wasm" or "webgpu". */
export async function openModel(folder, device, onProgress) {
  const file = await readModel(folder, "model.onnx");
  const metadata = readMetadata(file.model), isFp16 = metadata.dtype === "fp16";
  if (device === "webgpu" && isFp16) {
    const adapter = await navigator.gpu.requestAdapter();
    if (!adapter.features.has("shader-f16")) {
      throw new Error("this GPU has no fp16 (shader-f16); use WebAssembly, or export in fp32");
    }
  }
  const isUpcast = (weight) => isFp16 && weight.length === 2 * weight.dims.reduce((a, b) => a * b, 1);
  const needed = file.weights.reduce((sum, weight) => sum + weight.length * (1 + isUpcast(weight)), 0);
  if (device === "wasm" && needed > WASM_BYTES) {
    throw new Error(
      `the model needs ${(needed / 1e9).toFixed(1)} GB and WebAssembly has room for 4; ` +
      "export it with --quantize, or use WebGPU",
    );
  }
  const tokenizer = await loadTokenizer(folder, metadata);
  const { ort, session, isQuantised } = await createSession(file, device, onProgress);
  const chunk = device === "wasm" && isQuantised ? INTEGER_GEMM_CHUNK : CHUNK;
  return { ort, session, metadata, tokenizer, chunk, size: file.size };
}

/** One sequence. It has slot 0, and all the pages in order. */
export class Sequence {
  /** Those that the state has consumed. */
  tokens = [];
  #ort;
  #session;
  #pools = {};
  #pages = 0;

  constructor({ ort, session }) {
    this.#ort = ort;
    this.#session = session;
  }

  /** Consumes one or more tokens, and returns the logits of the token after them. */
  async feed(tokens) {
    const consumed = this.tokens.length;
    await this.#makeRoom(consumed + tokens.length);
    const int32 = (values, sizes) => new this.#ort.Tensor("int32", Int32Array.from(values), sizes);
    const indices = {
      input_ids: new this.#ort.Tensor("int64", BigInt64Array.from(tokens, BigInt)),
      offsets: int32([0, tokens.length]),
      slots: int32([0]),
      past_lengths: int32([consumed]),
      logit_rows: int32([tokens.length - 1]),
    };
    if (this.#session.inputNames.includes("block_table")) {
      indices.block_table = int32(Array(this.#pages).keys(), [1, this.#pages]);
    }
    const outputs = await this.#session.run({ ...indices, ...this.#pools });
    for (const [name, pool] of Object.entries(this.#pools)) {
      pool.dispose();
      this.#pools[name] = outputs[name.replace("past.", "present.")];
    }
    this.tokens.push(...tokens);
    return outputs.logits.getData(true);
  }

  /** Starts again, and frees the state, which the garbage collector cannot do on a GPU. */
  reset() {
    for (const pool of Object.values(this.#pools)) pool.dispose();
    this.#pools = {};
    this.tokens = [];
  }

  /** Every run copies the pools, so the KV cache has only the pages that are in use. */
  async #makeRoom(length) {
    for (const { name, type, shape } of this.#session.inputMetadata) {
      if (!name.startsWith("past.")) continue;
      const paged = /\.(key|value)$/.test(name); // (pages, heads, page size, head_dim)
      if (paged) this.#pages = Math.ceil(length / shape[2]);
      const sizes = [paged ? this.#pages : 1, ...shape.slice(1)], old = this.#pools[name];
      if (old?.dims[0] === sizes[0]) continue;
      const values = new ARRAYS[type](sizes.reduce((product, size) => product * size));
      if (old) {
        const held = await old.getData(true);
        values.set(new ARRAYS[type](held.buffer, held.byteOffset, held.length));
      }
      this.#pools[name] = new this.#ort.Tensor(type, values, sizes);
    }
  }
}

// An exported language model in onnxruntime-web, and the state of one sequence.

import { readMetadata } from "./metadata.js";

// The build without WebGPU is half the download.
const BUILDS = { wasm: "ort.wasm.min.mjs", webgpu: "ort.webgpu.min.mjs" };
const ARRAYS = { float32: Float32Array, float16: Uint16Array };
const PIECE = 256; // a prompt is read this many tokens at a time, which bounds the memory

async function download(folder, name) {
  const url = new URL(name, folder);
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) {
    throw new Error(
      `${url.pathname} gave status ${response.status}; write that folder with 'ssmrt export'`,
    );
  }
  return new Uint8Array(await response.arrayBuffer());
}

/** Opens the export at the URL `folder`, which ends in a slash, on "wasm" or "webgpu". */
export async function openModel(folder, device) {
  const graph = await download(folder, "model.onnx");
  const metadata = readMetadata(graph);
  if (device === "webgpu" && metadata.dtype === "fp16") {
    const adapter = await navigator.gpu.requestAdapter();
    if (!adapter.features.has("shader-f16")) {
      throw new Error("this GPU has no fp16 (shader-f16); use WebAssembly, or export in fp32");
    }
  }
  const [ort, weights] = await Promise.all([
    import(`./node_modules/onnxruntime-web/dist/${BUILDS[device]}`),
    download(folder, "model.onnx.data"),
  ]);
  const session = await ort.InferenceSession.create(graph, {
    executionProviders: [device],
    externalData: [{ path: "model.onnx.data", data: weights }],
    // The state then stays on the GPU between steps.
    preferredOutputLocation: device === "webgpu" ? "gpu-buffer" : "cpu",
    enableMemPattern: false, // it would keep a plan for every length of prompt
    logSeverityLevel: 3,
  });
  return { ort, session, metadata };
}

/** One sequence of at most `capacity` tokens. It has slot 0, and all the pages in order. */
export class Sequence {
  #ort;
  #session;
  #pools = {};
  #pages = 0;
  #consumed = 0;

  constructor({ ort, session }, capacity) {
    this.#ort = ort;
    this.#session = session;
    for (const { name, type, shape } of session.inputMetadata) {
      if (!name.startsWith("past.")) continue;
      const paged = /\.(key|value)$/.test(name); // (pages, heads, page size, head_dim)
      if (paged) this.#pages = Math.ceil(capacity / shape[2]);
      const sizes = [paged ? this.#pages : 1, ...shape.slice(1)];
      const zeros = new ARRAYS[type](sizes.reduce((product, size) => product * size));
      this.#pools[name] = new ort.Tensor(type, zeros, sizes);
    }
  }

  /** Consumes one or more tokens, and returns the logits of the token after them. */
  async feed(tokens) {
    let logits;
    for (let start = 0; start < tokens.length; start += PIECE) {
      logits = await this.#step(tokens.slice(start, start + PIECE));
    }
    return logits;
  }

  /** Frees the state, which the garbage collector cannot do on a GPU. */
  dispose() {
    for (const pool of Object.values(this.#pools)) pool.dispose();
  }

  async #step(tokens) {
    const int32 = (values, sizes) => new this.#ort.Tensor("int32", Int32Array.from(values), sizes);
    const indices = {
      input_ids: new this.#ort.Tensor("int64", BigInt64Array.from(tokens, BigInt)),
      offsets: int32([0, tokens.length]),
      slots: int32([0]),
      past_lengths: int32([this.#consumed]),
      logit_rows: int32([tokens.length - 1]),
    };
    if (this.#session.inputNames.includes("block_table")) {
      indices.block_table = int32(Array(this.#pages).keys(), [1, this.#pages]);
    }
    const outputs = await this.#session.run({ ...indices, ...this.#pools });
    this.dispose();
    for (const name in this.#pools) this.#pools[name] = outputs[name.replace("past.", "present.")];
    this.#consumed += tokens.length;
    return outputs.logits.getData(true);
  }
}

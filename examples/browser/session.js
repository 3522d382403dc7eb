// An exported file as a session of onnxruntime-web. A page of your own can use this for any export.

import { download, downloadWeights, externalWeights } from "./download.js";
import { INTEGER_GEMM } from "./integer_gemm.js";
import { MODEL } from "./onnx.js";
import { Message } from "./protobuf.js";
import { MATMUL_N_BITS, assemble, repack } from "./repacking.js";

const DEVICES = {
  // The build without WebGPU is half the download.
  wasm: { build: "ort.wasm.min.mjs", products: INTEGER_GEMM, outputs: "cpu" },
  // Outputs, and so the state, stay on the GPU between steps.
  webgpu: { build: "ort.webgpu.min.mjs", products: MATMUL_N_BITS, outputs: "gpu-buffer" },
};

/** The file `name` at the URL `folder`, which ends in a slash, without its external data. */
export async function readModel(folder, name) {
  const bytes = await download(folder, name);
  try {
    const model = new Message(bytes), [graph] = model.messages(MODEL.graph);
    const weights = externalWeights(graph);
    const size = weights.reduce((sum, weight) => sum + weight.length, 0);
    return { folder, model, graph, weights, size };
  } catch (cause) {
    throw new Error(`${name} is not an ONNX file, or is truncated; export it again`, { cause });
  }
}

/** Uses up what `readModel` gave. `onProgress` gets the share of the weights that has arrived. */
export async function createSession({ folder, model, graph, weights, size }, device, onProgress) {
  const { build, products, outputs } = DEVICES[device];
  let arrived = 0;
  const [ort, loaded] = await Promise.all([
    import(`./node_modules/onnxruntime-web/dist/${build}`),
    downloadWeights(folder, weights, {
      verified: "ssmrt.checksums" in model.entries(MODEL.metadata),
      onProgress: (bytes) => onProgress?.((arrived += bytes) / size),
    }),
  ]);
  const isQuantised = repack(model, graph, loaded, products);
  const { encoded, externalData } = assemble(model, graph, loaded);
  const session = await ort.InferenceSession.create(encoded, {
    executionProviders: [device],
    externalData,
    preferredOutputLocation: outputs,
    enableMemPattern: false, // it would keep a plan for every length of prompt
    logSeverityLevel: 3,
  });
  return { ort, session, isQuantised };
}

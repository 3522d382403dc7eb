// An exported file as a session of onnxruntime-web. A page of your own can use this for any export.

import { download, downloadWeights, externalWeights } from "./download.js";
import { INTEGER_GEMM } from "./integer_gemm.js";
import { ATTRIBUTE, GRAPH, MODEL, NODE, TENSOR_TYPE } from "./onnx.js";
import { Message } from "./protobuf.js";
import { MATMUL_N_BITS, assemble, repack } from "./repacking.js";
import { upcastWeights } from "./upcasting.js";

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
  if (device === "webgpu") skipClippingOfIds(graph);
  upcastWeights(graph, loaded);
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

/**
 * Export clips a quantised embedding's ids as doubles, which the WebGPU build lacks. That only keeps
 * an id beyond 32 bits from wrapping round, and a tokenizer gives none.
 */
function skipClippingOfIds(graph) {
  const nodes = graph.messages(GRAPH.nodes);
  const makers = new Map(nodes.map((node) => [node.text(NODE.outputs), node]));
  const source = (node, op) => {
    const maker = makers.get(node?.texts(NODE.inputs)[0]);
    return maker?.text(NODE.op) === op ? maker : undefined;
  };
  for (const lookup of nodes.filter((node) => node.text(NODE.op) === "QuantizedEmbedding")) {
    const narrowing = makers.get(lookup.texts(NODE.inputs)[1]);
    const clip = source(narrowing, "Clip"), widening = source(clip, "Cast");
    const isToDouble = (attribute) => attribute.values(ATTRIBUTE.int)[0] === TENSOR_TYPE.double;
    if (!widening?.messages(NODE.attributes).some(isToDouble)) continue;
    narrowing.set(NODE.inputs, widening.texts(NODE.inputs));
    for (const node of [clip, widening]) nodes.splice(nodes.indexOf(node), 1);
  }
  graph.set(GRAPH.nodes, nodes);
}

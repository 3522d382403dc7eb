// The default export keeps a checkpoint's 16-bit weights, and casts them to fp32 in the graph. The
// WebGPU build of onnxruntime-web has no bf16 and not every GPU has fp16, so this converts them first.

import { ATTRIBUTE, GRAPH, NODE, TENSOR, TENSOR_TYPE, VALUE } from "./onnx.js";

const CONVERSIONS = {
  [TENSOR_TYPE.float16]: (buffer) => new Float32Array(new Float16Array(buffer)),
  [TENSOR_TYPE.bfloat16]: (buffer) => new Uint32Array(new Uint16Array(buffer)).map((b) => b << 16),
};

const upcast = (type, bytes) => new Uint8Array(CONVERSIONS[type](bytes.slice().buffer).buffer);

function isCastToFp32(node) {
  const isFp32 = (attribute) => attribute.values(ATTRIBUTE.int)[0] === TENSOR_TYPE.float;
  return node.text(NODE.op) === "Cast" && node.messages(NODE.attributes).some(isFp32);
}

/** Edits `graph` and the map `weights` in place. The casts stay, and no longer change anything. */
export function upcastWeights(graph, weights) {
  const readers = new Map();
  for (const node of graph.messages(GRAPH.nodes)) {
    for (const name of node.texts(NODE.inputs)) readers.set(name, [...readers.get(name) ?? [], node]);
  }
  const isOnlyCast = (name) => readers.get(name)?.every((node) => isCastToFp32(node)
    || node.text(NODE.op) === "Gather" && isOnlyCast(node.text(NODE.outputs)));

  const changed = new Set(), tensors = graph.messages(GRAPH.initializers);
  for (const tensor of tensors) {
    const name = tensor.text(TENSOR.name), type = tensor.values(TENSOR.type).at(-1);
    const external = weights.get(name), [inline] = tensor.values(TENSOR.rawData);
    if (!(type in CONVERSIONS) || !(external ?? inline) || !isOnlyCast(name)) continue;
    if (external) {
      weights.set(name, { ...external, type: TENSOR_TYPE.float, data: upcast(type, external.data) });
    } else {
      tensor.set(TENSOR.type, [TENSOR_TYPE.float]).set(TENSOR.rawData, [upcast(type, inline)]);
    }
    changed.add(name);
    for (const node of readers.get(name)) changed.add(node.text(NODE.outputs));
  }
  graph.set(GRAPH.initializers, tensors);
  const isUnchanged = (value) => !changed.has(value.text(VALUE.name));
  graph.set(GRAPH.values, graph.messages(GRAPH.values).filter(isUnchanged));
}

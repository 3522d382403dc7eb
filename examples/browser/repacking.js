// Repacks quantised weights before onnxruntime would fold them, which takes six times their size.
//
// A body computes the operands of MatMulNBits from its tiles, under the names that docs/ops.md gives.
// Here they are computed in JavaScript, and passed to a copy of the function that lacks those nodes.
// runtime/ort/repacking.py does the same.

import { ATTRIBUTE, EXTERNAL, FUNCTION, GRAPH, MODEL, NODE, TENSOR, TENSOR_TYPE } from "./onnx.js";
import { Message } from "./protobuf.js";

const OPERAND = /^(\w+)(\.repacked_v1\.(integers|scales)\.(\d+)\.(\d+))$/;
export const TILE = 32;
const SCALE_BYTES = 2 * TILE;

/** Some bands of a quantised matrix, in the layout of docs/ops.md. */
class Tiles {
  constructor({ dims, data }, first, stop) {
    [this.blocks, this.size] = dims.slice(-2);
    this.bits = (this.size - SCALE_BYTES) * 8 / TILE ** 2;
    this.outputs = (stop - first) * TILE;
    this.bytes = data.subarray(first * this.blocks * this.size, stop * this.blocks * this.size);
  }

  /** The bytes of MatMulNBits' integers, at these strides of an output, a block and a byte in it. */
  integers(perOutput, perBlock, perByte) {
    const { bytes, bits } = this, sign = bits === 8 ? 128 : 0;
    const result = new Uint8Array(this.outputs * this.blocks * 4 * bits);
    this.#eachRow((tile, row, output, block) => {
      const from = tile + SCALE_BYTES + 4 * row, to = output * perOutput + block * perBlock;
      for (let byte = 0; byte < 4 * bits; byte++) {
        result[to + byte * perByte] = bytes[from + (byte >> 2) * 4 * TILE + (byte & 3)] ^ sign;
      }
    });
    return result;
  }

  scales(perOutput, perBlock) {
    const halves = new Float16Array(this.bytes.buffer, this.bytes.byteOffset, this.bytes.length / 2);
    const result = new Float32Array(this.outputs * this.blocks);
    this.#eachRow((tile, row, output, block) => {
      result[output * perOutput + block * perBlock] = halves[tile / 2 + row];
    });
    return result;
  }

  #eachRow(visit) {
    for (let first = 0, tile = 0; first < this.outputs; first += TILE) {
      for (let block = 0; block < this.blocks; block++, tile += this.size) {
        for (let row = 0; row < TILE; row++) visit(tile, row, first + row, block);
      }
    }
  }
}

export function weightOf(dims, values) {
  const type = values instanceof Float32Array ? TENSOR_TYPE.float : TENSOR_TYPE.uint8;
  return { dims, type, data: new Uint8Array(values.buffer, values.byteOffset, values.byteLength) };
}

/**
 * A way to multiply by quantised weights. `integers` and `scales` each give the weights that stand
 * for that operand, by a suffix of its name. `nodes` gives what stands for a MatMulNBits node.
 */
export const MATMUL_N_BITS = {
  integers(tiles) {
    const { outputs, blocks } = tiles, bytes = 4 * tiles.bits;
    return { "": weightOf([outputs, blocks, bytes], tiles.integers(blocks * bytes, bytes, 1)) };
  },
  scales: (tiles) => ({ "": weightOf([tiles.outputs, tiles.blocks], tiles.scales(tiles.blocks, 1)) }),
  nodes: (node) => [node],
};

/** Edits `model`, its `graph` and the map `weights` in place. Returns whether anything was repacked. */
export function repack(model, graph, weights, method) {
  const functions = model.messages(MODEL.functions), nodes = graph.messages(GRAPH.nodes);
  const readers = Map.groupBy(nodes.flatMap((node) => node.texts(NODE.inputs)), (name) => name);
  const callers = Map.groupBy(nodes, (node) => node.text(NODE.overload));
  const hoisted = [], unused = new Set();
  for (const body of functions) {
    const overload = body.text(FUNCTION.overload), parameters = body.texts(FUNCTION.inputs);
    const outputs = body.messages(FUNCTION.nodes).flatMap((node) => node.texts(NODE.outputs));
    const operands = outputs.map((name) => OPERAND.exec(name)).filter(Boolean);
    const places = new Set(operands.map((operand) => parameters.indexOf(operand[1])));
    let added;
    for (const node of places.size && callers.get(overload) || []) {
      const given = node.texts(NODE.inputs);
      if (![...places].every((place) => weights.has(given[place]))) continue;
      added = new Map();
      for (const [name, parameter, ending, kind, first, stop] of operands) {
        const source = given[parameters.indexOf(parameter)];
        const made = method[kind](new Tiles(weights.get(source), Number(first), Number(stop)));
        for (const [suffix, weight] of Object.entries(made)) {
          weights.set(source + ending + suffix, weight);
          added.set(name + suffix, source + ending + suffix);
        }
      }
      for (const place of places) {
        readers.get(given[place]).pop();
        if (!readers.get(given[place]).length) {
          weights.delete(given[place]);
          unused.add(given[place]);
        }
      }
      const inputs = parameters.map((_, place) => places.has(place) ? "" : given[place] ?? "");
      node.set(NODE.inputs, [...inputs, ...added.values()]);
      node.set(NODE.op, [`${overload}_repacked`]).set(NODE.overload, []);
    }
    if (added) hoisted.push(withoutRepacking(body, operands, [...added.keys()], method));
  }
  const kept = (tensor) => !unused.has(tensor.text(TENSOR.name));
  graph.set(GRAPH.initializers, graph.messages(GRAPH.initializers).filter(kept));
  graph.set(GRAPH.nodes, nodes);
  model.set(MODEL.functions, [...functions, ...hoisted]);
  return hoisted.length > 0;
}

/** A copy of the function `body` that takes its operands as the further inputs `added`. */
function withoutRepacking(body, operands, added, method) {
  const dropped = new Set(operands.map((operand) => operand[1]));
  const nodes = body.messages(FUNCTION.nodes).filter((node) => {
    if (!node.texts(NODE.inputs).some((name) => dropped.has(name))) return true;
    for (const name of node.texts(NODE.outputs)) if (!OPERAND.test(name)) dropped.add(name);
    return false;
  });
  return new Message(body.encode())
    .set(FUNCTION.name, [`${body.text(FUNCTION.overload)}_repacked`])
    .set(FUNCTION.overload, [])
    .set(FUNCTION.inputs, [...body.texts(FUNCTION.inputs), ...added])
    .set(FUNCTION.nodes, withProducts(nodes, method));
}

function withProducts(nodes, method) {
  return nodes.flatMap((node) => {
    if (node.text(NODE.op) === "MatMulNBits") return method.nodes(node);
    const attributes = node.messages(NODE.attributes).map((attribute) => {
      const graphs = attribute.messages(ATTRIBUTE.graph).map(
        (graph) => graph.set(GRAPH.nodes, withProducts(graph.messages(GRAPH.nodes), method)),
      );
      return attribute.set(ATTRIBUTE.graph, graphs);
    });
    return node.set(NODE.attributes, attributes);
  });
}

/** The encoded model in which each of `weights` is a file, and those files as `externalData`. */
export function assemble(model, graph, weights) {
  const entry = (pair) => new Message().set(1, [pair[0]]).set(2, [String(pair[1])]);
  const inline = graph.messages(GRAPH.initializers)
    .filter((tensor) => !weights.has(tensor.text(TENSOR.name)));
  const external = [...weights].map(([name, { dims, type, data }], index) => new Message()
    .set(TENSOR.name, [name])
    .set(TENSOR.dims, dims)
    .set(TENSOR.type, [type])
    .set(TENSOR.location, [EXTERNAL])
    .set(TENSOR.externalData, Object.entries({ location: index, length: data.length }).map(entry)));
  graph.set(GRAPH.initializers, [...inline, ...external]);
  const externalData = [...weights.values()].map(({ data }, index) => ({ path: String(index), data }));
  return { encoded: model.set(MODEL.graph, [graph]).encode(), externalData };
}

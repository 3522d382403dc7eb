// Quantised products for WebAssembly, where MatMulNBits has no kernel and dequantises its whole matrix
// on every run, at a tenth of this speed.
//
// Each block of 32 inputs is rounded to 8 bits with its own scale, as in ssmrt's kernels. The blocks
// are then the batch of one integer GEMM, (blocks, rows, 32) x (blocks, 32, outputs), and are summed.
// With 4 bits, a byte holds outputs n and n + outputs / 2, and each half is masked out as it is needed.

import { ATTRIBUTE, ATTRIBUTE_TYPE, NODE, TENSOR, TENSOR_TYPE } from "./onnx.js";
import { Message } from "./protobuf.js";
import { TILE, weightOf } from "./repacking.js";

const ATTRIBUTE_KINDS = new Map([
  [Array, "ints"], [Number, "int"], [Object, "float"], [Message, "tensor"],
]);

/** A method for `repack`. */
export const INTEGER_GEMM = { integers, scales, nodes };

function integers(tiles) {
  const { outputs, blocks, bits } = tiles, half = outputs / 2;
  const bytes = tiles.integers(1, 4 * bits * outputs, outputs);
  if (bits === 8) return { "": weightOf([blocks, TILE, outputs], bytes) };
  // A row of bytes that holds two inputs of every output becomes a row for each input.
  for (let row = 0; row < bytes.length; row += outputs) {
    for (let at = row; at < row + half; at++) {
      const first = bytes[at], second = bytes[at + half];
      bytes[at] = first & 15 | second << 4;
      bytes[at + half] = first >> 4 | second & 240;
    }
  }
  return { "": weightOf([blocks, TILE, half], bytes) };
}

function scales(tiles) {
  const { outputs, blocks, bits } = tiles, half = outputs / 2;
  const all = tiles.scales(1, outputs);
  if (bits === 8) return { "": weightOf([blocks, 1, outputs], all) };
  const low = all.filter((_, at) => at % outputs < half);
  const high = all.filter((_, at) => at % outputs >= half).map((scale) => scale / 16);
  const dims = [1, blocks, 1, half];
  return { "": weightOf(dims, low), ".high": weightOf(dims, high) };
}

function nodes(matMulNBits) {
  const [x, matrix, steps] = matMulNBits.texts(NODE.inputs), y = matMulNBits.text(NODE.outputs);
  const { K, bits } = Object.fromEntries(matMulNBits.messages(NODE.attributes).map(
    (attribute) => [attribute.text(ATTRIBUTE.name), attribute.values(ATTRIBUTE.int)[0]],
  ));
  const made = [];
  const op = (type, inputs, attributes) => {
    made.push(newNode(type, inputs, `${y}.${made.length}`, attributes));
    return made.at(-1).text(NODE.outputs);
  };
  const constants = {};
  const constant = (key, attributes) => constants[key] ??= op("Constant", [], attributes);
  const ints = (...values) => constant(`ints ${values}`, { value_ints: values });
  const float = (value) => constant(`float ${value}`, { value_float: { float: value } });
  const byte = (value) => constant(`byte ${value}`, {
    value: new Message().set(TENSOR.type, [TENSOR_TYPE.uint8]).set(TENSOR.int32s, [value]),
  });

  const blocks = op("Transpose", [op("Reshape", [x, ints(-1, K / TILE, TILE)])], { perm: [1, 0, 2] });
  const largest = op("ReduceMax", [op("Abs", [blocks]), ints(2)]);
  const step = op("Add", [op("Div", [largest, float(127)]), float(1e-30)]);
  const rounded = op("QuantizeLinear", [op("Div", [blocks, step]), float(1), byte(128)]);
  const product = (rows, weights, weightSteps, offset) => {
    const inputs = [rows, weights, float(1), weightSteps, byte(128), byte(offset)];
    const byBlock = op("Mul", [op("com.microsoft::MatMulIntegerToFloat", inputs), step]);
    return op("ReduceSum", [byBlock, bits === 8 ? ints(0) : ints(0, 1)], { keepdims: 0 });
  };
  if (bits === 8) {
    product(rounded, matrix, steps, 128);
  } else {
    // A mask that came from constants alone would be folded into the matrix, and double it. This zero
    // also adds an axis that is empty if there are no rows, so an expert that nobody chose is not read.
    const sample = op("Slice", [op("Reshape", [rounded, ints(-1, 1, 1, 1)]), ints(0), ints(1)]);
    const zero = op("BitwiseXor", [sample, sample]), rows = op("BitwiseOr", [zero, rounded]);
    const masked = (mask) => op("BitwiseAnd", [matrix, op("BitwiseOr", [zero, byte(mask)])]);
    const low = product(rows, masked(15), steps, 8);
    const high = product(rows, masked(240), `${steps}.high`, 128);
    op("Concat", [low, high], { axis: 1 });
  }
  made.at(-1).set(NODE.outputs, [y]);
  return made;
}

function newNode(type, inputs, output, attributes = {}) {
  const [op, domain = ""] = type.split("::").reverse();
  const encoded = Object.entries(attributes).map(([name, value]) => {
    const kind = ATTRIBUTE_KINDS.get(value.constructor);
    return new Message()
      .set(ATTRIBUTE.name, [name])
      .set(ATTRIBUTE.type, [ATTRIBUTE_TYPE[kind]])
      .set(ATTRIBUTE[kind], [value].flat());
  });
  return new Message()
    .set(NODE.name, [output])
    .set(NODE.op, [op])
    .set(NODE.domain, [domain])
    .set(NODE.inputs, inputs)
    .set(NODE.outputs, [output])
    .set(NODE.attributes, encoded);
}

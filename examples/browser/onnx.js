// The field numbers of onnx.proto that this page uses.

export const MODEL = { graph: 7, metadata: 14, functions: 25 };
export const GRAPH = { nodes: 1, initializers: 5, values: 13 };
export const VALUE = { name: 1 };
export const FUNCTION = { name: 1, inputs: 4, nodes: 7, overload: 13 };
export const NODE = { inputs: 1, outputs: 2, name: 3, op: 4, attributes: 5, domain: 7, overload: 8 };
export const ATTRIBUTE = { name: 1, float: 2, int: 3, tensor: 5, graph: 6, ints: 8, type: 20 };
export const TENSOR = {
  dims: 1, type: 2, int32s: 5, name: 8, rawData: 9, externalData: 13, location: 14, metadata: 16,
};

export const ATTRIBUTE_TYPE = { float: 1, int: 2, tensor: 4, ints: 7 };
export const TENSOR_TYPE = { float: 1, uint8: 2, float16: 10, double: 11, bfloat16: 16 };
export const EXTERNAL = 1;

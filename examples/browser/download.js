// Fetching an export's files, and checking that they are whole and belong together.

import { GRAPH, TENSOR } from "./onnx.js";

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc >>> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

function verify(bytes, checksum, file) {
  if (!checksum) return;
  let crc = -1;
  for (let at = 0; at < bytes.length; at++) crc = crc >>> 8 ^ CRC_TABLE[(crc ^ bytes[at]) & 255];
  if (~crc >>> 0 !== parseInt(checksum, 16)) {
    throw new Error(`${file} is damaged or belongs to another export; copy the folder again`);
  }
}

async function request(folder, file) {
  const url = new URL(file.split("/").map(encodeURIComponent).join("/"), folder);
  if (!url.href.startsWith(folder)) throw new Error(`the model names a file elsewhere: ${file}`);
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) {
    throw new Error(
      `${url.pathname} gave status ${response.status}; write that folder with 'ssmrt export'`,
    );
  }
  return response;
}

export async function download(folder, file, checksum) {
  const bytes = new Uint8Array(await (await request(folder, file)).arrayBuffer());
  verify(bytes, checksum, file);
  return bytes;
}

/** The initializers of `graph` whose bytes are in other files, and where. */
export function externalWeights(graph) {
  return graph.messages(GRAPH.initializers).flatMap((tensor) => {
    const { location, offset = 0, length } = tensor.entries(TENSOR.externalData);
    if (location === undefined) return [];
    return {
      name: tensor.text(TENSOR.name),
      dims: tensor.values(TENSOR.dims),
      type: tensor.values(TENSOR.type).at(-1),
      checksum: tensor.entries(TENSOR.metadata)["ssmrt.crc32"],
      file: location,
      offset: Number(offset),
      length: Number(length),
    };
  });
}

/**
 * A map from each weight's name to `{dims, type, data}`. Each has a buffer of its own, since a browser
 * limits the size of one, and so that each can be freed as soon as it has been repacked.
 */
export async function downloadWeights(folder, weights, { verified, onProgress }) {
  const loaded = new Map();
  for (const [file, held] of Map.groupBy(weights, (weight) => weight.file)) {
    const reader = (await request(folder, file)).body.getReader();
    let chunk = new Uint8Array(), chunkStart = 0;
    held.sort((a, b) => a.offset - b.offset);
    for (const { name, dims, type, checksum, offset, length } of held) {
      const data = new Uint8Array(length);
      for (let filled = 0; filled < length;) {
        while (chunkStart + chunk.length <= offset + filled) {
          chunkStart += chunk.length;
          chunk = (await reader.read()).value;
          if (!chunk) throw new Error(`${file} is truncated; copy or export the model again`);
        }
        const piece = chunk.subarray(offset + filled - chunkStart, offset + length - chunkStart);
        data.set(piece, filled);
        filled += piece.length;
      }
      if (verified) verify(data, checksum, file);
      loaded.set(name, { dims, type, data });
      onProgress(length);
    }
  }
  return loaded;
}

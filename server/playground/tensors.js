// Models whose files do not say how to prepare an input. The page makes the tensor itself.

const ASSUMED = {
  image: "This model's file does not describe its input, so it gets RGB values from 0 to 1.",
  audio: "This model's file does not describe its input, so it gets mono samples from -1 to 1.",
};
const JSON_LENGTH = "Inference-Header-Content-Length";
const LEAST_SAMPLES = 1000; // a shorter axis is more likely features or classes than sound

const isChannels = (size) => size === 1 || size === 3;

// "image" or "audio", if the model's one input has the shape of either.
function modalityOf({ inputs }) {
  const [input, ...others] = inputs.filter((each) => !each.optional);
  if (!input || others.length || input.datatype !== "FP32" || Math.abs(input.shape[0]) !== 1) return null;
  const { shape } = input;
  if (shape.length === 4 && isChannels(shape[1])) return "image";
  const isMono = shape.length === 2 || (shape.length === 3 && shape[1] === 1);
  return isMono && (shape.at(-1) === -1 || shape.at(-1) >= LEAST_SAMPLES) ? "audio" : null;
}

async function imageTensor(file, [, channels, rows, columns]) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("The browser cannot read this file as an image.");
  });
  const [height, width] = [rows > 0 ? rows : bitmap.height, columns > 0 ? columns : bitmap.width];
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.imageSmoothingQuality = "high";
  if (channels === 1) context.filter = "grayscale(1)";
  context.drawImage(bitmap, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height).data;
  const area = height * width;
  const values = new Float32Array(channels * area).map((_, i) => pixels[4 * (i % area) + Math.floor(i / area)] / 255);
  return { shape: [1, channels, height, width], values };
}

async function audioTensor(file, shape) {
  const context = new OfflineAudioContext(1, 1, $("rate").valueAsNumber);
  const clip = await context.decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error("The browser cannot read this file as audio.");
  });
  const length = shape.at(-1) > 0 ? shape.at(-1) : clip.length;
  if (clip.length > length) throw new Error(`The clip has ${clip.length} samples, and the model takes ${length}.`);
  const values = new Float32Array(length);
  for (let channel = 0; channel < clip.numberOfChannels; channel++) {
    clip.getChannelData(channel).forEach((sample, i) => { values[i] += sample / clip.numberOfChannels; });
  }
  return { shape: [...shape.slice(0, -1).fill(1), length], values };
}

async function runOnTensor({ id, metadata, modality }, file, signal) {
  const input = metadata.inputs.find((each) => !each.optional);
  const { shape, values } = await (modality === "image" ? imageTensor : audioTensor)(file, input.shape);
  const head = new TextEncoder().encode(JSON.stringify({
    inputs: [{ name: input.name, datatype: "FP32", shape, parameters: { binary_data_size: values.byteLength } }],
    outputs: metadata.outputs.filter(({ name }) => !name.startsWith("present.")).map(({ name, datatype }) => (
      { name, parameters: { binary_data: datatype === "FP32" } }
    )),
  }));
  const request = { method: "POST", headers: { [JSON_LENGTH]: head.length }, body: new Blob([head, values]), signal };
  const response = await call(`v2/models/${encodeURIComponent(id)}/infer`, request);
  const bytes = await response.arrayBuffer();
  let at = Number(response.headers.get(JSON_LENGTH) ?? bytes.byteLength);
  return JSON.parse(new TextDecoder().decode(bytes.slice(0, at))).outputs.flatMap((output) => {
    const end = at + (output.parameters?.binary_data_size ?? 0);
    const numbers = output.data?.map(Number) ?? new Float32Array(bytes.slice(at, end));
    at = end;
    const isSound = modality === "audio" && numbers.length >= Math.max(values.length / 2, LEAST_SAMPLES);
    return [note(`${output.name} (${output.shape.join(", ")})`), ...showTensor(output.shape, numbers, isSound)];
  });
}

function showTensor(shape, values, isSound) {
  const isOneRow = shape.at(-1) === values.length;
  if (isOneRow && isSound) return [player(wave(values))];
  if (isOneRow && shape.length === 2) return ranking(values, null, { shares: false });
  if (shape.length === 4 && isChannels(shape[1]) && values.length) return [picture(shape, values)];
  return [firstValues(values)];
}

function picture([, channels, height, width], values) {
  const area = height * width;
  const image = new ImageData(width, height);
  image.data.set(image.data.map((_, i) => (i % 4 === 3 ? 255 : 255 * values[((i % 4) % channels) * area + (i >> 2)])));
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// A WAV file of mono 32-bit floats.
function wave(values) {
  const rate = $("rate").valueAsNumber;
  const samples = Float32Array.from(values);
  const words = (...numbers) => new Uint32Array(numbers);
  const format = words(16, 3 | (1 << 16), rate, 4 * rate, 4 | (32 << 16));
  const parts = ["RIFF", words(36 + samples.byteLength), "WAVEfmt ", format, "data", words(samples.byteLength), samples];
  return new Blob(parts, { type: "audio/wav" });
}

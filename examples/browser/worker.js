// Runs the model off the page's thread. The page sends {open}, {complete} or {stop}.

import { complete } from "./completion.js";
import { Sequence, openModel } from "./model.js";

const BREATH_MS = 50;
// How onnxruntime, WebAssembly, JavaScript and WebGPU each say it.
const OUT_OF_MEMORY = /bad_alloc|failed to allocate|out of memory|allocation failed|buffer size/i;
let model, sequence;
let stopped = false;

async function open({ folder, device }) {
  model = await openModel(folder, device, (loaded) => postMessage({ loaded }));
  sequence = new Sequence(model);
  postMessage({ opened: { ...model.metadata, size: model.size } });
}

async function stream(request) {
  stopped = false;
  let breathed = performance.now();
  for await (const piece of complete(model, sequence, request)) {
    const ending = piece.ending ?? (stopped ? "you" : undefined);
    postMessage({ ...piece, ending, time: performance.now() });
    if (ending) return;
    // A WebAssembly step never waits, so without this no {stop} would arrive.
    if (performance.now() - breathed > BREATH_MS) {
      await new Promise((resume) => setTimeout(resume));
      breathed = performance.now();
    }
  }
}

function explain(error) {
  const message = error.message ?? String(error);
  if (!OUT_OF_MEMORY.test(message)) return message;
  return model
    ? "the device ran out of memory; shorten the text, or start a new chat"
    : "the model does not fit in the device's memory; export it with --quantize, or use a smaller one";
}

onmessage = async ({ data }) => {
  try {
    if (data.open) await open(data.open);
    else if (data.complete) await stream(data.complete);
    else stopped = true;
  } catch (error) {
    postMessage({ problem: explain(error) });
  }
};

// Runs the model off the page's thread. The page sends {open}, {complete} or {stop}.

import { complete } from "./completion.js";
import { openModel } from "./model.js";

const BREATH_MS = 50;
let model;
let stopped = false;

async function stream(request) {
  stopped = false;
  let breathed = performance.now();
  for await (const piece of complete(model, request)) {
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

onmessage = async ({ data }) => {
  try {
    if (data.open) {
      model = await openModel(data.open.folder, data.open.device);
      postMessage({ opened: model.metadata });
    } else if (data.complete) {
      await stream(data.complete);
    } else {
      stopped = true;
    }
  } catch (error) {
    postMessage({ problem: error.message ?? String(error) });
  }
};

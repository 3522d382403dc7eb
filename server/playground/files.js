// Vision and audio models: a file goes in, and its result is shown beside it.

let upload = null;

const player = (file) => element("audio", { controls: true, src: URL.createObjectURL(file) });

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

// The server prepares the input, as the model's file describes.
async function runTask({ id, task, modality }, file, signal) {
  const [route] = task.routes;
  if (route === "/v1/audio/transcriptions") {
    const body = new FormData();
    body.append("model", id);
    body.append("file", file);
    const { text } = await (await call(route.slice(1), { method: "POST", body, signal })).json();
    return [text ? element("p", {}, [text]) : note("No speech was found.")];
  }
  const part = { type: `${modality}_url`, [`${modality}_url`]: { url: await dataUrl(file) } };
  const fields = { model: id, messages: [{ role: "user", content: [part] }] };
  const { data: [result] } = await (await post(route.slice(1), fields, signal)).json();
  if (result.probs) return ranking(result.probs, task.labels, { shares: result.probs.every((p) => p >= 0 && p <= 1) });
  return [note(`An embedding of ${result.embedding.length} values`), firstValues(result.embedding)];
}

function clearFile() {
  upload?.abort();
  for (const media of $("files").querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  fill($("preview"), []);
  fill($("result"), []);
  complain("");
}

function offerFile({ task, modality }) {
  $("file").value = "";
  $("file").accept = `${modality}/*`;
  $("wanted").textContent = `Choose ${modality === "image" ? "an image" : "an audio file"}, or drop one here.`;
  $("assumed").textContent = task ? "" : ASSUMED[modality];
  $("rate-field").hidden = Boolean(task) || modality !== "audio";
}

async function runFile() {
  const [model, [file]] = [chosenModel(), $("file").files];
  clearFile();
  if (!file || !($("rate-field").hidden || $("rate").reportValidity())) return;
  const { signal } = (upload = new AbortController());
  const isImage = model.modality === "image";
  fill($("preview"), [isImage ? element("img", { src: URL.createObjectURL(file), alt: file.name }) : player(file)]);
  fill($("result"), [note("Running…")]);
  const started = performance.now();
  try {
    const shown = await (model.task ? runTask : runOnTensor)(model, file, signal);
    signal.throwIfAborted();
    fill($("result"), [...shown, note(`${Math.round(performance.now() - started)} ms`)]);
  } catch (error) {
    if (signal.aborted) return;
    clearFile();
    complain(error.message);
  }
}

$("file").addEventListener("change", runFile);
$("rate").addEventListener("change", runFile);
$("files").addEventListener("dragover", (event) => event.preventDefault());
$("files").addEventListener("drop", (event) => {
  event.preventDefault();
  $("file").files = event.dataTransfer.files;
  runFile();
});

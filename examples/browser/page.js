// The form. Text from the user or the model only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const show = (id, text) => { $(id).textContent = text; };
const path = new URLSearchParams(location.search).get("model") || "model";
let worker;
let reply = null; // while one is being written

function complain(message) {
  show("problem", message);
  $("problem").hidden = !message;
}

function setReply(value) {
  reply = value;
  show("go", reply ? "Stop" : "Generate");
  $("go").formNoValidate = $("device").disabled = Boolean(reply);
}

/** Each device gets a new worker: ending the old one frees all its memory. */
function open() {
  worker?.terminate();
  $("go").disabled = true;
  complain("");
  const folder = URL.parse(path.replace(/\/?$/, "/"), location.href);
  if (folder?.origin !== location.origin) {
    return fail(`the model must be a folder on this page's own server, not ${path}`);
  }
  show("model", "Loading…");
  worker = new Worker("worker.js", { type: "module" });
  worker.onerror = () => fail("the page's scripts did not load; run 'npm install' in its folder");
  worker.onmessage = ({ data }) => {
    if ("problem" in data) fail(data.problem);
    else if (data.opened) ready(data.opened);
    else append(data);
  };
  worker.postMessage({ open: { folder: folder.href, device: $("device").value } });
}

function fail(message) {
  if ($("go").disabled) show("model", "No model");
  complain(message);
  setReply(null);
}

function ready({ family, dtype }) {
  show("model", `${path}: ${family}, ${dtype}, on ${$("device").selectedOptions[0].text}`);
  $("go").disabled = false;
}

function append({ text, tokens, ending, time }) {
  const box = $("reply");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  $("text").append(text);
  if (following) box.scrollTop = box.scrollHeight;
  show("count", tokens);
  if (tokens === 1) {
    reply.first = time;
    show("wait", `${Math.round(performance.now() - reply.sent)} ms`);
  } else {
    show("rate", (1000 * (tokens - 1) / (time - reply.first)).toFixed(1));
  }
  if (ending) {
    show("ending", ending);
    setReply(null);
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (reply) return worker.postMessage({ stop: true });
  const prompt = $("prompt").value;
  complain("");
  show("echo", prompt);
  show("text", "");
  for (const id of ["rate", "wait", "count", "ending"]) show(id, "–");
  setReply({ sent: performance.now() });
  const [maxTokens, temperature] = ["length", "temperature"].map((id) => $(id).valueAsNumber);
  worker.postMessage({ complete: { prompt, maxTokens, temperature } });
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("go").click();
});
$("device").addEventListener("change", open);

open();
const hasGpu = Boolean(await navigator.gpu?.requestAdapter());
Object.assign($("webgpu"), { disabled: !hasGpu, text: hasGpu ? "WebGPU" : "WebGPU (none here)" });

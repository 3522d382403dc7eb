// The form. Text from the user or the model only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const show = (id, text) => { $(id).textContent = text; };
const path = new URLSearchParams(location.search).get("model") || "model";
const FIGURES = ["rate", "wait", "count", "reused", "ending"];
let worker;
let turns = []; // the chat so far, as the template's messages
let reply = null; // while one is being written

const isChat = () => $("mode").value === "chat";

function complain(message) {
  show("problem", message);
  $("problem").hidden = !message;
}

function setReply(value) {
  reply = value;
  show("go", reply ? "Stop" : isChat() ? "Send" : "Generate");
  $("go").formNoValidate = Boolean(reply);
  for (const id of ["device", "mode", "clear"]) $(id).disabled = Boolean(reply);
}

function clear() {
  turns = [];
  $("reply").replaceChildren();
  for (const id of FIGURES) show(id, "–");
  complain("");
  document.body.className = $("mode").value;
  show("prompt-label", isChat() ? "Message" : "Prompt");
  setReply(null);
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
    else if ("loaded" in data) show("model", `Loading… ${Math.floor(100 * data.loaded)}%`);
    else if (data.opened) ready(data.opened);
    else append(data);
  };
  worker.postMessage({ open: { folder: folder.href, device: $("device").value } });
}

function fail(message) {
  if ($("go").disabled) show("model", "No model");
  if (reply?.question) { // the turn is taken back, so that it can be edited and sent again
    $("prompt").value = reply.question + $("prompt").value;
    $("echo").remove();
    $("text").remove();
  }
  complain(message);
  setReply(null);
}

function ready({ family, dtype, notes, size, chat_template, defaults, rules }) {
  const device = $("device").selectedOptions[0].text;
  const type = notes.join().match(/the weights are (int\d)/)?.[1] ?? dtype;
  show("model", `${path}: ${family}, ${type}, ${(size / 1e6).toFixed(1)} MB, on ${device}`);
  $("go").disabled = false;
  if (document.body.className) return; // only the device has changed
  $("chat").disabled = !chat_template;
  $("mode").value = chat_template ? "chat" : "completion";
  $("temperature").valueAsNumber = defaults.temperature;
  $("length").valueAsNumber = rules.max_new_tokens ?? $("length").valueAsNumber;
  clear();
}

/** Adds the elements of a turn. The latest have the ids "echo" and "text". */
function addTurn(prompt) {
  for (const [id, text] of Object.entries({ echo: prompt, text: "" })) {
    $(id)?.removeAttribute("id");
    const part = Object.assign(document.createElement("span"), { id, className: id });
    part.append(text);
    $("reply").append(part);
  }
  $("reply").scrollTop = $("reply").scrollHeight;
}

function showText(text) {
  const box = $("reply"), shown = $("text").textContent;
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  if (text.startsWith(shown)) $("text").append(text.slice(shown.length)); // which keeps a selection
  else show("text", text);
  if (following) box.scrollTop = box.scrollHeight;
}

function append({ unread, text, tokens, reused, ending, time }) {
  if (unread) {
    show("wait", `${unread} to read`);
  } else {
    showText(text);
    show("count", tokens);
    show("reused", reused);
  }
  if (tokens === 1) {
    reply.first = time;
    show("wait", `${Math.round(performance.now() - reply.sent)} ms`);
  } else if (tokens) {
    show("rate", (1000 * (tokens - 1) / (time - reply.first)).toFixed(1));
  }
  if (!ending) return;
  if (reply.question) {
    turns.push({ role: "user", content: reply.question }, { role: "assistant", content: text ?? "" });
  }
  show("ending", ending);
  setReply(null);
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (reply) return worker.postMessage({ stop: true });
  const prompt = $("prompt").value;
  const [maxTokens, temperature] = ["length", "temperature"].map((id) => $(id).valueAsNumber);
  const request = { maxTokens, temperature };
  if (isChat()) {
    const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
    request.messages = [...system, ...turns, { role: "user", content: prompt }];
    $("prompt").value = "";
  } else {
    request.prompt = prompt;
    $("reply").replaceChildren();
  }
  complain("");
  addTurn(prompt);
  for (const id of FIGURES) show(id, "–");
  setReply({ sent: performance.now(), question: isChat() ? prompt : null });
  worker.postMessage({ complete: request });
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !reply) $("go").click();
});
$("device").addEventListener("change", open);
$("mode").addEventListener("change", clear);
$("clear").addEventListener("click", clear);

open();
const hasGpu = Boolean(await navigator.gpu?.requestAdapter());
Object.assign($("webgpu"), { disabled: !hasGpu, text: hasGpu ? "WebGPU" : "WebGPU (none here)" });

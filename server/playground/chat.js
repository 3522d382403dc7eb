// The conversation with a language model, and the continuing of a text.

const TEXT_TOKENS = 256; // the API's default for a text is 16

let turns = [];
let running = null;

const isChat = () => $("mode").value === "chat";

// One reply as it streams in, and its place on the page.
class Reply {
  content = "";
  reasoning = "";
  #sent = performance.now();
  #first = null;
  #last = null;
  #tokens = 0;
  #usage = null;
  #ending = "";
  #timer = null;
  #drawMs = 0;

  // `echo` is the text that the reply continues, or null in a chat.
  constructor(echo) {
    this.echo = echo;
    this.thoughts = element("div", { className: "markdown" });
    const summary = element("summary", {}, ["Reasoning"]);
    this.fold = element("details", { className: "reasoning", open: true, hidden: true }, [summary, this.thoughts]);
    this.body = element("div", { className: `content ${echo === null ? "markdown" : "plain"}` });
    this.figures = note("Reading the prompt…");
    this.footer = element("footer", {}, [this.figures]);
    this.node = element("article", { className: "assistant" }, [this.fold, this.body, this.footer]);
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const text = choice.delta?.content ?? choice.text ?? "";
    if (text && !this.content) this.fold.open = false;
    this.content += text;
    this.reasoning += choice.delta?.reasoning_content ?? "";
    if (choice.finish_reason === "length") this.#ending = "cut off at the token limit";
    if (choice.token_ids?.length) {
      this.#last = performance.now();
      this.#first ??= this.#last;
      this.#tokens += choice.token_ids.length;
    }
    // Not for each token: a small model makes thousands in a second, and a long reply draws slowly.
    this.#timer ??= setTimeout(() => this.#draw(), 30 + 4 * this.#drawMs);
  }

  finish(ending, retry) {
    this.#ending = ending || this.#ending;
    const action = (label, onclick) => element("button", { className: `quiet ${label.toLowerCase()}`, onclick }, [label]);
    if (navigator.clipboard) this.footer.append(action("Copy", () => navigator.clipboard.writeText(this.content)));
    this.footer.append(action("Retry", retry));
    this.#draw();
  }

  #draw() {
    const started = performance.now();
    const view = $("scroller");
    const isFollowing = view.scrollHeight - view.scrollTop - view.clientHeight < 48;
    this.fold.hidden = !this.reasoning;
    fill(this.thoughts, markdown(this.reasoning));
    if (this.echo === null) fill(this.body, markdown(this.content));
    else fill(this.body, [element("span", { className: "echo" }, [this.echo]), this.content]);
    this.figures.textContent = this.#describe();
    if (isFollowing) view.scrollTop = view.scrollHeight;
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#drawMs = performance.now() - started;
  }

  #describe() {
    const usage = this.#usage;
    const tokens = usage?.completion_tokens ?? this.#tokens;
    const seconds = (this.#last - this.#first) / 1000;
    return [
      `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} a second`,
      this.#first !== null && `first after ${Math.round(this.#first - this.#sent)} ms`,
      usage && `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
      this.#ending,
    ].filter(Boolean).join(" · ");
  }
}

// A setting that is left empty is not sent, so the server's and the model's defaults apply.
function requestFor(text) {
  const numbers = [...new FormData($("settings"))].filter(([, value]) => value !== "");
  const fields = {
    model: $("model").value,
    stream: true,
    stream_options: { include_usage: true },
    return_token_ids: true,
    ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
    ...($("stop").value && { stop: $("stop").value.replaceAll("\\n", "\n") }),
  };
  if (!isChat()) return ["v1/completions", { max_tokens: TEXT_TOKENS, ...fields, prompt: text }];
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  fields.messages = [...system, ...turns, { role: "user", content: text }];
  if ($("thinking").value) fields.chat_template_kwargs = { enable_thinking: $("thinking").value === "on" };
  return ["v1/chat/completions", fields];
}

function settingsAreValid() {
  if (!$("settings").checkValidity()) $("options").open = true;
  return $("settings").reportValidity();
}

async function send(text) {
  const [path, fields] = requestFor(text);
  const reply = new Reply(isChat() ? null : text);
  const nodes = [...(isChat() ? [element("article", { className: "user" }, [text])] : []), reply.node];
  const [messages, earlier] = [turns, turns.length];
  const withdraw = () => {
    messages.length = earlier;
    for (const node of nodes) node.remove();
  };
  $("transcript").append(...nodes);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  complain("");
  const { signal } = (running = new AbortController());
  $("go").textContent = "Stop";

  let ending = "";
  try {
    for await (const event of events(await post(path, fields, signal))) reply.add(event);
  } catch (error) {
    ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) complain(error.message);
  }
  running = null;
  $("go").textContent = "Send";

  if (ending && !reply.content && !reply.reasoning) {
    withdraw();
    if (messages === turns) $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
    return;
  }
  const reasoning = reply.reasoning && { reasoning_content: reply.reasoning };
  messages.push({ role: "user", content: text }, { role: "assistant", content: reply.content, ...reasoning });
  reply.finish(ending, () => {
    if (!settingsAreValid()) return;
    withdraw();
    send(text);
  });
}

function clearChat() {
  running?.abort();
  turns = [];
  $("transcript").replaceChildren();
  for (const field of document.querySelectorAll(".chat-only")) field.hidden = !isChat();
  complain("");
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running) return running.abort();
  if (!text.trim() || !settingsAreValid()) return;
  $("prompt").value = "";
  $("prompt").focus();
  send(text);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
});
$("mode").addEventListener("change", clearChat);
$("clear").addEventListener("click", clearChat);

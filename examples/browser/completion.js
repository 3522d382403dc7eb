// Text in and text out: a reply to a chat, or the continuation of a prompt.

import { adjust, draw } from "./sampling.js";
import { renderChat } from "./tokenizer.js";

/**
 * Continues `prompt`, or replies to `messages`. A request that extends what `sequence` has consumed,
 * as a chat's next turn does, reads only its new tokens.
 *
 * Yields `{unread}` before each chunk of the prompt, and then `{text, tokens, reused}` for each new
 * token, with the whole text and count so far. The last item also has `ending`: "end token", "stop
 * string", "max tokens" or "context limit".
 */
export async function* complete(model, sequence, { prompt, messages, maxTokens, temperature }) {
  const { metadata, tokenizer, chunk } = model, isChat = Boolean(messages);
  const { token_count, end_tokens, context_limit, defaults } = metadata;
  // A template writes the special tokens itself.
  const source = isChat ? renderChat(metadata, messages) : prompt;
  const tokens = tokenizer.encode(source, { isStart: !isChat });
  const promptLength = tokens.length;
  if (!promptLength) throw new Error("the prompt is empty; give at least one character");
  const limit = Math.min(maxTokens, (context_limit ?? Infinity) - promptLength);
  if (limit < 1) {
    throw new Error(
      `the ${isChat ? "chat" : "prompt"} has ${promptLength} tokens and the model's context holds ` +
      `${context_limit}; shorten it${isChat ? ", or start a new one" : ""}`,
    );
  }

  // A recurrent state cannot be rewound, so it is of use whole or not at all.
  const extendsState = sequence.tokens.every((token, at) => token === tokens[at]);
  if (!extendsState || sequence.tokens.length === promptLength) sequence.reset();
  const reused = sequence.tokens.length;
  let logits;
  for (let at = reused; at < promptLength; at += chunk) {
    yield { unread: promptLength - at };
    logits = await sequence.feed(tokens.slice(at, at + chunk));
  }

  const stops = metadata.rules.stop_strings ?? [];
  for (let count = 1; ; count++) {
    logits = logits.subarray(0, token_count);
    adjust(logits, tokens, promptLength, metadata);
    const token = draw(logits, temperature, defaults);
    let ending = count < limit ? undefined : limit < maxTokens ? "context limit" : "max tokens";
    if (end_tokens.includes(token) || stops.includes(tokenizer.spelling(token))) ending = "end token";
    else tokens.push(token);
    let text = tokenizer.decode(tokens.slice(promptLength), { isStart: isChat });
    const stop = Math.min(...stops.map((each) => text.indexOf(each)).filter((at) => at >= 0));
    if (stop < Infinity) [text, ending] = [text.slice(0, stop), "stop string"];
    if (!ending) text = text.replace(/\ufffd+$/, ""); // it may be the start of a character
    yield { text, tokens: count, reused, ending };
    if (ending) return;
    logits = await sequence.feed([token]);
  }
}

// Text in and text out, for a model whose tokens are the bytes of UTF-8.

import { Sequence } from "./model.js";

/** The likeliest token at temperature 0, and otherwise a draw by the Gumbel-max trick. */
export function draw(logits, temperature) {
  const scores = logits.map((logit) => {
    const noise = -Math.log(-Math.log(Math.random() || Number.MIN_VALUE));
    return logit + temperature * noise;
  });
  const best = Math.max(...scores);
  if (!Number.isFinite(best)) {
    throw new Error("the model gave logits that are not finite; if it is an fp16 export, try fp32");
  }
  return scores.indexOf(best);
}

/**
 * Yields `{text, tokens}` for each new token: its text, which is empty in the middle of a character,
 * and the count so far. The last item also has `ending`: "end token", "max tokens" or "context limit".
 */
export async function* complete(model, { prompt, maxTokens, temperature }) {
  const { token_count, end_tokens, context_limit } = model.metadata;
  let unread = new TextEncoder().encode(prompt);
  if (!unread.length) throw new Error("the prompt is empty; give at least one character");
  const limit = Math.min(maxTokens, (context_limit ?? Infinity) - unread.length);
  if (limit < 1) {
    throw new Error(
      `the prompt has ${unread.length} bytes and the model's context holds ${context_limit}; ` +
      "shorten it",
    );
  }
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const sequence = new Sequence(model, unread.length + limit);
  try {
    for (let tokens = 1; ; tokens++) {
      const logits = await sequence.feed(unread);
      const token = draw(logits.subarray(0, token_count), temperature);
      if (end_tokens.includes(token)) {
        return yield { text: decoder.decode(), tokens, ending: "end token" };
      }
      unread = Uint8Array.of(token);
      const text = decoder.decode(unread, { stream: tokens < limit });
      if (tokens === limit) {
        return yield { text, tokens, ending: limit < maxTokens ? "context limit" : "max tokens" };
      }
      yield { text, tokens };
    }
  } finally {
    sequence.dispose();
  }
}

// Choosing the next token as `Generator` does, by the defaults and the rules in the model's metadata.

/** Applies the model's generation rules and repetition penalty to `logits`, in place. */
export function adjust(logits, tokens, promptLength, { defaults, rules, end_tokens }) {
  const endsWith = (start) => start.every((token, at) => tokens.at(at - start.length) === token);
  const wouldComplete = (sequence) => endsWith(sequence.slice(0, -1));
  for (const [sequence, bias] of rules.sequence_bias ?? []) {
    if (wouldComplete(sequence)) logits[sequence.at(-1)] += bias;
  }
  const penalty = defaults.repetition_penalty;
  for (const token of new Set(tokens)) logits[token] *= logits[token] > 0 ? 1 / penalty : penalty;

  const banned = [...rules.banned_sequences ?? []], size = rules.no_repeat_ngram_size;
  for (let at = 0; size && at + size <= tokens.length; at++) banned.push(tokens.slice(at, at + size));
  const isEarly = tokens.length < Math.max(rules.min_length, promptLength + rules.min_new_tokens);
  for (const token of [
    ...banned.filter(wouldComplete).map((sequence) => sequence.at(-1)),
    ...tokens.length === promptLength && rules.banned_first || [],
    ...isEarly ? end_tokens : [],
  ]) logits[token] = -Infinity;
}

/** The likeliest token at temperature 0, and otherwise a draw from those that the limits keep. */
export function draw(logits, temperature, { top_k = 0, top_p = 1, min_p = 0 } = {}) {
  const best = logits.reduce((most, logit) => Math.max(most, logit));
  if (!Number.isFinite(best)) {
    throw new Error("the model gave logits that are not finite; if it is an fp16 export, try fp32");
  }
  if (temperature === 0) return logits.indexOf(best);
  const weights = logits.map((logit) => Math.exp((logit - best) / temperature));
  const least = Math.max(min_p, leastKept(weights, top_k, top_p));
  const kept = weights.map((weight) => weight >= least ? weight : 0);
  let rest = Math.random() * sum(kept);
  const token = kept.findIndex((weight) => (rest -= weight) < 0);
  return token < 0 ? logits.indexOf(best) : token;
}

function leastKept(weights, topK, topP) {
  if (!topK && topP === 1) return 0;
  const ranked = weights.toSorted().reverse().subarray(0, topK || weights.length);
  let rest = topP * sum(ranked);
  return ranked.find((weight) => (rest -= weight) <= 0) ?? ranked.at(-1);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

// The model's tokenizer and chat template, through Hugging Face's libraries.

import { download } from "./download.js";
import { Template } from "./node_modules/@huggingface/jinja/dist/index.js";
import { Tokenizer } from "./node_modules/@huggingface/tokenizers/dist/tokenizers.mjs";

const GPT2_WORDS =
  String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;
const WORD = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d`;

const BYTES = {
  encode: (text) => [...new TextEncoder().encode(text)],
  decode: (tokens) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(tokens)),
  spelling: () => undefined,
};

/**
 * `encode(text, {isStart})` adds a beginning-of-text token at a start, if the model uses one.
 * `decode(tokens, {isStart})` leaves special tokens out, and only a start loses its leading space.
 * `spelling(token)` is that of a special token.
 */
export async function loadTokenizer(folder, { tokenizer, tokenizer_options, checksums }) {
  if (tokenizer === "bytes") return BYTES;
  const bytes = await download(folder, "tokenizer.json", checksums?.tokenizer);
  return fileTokenizer(JSON.parse(new TextDecoder().decode(bytes)), tokenizer_options);
}

export function fileTokenizer(file, { split_special_tokens, clean_up_spaces = false }) {
  if (split_special_tokens) refuse("split_special_tokens");
  if (file.added_tokens.some((token) => token.single_word)) refuse("an added token with single_word");
  const pretokenizers = file.pre_tokenizer ? exactSteps(file.pre_tokenizer) : [];
  const backend = new Tokenizer(
    { ...file, pre_tokenizer: { type: "Sequence", pretokenizers } },
    { unk_token: file.model.unk_token, clean_up_tokenization_spaces: clean_up_spaces },
  );
  const encode = (text, { isStart }) => backend.encode(text, { add_special_tokens: isStart }).ids;
  const special = new Map(file.added_tokens.filter((t) => t.special).map((t) => [t.id, t.content]));
  const textOf = (tokens) => {
    const shown = tokens.filter((token) => !special.has(token) && backend.id_to_token(token));
    return shown.length ? backend.decode(shown) : "";
  };
  // Decoders treat a text's first token specially, so other text is decoded after a plain token.
  const leadIn = backend.model.vocab.findIndex(
    (entry = "", token) => /^[▁Ġ]?[a-z]+$/i.test(entry) && !special.has(token),
  );
  const continuing = (tokens) => textOf([leadIn, ...tokens]).slice(textOf([leadIn]).length);
  return {
    encode,
    decode: (tokens, { isStart }) => isStart ? textOf(tokens) : continuing(tokens),
    spelling: (token) => special.get(token),
  };
}

function refuse(what) {
  throw new Error(`the model's tokenizer has ${what}, which @huggingface/tokenizers does not honour`);
}

/**
 * A pre-tokenizer as steps that split text just where Python's `tokenizers` does. The JavaScript
 * library takes only ASCII for digits and words, has other spaces, and ignores several settings.
 */
function exactSteps(step) {
  const isolating = (Regex) => ({ type: "Split", pattern: { Regex }, invert: false });
  const { type, behavior, pattern } = step;
  switch (type) {
    case "Sequence":
      return step.pretokenizers.flatMap(exactSteps);
    case "ByteLevel":
      if (step.use_regex === false || step.add_prefix_space) return [step];
      return [isolating(GPT2_WORDS), { ...step, use_regex: false }];
    case "Digits":
      return [isolating(step.individual_digits ? "\\p{N}" : "\\p{N}+")];
    case "Metaspace":
      if (step.split === false) return [step];
      return [step, isolating(`(?=${RegExp.escape(step.replacement)})`)];
    case "Whitespace":
      return [{ ...isolating(`[${WORD}]+|[^${WORD}\\s]+`), behavior: "Removed", invert: true }];
    case "Punctuation":
      if (behavior === "Contiguous") return [step];
      if (behavior === "Isolated") return [isolating("[\\p{P}$+<=>^`|~]")];
      break;
    case "Split":
      if (behavior === "Removed") return [step];
      if (behavior === "Isolated") return [{ ...step, invert: false }];
      if (behavior.startsWith("Merged") && pattern.String?.length === 1 && !step.invert) {
        const look = behavior === "MergedWithNext" ? "?=" : "?<=";
        return [isolating(`(${look}${RegExp.escape(pattern.String)})`)];
      }
      break;
    default:
      return [step];
  }
  refuse(`a ${type} step with the behavior ${behavior}`);
}

/** The prompt for the next reply to `messages`. */
export function renderChat({ chat_template, special_tokens }, messages) {
  const variables = { ...special_tokens, messages, documents: null, add_generation_prompt: true };
  const render = (tools) => new Template(chat_template).render({ ...variables, tools });
  try {
    try {
      return render(null);
    } catch {
      return render([]); // a template for tool use may need a list
    }
  } catch (cause) {
    throw new Error(`the chat template failed on these messages: ${cause.message}`, { cause });
  }
}

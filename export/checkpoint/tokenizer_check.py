"""The proof that an exported tokenizer equals transformers', and belongs to the model."""

from collections.abc import Callable
from typing import Any

from ssmrt.export.checkpoint.probe import probability_beyond
from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.tracing.trace import quiet
from ssmrt.models import LanguageModel
from ssmrt.runtime import Chat, SsmrtError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.encoding import PromptEncoder
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import Tokenizer

_TEXTS = (
    "Hello world, this is a test.",
    " A leading space,  two spaces and a trailing one ",
    "Isn't it ? They 've paid $1,234.56 , 7890123 times !",
    'def f(x):\n\tif x:\r\n        return {"a": [1, 2]}\n\n',
    "naïve cafe\u0301 \ufb01n Straße Привет مرحبا 赋值 こんにちは 😀👩\u200d🔬",
    "",
)
_TURNS = [
    {"role": "user", "content": "Hello, wörld!"},
    {"role": "assistant", "content": " Hi.\n"},
    {"role": "user", "content": "What's <b>2 + 2</b>?"},
]
_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds <two> numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "number"}}},
    },
}
PROBE_CHATS = (
    Chat(_TURNS[:1]),
    Chat([{"role": "system", "content": "Be brief."}, *_TURNS]),
    Chat(_TURNS[:2], add_generation_prompt=False),
    Chat(_TURNS, tools=[_TOOL]),
)

# Published models pad their vocabulary by up to about a thousand rows. Where many more rows have no
# token, the model shows whether they are padding: training gives padding almost no probability.
_MAX_PADDING, _MAX_PADDING_SHARE, _MAX_PADDING_PROBABILITY = 1024, 0.05, 0.01
_KNOWN_TOKENIZERS = {
    **dict.fromkeys((50277, 50280, 50288), "EleutherAI/gpt-neox-20b"),
    128256: "meta-llama/Llama-3.1-8B",
}


def check_fit(
    exported: ExportedTokenizer | None, model: LanguageModel, *, is_own: bool
) -> tuple[str, ...]:
    """Refuses a tokenizer that the model cannot have been trained with. Returns notes."""
    config = model.config
    fix = "name the one that the model was trained with as --tokenizer"
    if known := _KNOWN_TOKENIZERS.get(config.token_count):
        fix += f" (state-spaces' models with this vocabulary use {known})"
    if exported is None:
        return (f"the checkpoint has no tokenizer, so prompts must be token ids; {fix}",)
    tokenizer = exported.runtime
    sizes = f"the tokenizer has {tokenizer.size} tokens and the model"
    if surplus := range(config.vocab_size, tokenizer.size):
        if not is_own and any(token not in tokenizer.special_tokens for token in surplus):
            raise ExportError(f"{sizes} only {config.vocab_size}; {fix}")
        note = f"{sizes} only {config.vocab_size}; a prompt that holds another will be refused"
        return (*exported.notes, note)
    missing = config.token_count - tokenizer.size
    if missing > max(_MAX_PADDING, _MAX_PADDING_SHARE * config.token_count):
        probability = probability_beyond(model, tokenizer)
        if probability > _MAX_PADDING_PROBABILITY:
            raise ExportError(
                f"{sizes} {config.token_count}, and the model gives the others {probability:.0%} "
                f"of its probability; {fix}"
            )
    return exported.notes


def prove_tokenizer(tokenizer: ExportedTokenizer, metadata: LanguageMetadata) -> None:
    """Holds the runtime's ids, texts, streamed texts and chats to transformers'."""
    ours, theirs = tokenizer.runtime, tokenizer.reference
    if theirs is None:
        return
    specials = list(tokenizer.special_tokens.values())
    with quiet():
        for text in (*_TEXTS, *(f"{token}one {token} two{token}" for token in specials)):
            _compare_on_text(ours, theirs, text)
        if theirs.chat_template is not None:
            encoder = PromptEncoder(metadata, ours, ours.size)
            for chat in PROBE_CHATS:
                _compare_on_chat(encoder, theirs, chat)


def _compare_on_text(ours: Tokenizer, theirs: Any, text: str) -> None:
    for special in (True, False):
        ids = _or_none(theirs.encode, text, add_special_tokens=special)
        if ids is None:
            return
        _require_same(f"ids of {text!r}", ours.encode(text, add_special_tokens=special), ids)
        decoded = theirs.decode(ids, skip_special_tokens=not special)
        _require_same("decoded text", ours.decode(ids, skip_special_tokens=not special), decoded)
    reply = ReplyText(ours, starts_text=True)
    _require_same("streamed text", "".join(map(reply.push, ids)) + reply.flush(), decoded)


def _compare_on_chat(encoder: PromptEncoder, theirs: Any, chat: Chat) -> None:
    for _ in range(2):  # a template may write the time, which can change between the two renderings
        expected = _or_none(
            theirs.apply_chat_template,
            chat.messages,
            tools=chat.tools,
            add_generation_prompt=chat.add_generation_prompt,
            return_dict=False,
        )
        if expected is None:
            return
        try:
            actual: object = encoder.encode(chat).tolist()
        except SsmrtError as error:
            actual = str(error)
        if actual == expected:
            return
    _require_same("ids of a chat", actual, expected)


def _or_none(function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    """None where transformers refuses the input, as a template may refuse a system message."""
    try:
        return function(*arguments, **options)
    except Exception:  # noqa: BLE001 (a template is a program, and may raise anything)
        return None


def _require_same(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ExportError(
            f"the exported tokenizer's {what} would be {actual!r:.100} where transformers has "
            f"{expected!r:.100}, so nothing was written; ssmrt does not support this tokenizer, "
            "so please report it with its tokenizer_config.json"
        )

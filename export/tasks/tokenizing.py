"""An encoder's tokenizer, as the text of one tokenizer.json."""

import tokenizers
from tokenizers import decoders, models, normalizers

from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.tracing.trace import quiet
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.task import TextInput
from ssmrt.runtime.tasks.text import TextEncoder

_TEXTS = ("Hello world, isn't this a Test?", " naïve  Straße\n赋值 😀 ")


def tokenizer_source(exported: ExportedTokenizer, *, lower_case: bool = False) -> str:
    if exported.file is None:
        by_byte = {f"<0x{byte:02X}>": byte for byte in range(256)}
        backend = tokenizers.Tokenizer(models.BPE(by_byte, [], byte_fallback=True))
        backend.decoder = decoders.ByteFallback()
    else:
        backend = tokenizers.Tokenizer.from_str(exported.file.decode())
    if lower_case:
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return str(backend.to_str())


def prove_encoder(exported: ExportedTokenizer) -> None:
    """Raises unless the runtime gives transformers' ids and token types, for texts and a pair."""
    if exported.reference is None:
        return
    spec = TextInput(max_tokens=512, split_special_tokens=exported.options.split_special_tokens)
    encoder = TextEncoder(spec, tokenizer_source(exported), with_spans=False)
    for texts in (_TEXTS[:1], _TEXTS[1:], _TEXTS):
        try:
            (item,) = encoder.encode([texts if len(texts) == 2 else texts[0]])
        except InputError:  # a small vocabulary may have no token for unknown text
            continue
        with quiet():
            wanted = exported.reference(*texts)
        types = wanted.get("token_type_ids")
        if list(item.values) != wanted["input_ids"] or types not in (
            None,
            list(item.token_types if item.token_types is not None else ()),
        ):
            raise ExportError(
                f"{type(exported.reference).__name__} gives other ids than its tokenizer.json "
                "does; if the file's own are right, pass it as --tokenizer"
            )

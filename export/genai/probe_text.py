"""Texts on which two tokenizers are likely to part: every kind of character beside every other."""

import random
from collections.abc import Iterable

from ssmrt.export.checkpoint.probe_text import PASSAGES

_SENTENCES = (
    "Hello world, this is a test.",
    " A leading space,  two spaces and a trailing one ",
    "Isn't it ? They 've paid $1,234.56 , 7890123 times ! I'M SURE HE'LL GO.",
    "if x:\n    a = 1\n    \n    b = 2\r\n\t\t}\n\n\n# 100%",
    "| name   |   n |\n|--------|-----|\n| item 1 |  42 |  \n  next",
    "See https://example.org/a_b?c=1&d=%20#top, or camelCaseNames in HTTPServer2.",
    "naïve café Straße \ufb01n Привет, мир! Ελληνικά tiếng Việt İstanbul",
    "مرحبا بالعالم ١٢٣ שלום नमस्ते दुनिया สวัสดีครับ 안녕하세요",
    "你好\uff0c世界。今日は２０２４年です、こんにちは" * 8,
    "😀 👩\u200d🔬 ❤\ufe0f 🇳🇴 x² ½ Ⅻ ± €5 “quoted” — it\u2019s…",
    "cafe\u0301 A\u030a \u212b \u1112\u1161\u11ab",
    " " * 100 + "x\n" + "=" * 130 + "\n" * 20,
)
# One of each class that a pre-tokenizer's pattern may name. Characters that came into Unicode
# lately are left out, since any two libraries disagree on those.
_PIECES = (
    *("a", "The", "WORD", "é", "ǅ", "ʰ", "中文", "かな", "я", "\u0301", "\u093e"),
    *("7", "42", "12345", "٣", "²", "Ⅳ"),
    *(".", ",", "!?", "(", "}", "/", "-", "_", "'", "'s", "'LL", '"', "$", "+", "<", "。", "😀"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\v", "\f"),
    *("\xa0", "\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\x1b", "\x1c", "\x7f", "\ue000"),
)
_MIXTURES = 1500


def probe_texts(added_tokens: Iterable[str]) -> list[str]:
    """Natural text comes first, so that the first difference is one that a user may meet."""
    choose = random.Random(0).choices
    return [
        *_SENTENCES,
        *PASSAGES,
        *(f"{token}one {token} two\n{token}\n{token}{token}" for token in added_tokens),
        *("".join(choose(_PIECES, k=2 + index % 12)) for index in range(_MIXTURES)),
    ]
